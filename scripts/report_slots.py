"""The slot network beside the flat one and beside release 0.1.0, under noise, and `pretrained` in unseen worlds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.acts.task.task import ActTask
from scripts.old_reporting import (
    MULTIWOZ,
    ROOT,
    RUNS,
    SEEDS,
    SHARED,
    Arm,
    by_seed,
    flags,
    folder_of,
    lead,
    table,
    trained_here,
    write,
)

RELEASE = "d56b97d"
SGD = {"task": "sgd", "data": str(SHARED / "data" / "sgd")}
CAMREST = {"task": "custom", "data": str(SHARED / "data" / "unified" / "camrest")}
WORLDS: dict[str, dict[str, Any]] = {"MultiWOZ": MULTIWOZ, "CamRest": CAMREST, "SGD": SGD, "`town`": {"task": "town"}}
NOISY = {**MULTIWOZ, "noise": 0.3}
Arms = list[dict[str, Any]]
DEFAULT: Arms = [{"algo": "dqn", **MULTIWOZ}, {"algo": "ppo", **MULTIWOZ}, {"algo": "dqn", **SGD}]
DEFAULT += [{"algo": algo, "task": "town"} for algo in ("dqn", "ppo")]
HARD: Arms = [{"algo": "ppo", **NOISY}, {"algo": "dqn", **NOISY}, {"algo": "dqn", **NOISY, "init": "pretrained"}]
ONE_SEED: Arms = [
    {"algo": "ppo", **NOISY, "memory": "gru"},
    {"algo": "ppo", **NOISY, "noise": 0.5},
]
ONE_SEED += [{"algo": "ppo", **MULTIWOZ, "user": "reticent", "steps": 100_000}]
# Run by either version. It prints the steps and the processor seconds between PPO's first and last row of training.
PACE = """
import sys, tempfile, time, dialogbench as db
rows = []
def note(row, learner):
    if row["kind"] == "train" and row["phase"] == "train":
        rows.append((row["step"], time.process_time()))
for seed in (0, 1, 2):
    rows.clear()
    db.train("ppo", "multiwoz", data=sys.argv[1], seed=seed, steps=24_000, eval_every=10**6, eval_dialogues=10,
             test_dialogues=10, clone_steps=0, progress=False, callbacks=[note], run_dir=tempfile.mkdtemp())
    print((rows[-1][0] - rows[0][0]) / (rows[-1][1] - rows[0][1]))
"""


# A child's peak memory starts from its parent's, so a command is measured from a small process of its own.
METER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, sep="\\n")
sys.exit(bool(status))
"""


def kept(name: str, measure: Callable[[], Any]) -> Any:
    """A measurement, taken once and kept beside the runs."""
    if not (path := RUNS / "slots" / f"{name}.json").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def act_task(name: str, settings: Arm) -> ActTask:
    """The task called `name`."""
    return ActTask(name, ActTask.Settings.parse(settings))


def runs_of(arm: Arm) -> list[Any]:
    """An arm's runs, by seed."""
    return trained_here({**arm, "eval_dialogues": 300}, SEEDS[:1] if arm in ONE_SEED else SEEDS)


class Reached(Exception):
    """Ends a run that has reached its mark."""


def until(arm: Arm, mark: float, every: int, seed: int) -> tuple[float, int | None]:
    """The processor seconds of training, and the steps, until dev success reaches `mark`; no steps if it never does."""
    spent, last, reached = 0.0, 0.0, list[tuple[float, int]]()

    def watch(row: dict[str, Any], learner: object) -> None:
        nonlocal spent, last
        if row["kind"] == "train" and last:  # a row of training follows only training, or the saving after a dev row
            spent += time.process_time() - last
        last = time.process_time()
        if row["kind"] == "dev" and row["success"] >= mark:
            reached.append((spent, row["step"]))
            raise Reached

    with tempfile.TemporaryDirectory() as folder, suppress(Reached):
        small = {"eval_every": every, "eval_dialogues": 200, "eval_transcripts": 0, "test_dialogues": 1}
        db.train(**arm, **small, seed=seed, run_dir=folder, progress=False, callbacks=[watch])
    return reached[0] if reached else (spent, None)


def race(mark: float, *arms: tuple[Arm, int]) -> Iterator[list[str]]:
    """A row for each arm, with how many times sooner than the first it gets there."""
    first = 0.0
    for arm, every in arms:
        name = f"until,{mark},{folder_of(arm).name}"
        reached = [kept(f"{name},{seed}", partial(until, arm, mark, every, seed)) for seed in SEEDS]
        mean = float(np.mean([seconds for seconds, _ in reached]))
        first = first or mean
        yield [
            f"`{arm['algo']}` {flags(arm)}".strip(),
            str(mark),
            ", ".join(f"{seconds:.1f}" for seconds, _ in reached),
            ", ".join("never" if steps is None else str(steps) for _, steps in reached),
            f"{first / mean:.1f}" if mean > 0 else "at once",
        ]


def run_in(source: Any, *arguments: Any) -> tuple[str, float, float]:
    """What Python printed with the package in `source`, its processor seconds, and its largest process's megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        settings, command = (
            os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
            [sys.executable, *arguments],
        )
        done = subprocess.run(
            [sys.executable, "-c", METER, *command], cwd=folder, env=settings, capture_output=True, text=True
        )
    if done.returncode:
        raise SystemExit(f"This failed in {source}: {arguments}")
    printed, seconds, memory = f"\n{done.stdout}".rsplit("\n", 3)[:3]
    return printed, float(seconds), int(memory) / (2**20 if sys.platform == "darwin" else 2**10)


def beside_the_release() -> Iterator[list[str]]:
    """PPO's pace, which compiles both engines, and then the cost of whole commands. The two versions take turns."""
    if not (old := RUNS / RELEASE).exists():
        old.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    sources = {"release": old, "now": ROOT}

    def row(name: str, before: Any, now: Any) -> list[str]:
        cells = [", ".join(f"{value:.0f}" for value in side) for side in (before, now)]
        return [name, *cells, f"{np.mean(now) / np.mean(before):.2f}"]

    def command(name: str, seed: int, *more: str) -> Any:
        words = ["-m", "papermill", sources[name] / "nbs/train.ipynb", "out.ipynb", "-p", "seed", str(seed), *more]
        return kept(",".join(["command", name, str(seed), *more]), partial(run_in, sources[name], *words))[1:]

    paces = [kept(f"pace,{name}", partial(run_in, at, "-c", PACE, MULTIWOZ["data"])) for name, at in sources.items()]
    yield row("PPO's steps a second on MultiWOZ", *(np.array(pace[0].split(), float) for pace in paces))
    seconds, megabytes = np.transpose([[command(name, seed) for name in sources] for seed in SEEDS])
    yield row("the default command's processor seconds", *seconds)
    yield row("its megabytes", *megabytes)
    yield row("its seconds with `preset=smoke`", *([command(name, 0, "-p", "preset", "smoke")[0]] for name in sources))


def with_empty_replies(run: Any) -> float:
    """The share of its test dialogues in which the system once said nothing."""
    return float(np.mean([any(not turn["sys"] for turn in dialogue["turns"][1:]) for dialogue in run.dialogues]))


def tuned_rule(arm: Arm) -> Any:
    """The rule system on an arm's test, with the `confirm_below` that does best on dev."""
    world = {name: arm[name] for name in ("data", "noise", "user") if name in arm}
    levels = (0.4, 0.5, 0.6, 0.7, 0.8) if "noise" in arm else (0.5,)
    best = max(
        levels,
        key=lambda level: act_task(arm["task"], world | {"confirm_below": level}).solved("rule", "dev", None, 1).mean(),
    )
    return [{"success": d["success"]} for d in db.evaluate("rule", arm["task"], confirm_below=best, **world).dialogues]


def learned(arm: Arm) -> list[str]:
    """One arm's row."""
    runs, world = runs_of(arm), next(name for name, world in WORLDS.items() if world["task"] == arm["task"])
    rule = kept(f"rule,{arm['task']},{arm.get('noise')},{arm.get('user')}", lambda: tuned_rule(arm))
    tested = [run.dialogues for run in runs]
    return [
        world,
        f"`{arm['algo']}` {flags(arm)}".strip(),
        by_seed([run.result for run in runs]),
        f"{np.mean([d['success'] for d in rule]):.3f}",
        lead(tested, [rule]),
        f"{max(map(with_empty_replies, runs)):.1%}",
        f"{runs[0].settings['steps']:,}",
    ]


def unseen(name: str) -> list[str]:
    """`pretrained` in one world."""

    def scored() -> list[float]:
        cases: list[dict[str, Any]] = [{}, {"noise": 0.3}, {"noise": 0.5}, {"user": "reticent"}]
        world = {key: value for key, value in WORLDS[name].items() if key != "task"}
        return [
            act_task(WORLDS[name]["task"], world | case).solved("pretrained", "test", None, 3).mean() for case in cases
        ]

    return [name, *(f"{success:.3f}" for success in kept(f"pretrained,{WORLDS[name]['task']}", scored))]


def main() -> None:
    """Measure whatever has not been kept, and write the page."""
    shipped, races = [unseen(name) for name in WORLDS], list[list[str]]()
    rows = [learned(arm) for arm in DEFAULT + HARD + ONE_SEED]
    for algo, every in (("dqn", 3000), ("ppo", 6000)):
        arm = {"algo": algo, **MULTIWOZ}
        races += race(0.95, (arm | {"network": "mlp"}, 20_000), (arm, every), (arm | {"init": "pretrained"}, every))
    costs = list(beside_the_release())
    write(
        "slots",
        "report-slots",
        "The slot network and `pretrained`",
        "All under `grounded`, on the test goals, with default settings but for those shown. Three figures are of "
        "seeds 0, 1 and 2, and one is of seed 0. "
        "Times are processor seconds on one thread, beside other work, so read them as ratios.",
        "## `pretrained`",
        "It was trained and chosen on generated worlds alone. Each figure is the mean of three evaluation seeds.",
        table(["world", "standard user", "noise 0.3", "noise 0.5", "`reticent` user"], shipped),
        "## Learners",
        "The checkpoint is chosen on 300 dev goals. `rule` has the `confirm_below` that does best on dev, and the lead "
        "over it has its 95% interval over goals. *Empty* is the worst seed's share of dialogues with an empty reply.",
        table(["world", "learner", "success by seed", "`rule`", "lead", "empty", "steps"], rows),
        "## Time to a mark",
        "On MultiWOZ: training, with cloning and saving but without evaluating, until success on 200 dev goals first "
        "reaches the mark. It is looked at every 20,000 steps, or for the slot network every 3,000 (DQN) "
        "or 6,000 (PPO). *Sooner* is against the first row of each group; *at once* means before any training. "
        "A run that *never* gets there counts with the time of its whole budget.",
        table(["learner", "mark", "seconds by seed", "steps by seed", "times sooner"], races),
        f"## Beside release 0.1.0 ({RELEASE})",
        "Each has its own defaults and protocol. The command is `papermill nbs/train.ipynb out.ipynb`, with the "
        "engine compiled; megabytes are those of its largest process. PPO's pace is taken over 24,000 steps. "
        "With `preset=smoke` next to nothing is trained or tested, so that row is what it costs to start Jupyter, "
        "import torch and draw the plots.",
        table(["", "0.1.0", "now", "ratio"], costs),
    )


if __name__ == "__main__":
    main()
