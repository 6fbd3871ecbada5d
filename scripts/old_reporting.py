"""What every report needs: runs over seeds, tables, and a line on where the figures came from."""

import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import dialogbench as db

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("DIALOGBENCH_SHARED", ROOT.parent / "shared")).resolve()
RUNS = Path(os.environ.get("DIALOGBENCH_REPORT_RUNS", ROOT / "runs" / "reports"))
MULTIWOZ: dict[str, Any] = {"task": "multiwoz", "data": str(SHARED / "data" / "multiwoz")}

JOBS = int(os.environ.get("DIALOGBENCH_REPORT_JOBS", os.cpu_count() or 1))
SEEDS = (0, 1, 2)
FIGURES = {"concise_success": "concise", "precision": "precision", "turns": "turns", "acts_per_turn": "acts a turn"}
Arm = Mapping[str, Any]


def folder_of(arm: Arm) -> Path:
    """Where an arm's runs are kept. As another arm's `init`, it stands for the run of the same seed."""
    words = [f"{name}={Path(str(value)).name}" for name, value in sorted(arm.items())]
    return RUNS / ",".join(words)[:240]


def _folder(arm: Arm, seed: int) -> Path:
    return folder_of(arm) / f"seed{seed}"


def _train(arm: Arm, seed: int) -> None:
    """The whole papermill command, with its wall and processor time, and the peak memory of its largest process."""
    folder = _folder(arm, seed)
    if folder.with_suffix(".json").exists():
        return
    if (folder / "result.json").exists():  # another report trained it, untimed, and the command would only reopen it
        shutil.rmtree(folder)
    if folder.exists():
        print(f"{folder} is resumed, so its command's time is not that of a whole run.", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    own = {"seed": seed, "run_dir": folder} | ({"init": arm["init"] / folder.name} if "init" in arm else {})
    flags = [part for pair in {**arm, **own}.items() for part in ("-p", *map(str, pair))]
    command: list[str | Path] = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "nbs/train.ipynb",
        folder.with_suffix(".ipynb"),
        *flags,
    ]
    with folder.with_suffix(".log").open("w") as log:
        start, process = time.perf_counter(), subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Training failed; see {folder.with_suffix('.log')}")
    cost = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "megabytes": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    }
    folder.with_suffix(".json").write_text(json.dumps(cost))


def train_all(arms: Iterable[Arm], seeds: Sequence[int] = SEEDS) -> None:
    """Train each arm on each seed, a run to a core. Finished runs are kept: delete `runs/reports` to redo them."""
    jobs = [(arm, seed) for arm in arms for seed in seeds]
    with ProcessPoolExecutor(JOBS, mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_train, *zip(*jobs, strict=True)))


def trained_here(arm: Arm, seeds: Sequence[int] = SEEDS) -> list[Any]:
    """An arm's runs, by seed, trained without papermill if they are missing. For arms whose command is not timed."""
    for seed in seeds:
        if not ((folder := _folder(arm, seed)) / "result.json").exists():
            start = {"init": arm["init"] / folder.name} if isinstance(arm.get("init"), Path) else {}
            db.train(**{**arm, **start}, seed=seed, run_dir=folder, progress=False)
    return runs_of(arm, seeds)


def runs_of(arm: Arm, seeds: Sequence[int] = SEEDS) -> list[Any]:
    """An arm's runs, by seed."""
    return [db.load(_folder(arm, seed)) for seed in seeds]


def cost_of(arm: Arm, name: str, seeds: Sequence[int] = SEEDS) -> float:
    """The largest `seconds`, `cpu_seconds` or `megabytes` of an arm's commands."""
    return float(max(json.loads(_folder(arm, seed).with_suffix(".json").read_text())[name] for seed in seeds))


def by_seed(summaries: Sequence[Mapping[str, Any]], name: str = "success") -> str:
    """One figure of each seed."""
    return ", ".join(f"{summary[name]:.3f}" for summary in summaries)


def means(summaries: Sequence[Mapping[str, Any]], names: Iterable[str] = FIGURES) -> list[str]:
    """Means over seeds."""
    values = {name: [summary[name] for summary in summaries if summary[name] is not None] for name in names}
    return [
        f"{np.mean(v):.{0 if name == 'seconds' else 1 if 'turn' in name else 3}f}" if v else "n/a"
        for name, v in values.items()
    ]


def interval(summary: Mapping[str, Any]) -> str:
    """Success with its 95% interval."""
    return "{:.3f} ({:.3f} to {:.3f})".format(summary["success"], *summary["success_ci"])


def lead(ours: Sequence[Sequence[Mapping[str, Any]]], theirs: Sequence[Sequence[Mapping[str, Any]]]) -> str:
    """The difference in success between dialogues on the same goals, by seed, with its 95% interval over goals."""
    first, second = (np.mean([[d["success"] for d in seed] for seed in side], 0) for side in (ours, theirs))
    gains = first - second
    return f"{gains.mean():+.3f} ± {1.96 * gains.std(ddof=1) / len(gains) ** 0.5:.3f}"


def flags(arm: Arm) -> str:
    """The settings in which an arm departs from the defaults."""
    own = {name: value for name, value in arm.items() if name not in ("algo", "task", "data", "protocol")}
    return " ".join(f"`{name}={value}`" for name, value in own.items())


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def write(name: str, target: str, title: str, *parts: str) -> None:
    """Write `reports/<name>.md`."""
    versions = ", ".join(f"{p} {importlib.metadata.version(p)}" for p in ("torch", "numpy", "numba"))
    machine = f"{os.cpu_count()} cores ({_processor()}), with Python {platform.python_version()}"
    origin = f"Written by `make {target}` on {machine}, dialogbench {db.__version__}, {versions}."
    text = "\n\n".join([f"# {title}", origin, *parts]) + "\n"
    (ROOT / "reports" / f"{name}.md").write_text(text, encoding="utf-8")
    print(text)
