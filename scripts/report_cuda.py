"""The CUDA tests, turns a second and whole runs, on a GPU and on one core of the same machine."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import dialogbench as db
from scripts.bench import BATCH, briefly_trained, turn_rates
from scripts.old_reporting import MULTIWOZ, ROOT, table, write

DEVICES = ("cpu", "cuda")
ARMS: list[tuple[dict[str, Any], str]] = [
    ({"algo": "dqn", **MULTIWOZ}, "success"),
    ({"algo": "ppo", **MULTIWOZ}, "success"),
    ({"algo": "tom2c", "task": "cn"}, "reward"),
    ({"algo": "text_sl", "task": "text"}, "success"),
]


def tested() -> str:
    """pytest's last line. A failure ends the report."""
    files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if "mark.cuda" in path.read_text(encoding="utf-8")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "4", *map(str, files)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout.splitlines()[-1].strip("= ").split(" in ")[0]


def trained(folder: Path, device: str, index: int) -> str:
    """A default run's seconds and test score."""
    settings, name = ARMS[index]
    run = db.train(**settings, device=device, threads=1, run_dir=folder / f"{device}{index}", progress=False)
    print(settings["algo"], device, cell := f"{run.metrics[-1]['seconds']:.0f} s, {name} {run.result[name]:.3f}")
    return cell


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This report needs a CUDA device.")
    torch.set_num_threads(1)
    db.make(), db.make("cn").step("rule")  # compiles the simulators
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(len(ARMS), spawn) as pool:
        on_cpu = pool.map(partial(trained, Path(scratch), "cpu"), range(len(ARMS)))
        print(tests := tested())
        on_gpu = [trained(Path(scratch), "cuda", index) for index in range(len(ARMS))]
        runs = [
            [f"`{arm['algo']}`", arm["task"], *cells] for (arm, _), *cells in zip(ARMS, on_cpu, on_gpu, strict=True)
        ]
        dqn, text = (db.load(Path(scratch, f"cpu{index}")) for index in (0, 3))
        flat = briefly_trained(Path(scratch), dqn.settings["protocol"])
        rates = [turn_rates(flat, device) for device in DEVICES]
    write(
        "cuda",
        "report-cuda",
        "On a GPU",
        f"The GPU is one {torch.cuda.get_device_name()}. The tests marked `cuda`: {tests}.",
        "## Whole runs",
        "The defaults, with seed 0 and one CPU thread. Seconds are those of the run's log, and scores are on test. The "
        "GPU's runs took turns; the CPU's ran beside them, on other cores. MultiWOZ is under the protocol "
        f"`{dqn.settings['protocol']}`. `text` is under `{text.settings['protocol']}`, and its corpus is the scripted "
        "dialogues of `town`, in model-written sentences.",
        table(["algo", "task", *DEVICES], runs),
        "## Turns a second",
        f"{BATCH:,} MultiWOZ dialogues at once, measured as in [the speed report](speed.md). The simulator always "
        "runs on the CPU.",
        table(["protocol", "device", "rule system", "network alone", "rollout", "rollout / network"], rates),
    )
