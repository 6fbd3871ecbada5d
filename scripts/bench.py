"""Speed. Run it on an otherwise idle Linux machine."""

import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dialogbench as db
from dialogbench.core.records import write_records
from dialogbench.runs.run import runs_in
from dialogbench.views.monitor import Monitor
from scripts.old_reporting import MULTIWOZ, table, write
from scripts.report_own_domain import write_shop

BATCH = 1024
BUILD = """
import re, sys, time
import dialogbench as db
db.make()
start = time.perf_counter()
db.make("custom", data=sys.argv[1], num_envs=128).step("rule")
seconds = time.perf_counter() - start
print(seconds, int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1024)
"""


def seconds(action: Callable[[], Any], times: int = 1, clock: Callable[[], float] = time.perf_counter) -> float:
    """The mean time of `action`."""
    start = clock()
    for _ in range(times):
        action()
    return (clock() - start) / times


def python(*arguments: str | Path, **environment: str) -> str:
    """What a fresh interpreter prints."""
    return subprocess.check_output([sys.executable, "-c", *arguments], env=os.environ | environment, text=True)


def briefly_trained(folder: Path, protocol: str) -> Any:
    """DQN with the flat network, whose dialogues are by then of a usual length."""
    budget = {"preset": "smoke", "steps": 100_000, "eval_every": 100_000, "progress": False}
    return db.train(**MULTIWOZ, **budget, network="mlp", protocol=protocol, run_dir=folder / protocol)


def turn_rates(run: Any, device: str) -> list[str]:
    """The three speeds are measured in alternation, so that a busy spell hits them alike."""
    world = {**MULTIWOZ, "protocol": run.settings["protocol"], "num_envs": BATCH}
    scripted, played, agent = db.make(**world), db.make(**world), db.load(run.path, device).agent()
    state = played.reset()
    inputs = torch.as_tensor(state[0], device=device)

    def network() -> None:
        with torch.no_grad():
            agent._learner.q(inputs).cpu()

    def rollout() -> None:
        nonlocal state
        state = played.step(agent.act(*state))[:2]

    rounds = [
        [BATCH / seconds(action, 40) for action in (lambda: scripted.step("rule"), network, rollout)] for _ in range(16)
    ][1:]
    share = statistics.median(whole / alone for _, alone, whole in rounds)
    return [f"`{world['protocol']}`", device, *(f"{rate:,.0f}" for rate in np.median(rounds, 0)), f"{share:.0%}"]


def _turns_until(start: float, end: float, env: Any = None) -> int:
    env, turns = env or db.make(**MULTIWOZ, num_envs=BATCH), 0
    time.sleep(max(0, start - time.monotonic()))
    while time.monotonic() < end:
        env.step("rule")
        turns += BATCH
    return turns


def scaling() -> list[list[str]]:
    """Turns in the same second, each worker with an environment of its own. The arrangements take turns."""
    envs = [db.make(**MULTIWOZ, num_envs=BATCH) for _ in range(2)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as processes, ThreadPoolExecutor(2) as threads:
        ways: dict[str, Any] = {"one process": (processes, [None]), "two processes": (processes, [None] * 2)}
        ways["two threads"] = threads, envs

        def rate(pool: Any, own: list[Any]) -> int:
            start = time.monotonic() + 0.3
            return int(sum(pool.map(partial(_turns_until, start, start + 1), own)))

        rates = np.median([[rate(*way) for way in ways.values()] for _ in range(6)][1:], 0)
    return [[name, f"{each:,.0f}", f"{each / rates[0]:.2f}"] for name, each in zip(ways, rates, strict=True)]


def curves_of_many_runs(run: Any) -> float:
    """Processor seconds to read and draw 20 settings of 3 seeds, each a copy of one run's log."""
    for number in range(60):
        (folder := run.path.parent / "many" / str(number)).mkdir(parents=True)
        settings = run.config["settings"] | {"seed": number % 3, "lr": 1e-3 * (1 + number // 3)}
        (folder / "config.json").write_text(json.dumps(run.config | {"settings": settings}))
        for name in ("metrics.jsonl", "result.json"):
            shutil.copy(run.path / name, folder)
    monitor = Monitor()
    monitor.list_runs(runs_in(run.path.parent / "many", "cpu")[0])
    monitor.chosen.value = monitor.chosen.options
    if monitor.errors or len(monitor.chosen.value) != 20:
        raise SystemExit(f"The curves failed: {monitor.errors}")
    return statistics.median(seconds(monitor.draw, clock=time.process_time) for _ in range(3))


def workbench(run: Any) -> list[list[str]]:
    """The kernel's share of the wait; the browser adds its own."""
    played = db.evaluate("random", **MULTIWOZ, dialogues=10_000)
    write_records(run.path / "transcripts.jsonl", played.dialogues)
    bench = db.explore(run)
    stepper, moves = bench.panel(0), [1] * 8 + [-1] * 8
    stepper.beside.value, stepper.cursor.value = "rule", 1
    busy = partial(seconds, clock=time.process_time)
    steps = [busy(partial(stepper.step, by)) for by in moves * 5]
    opening = statistics.median(busy(lambda: db.explore(run)) for _ in range(3))
    failures = statistics.median(busy(lambda: db.explore(run).panel(1)) for _ in range(3))
    if bench.errors or stepper.errors:
        raise SystemExit(f"The workbench failed: {bench.errors + stepper.errors}")
    return [
        [
            "a step with two policies side by side: median, slowest",
            f"{1000 * statistics.median(steps):.0f} ms, {1000 * max(steps):.0f} ms",
        ],
        ["opening a MultiWOZ run of 10,000 dialogues, with the world already read", f"{opening:.2f} s"],
        ["the same, and then the failure browser on all its dialogues", f"{failures:.2f} s"],
        ["the curves of 20 settings with 3 seeds each", f"{curves_of_many_runs(run):.2f} s"],
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        compiling = seconds(lambda: python("import dialogbench as db; db.make()", DIALOGBENCH_CACHE=scratch))
        cached = seconds(lambda: python("import dialogbench as db; db.make()", DIALOGBENCH_CACHE=scratch))
        importing = statistics.median(seconds(lambda: python("import dialogbench")) for _ in range(5))
        db.make()
        reading = seconds(lambda: db.make(**MULTIWOZ))
        runs = [briefly_trained(Path(scratch), protocol) for protocol in ("convlab2", "grounded")]
        rates = [turn_rates(run, device) for device in ["cpu"] + ["cuda"] * torch.cuda.is_available() for run in runs]
        cores = scaling()
        waits = [*workbench(runs[0]), ["reading MultiWOZ, once in a kernel", f"{reading:.2f} s"]]
        sizes = 10_000, 100_000, 1_000_000
        builds = {rows: python(BUILD, write_shop(Path(scratch, "shop"), rows)).split() for rows in sizes}
    write(
        "speed",
        "bench",
        "Speed",
        "## Turns a second",
        f"One thread, {BATCH:,} MultiWOZ dialogues at once, with resets, observations and masks; medians of 15 rounds. "
        "The rollout is a briefly trained DQN with the flat network, acting greedily, and the network alone is its "
        "forward pass. ConvLab-2 plays 86 turns a second with its rule system. How soon the learners reach a mark is "
        "in [the slot network's report](slots.md#time-to-a-mark).",
        table(["protocol", "device", "rule system", "network alone", "rollout", "rollout / network"], rates),
        "### On two cores",
        "The rule system, with an environment for each process or thread; medians of 5 seconds.",
        table(["", "turns a second", "times one process"], cores),
        "## Starting",
        table(
            ["a fresh interpreter, to", "seconds"],
            [
                ["`import dialogbench`", f"{importing:.2f}"],
                ["the first `db.make()`, which compiles the engine", f"{compiling:.1f}"],
                ["any later `db.make()`, imports included", f"{cached:.1f}"],
            ],
        ),
        "## The workbench",
        "Processor time in the kernel. The run holds the random system's dialogues, which are long and mostly fail.",
        table(["action", "time"], waits),
        "## Large tables",
        "From the CSV file to a first step, with 10,000 training goals drawn. Every row has a name and a phone number "
        "of its own. Memory is the whole process's peak, imports included.",
        table(
            ["rows", "seconds", "MB"],
            [[f"{rows:,}", f"{float(s):.1f}", f"{float(mb):.0f}"] for rows, (s, mb) in builds.items()],
        ),
    )
