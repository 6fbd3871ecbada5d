"""Participants in plain Python: their scores, their speed, and what the compiled path pays for them."""

import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.acts.task.task import ActTask
from dialogbench.runs.resolving import resolve_agent
from scripts.old_reporting import MULTIWOZ, ROOT, SEEDS, by_seed, interval, table, write

RELEASE, WAIT, ROUNDS = "d56b97d", 0.05, 41
BYE = ["bye", "general", "none", "none"]
STEPPING = """
import sys, time
import dialogbench as db
env = db.make("multiwoz", data=sys.argv[1], num_envs=1024)
for _ in sys.stdin:
    start = time.process_time()
    for _ in range(100):
        env.step("rule")
    print(102_400 / (time.process_time() - start), flush=True)
"""


class Trivial:
    """A system that always asks whether there is anything else."""

    def respond(self, acts: Any) -> Any:
        return [["reqmore", "general", "none", "none"]]


class Brief:
    """A user that names a domain seven times, and leaves."""

    def __init__(self, goal: Any) -> None:
        self.turns = iter([[["Inform", next(iter(goal)), "none", "none"]]] * 7)

    def respond(self, acts: Any) -> Any:
        return next(self.turns, [BYE])


def from_the_manual(folder: Path) -> dict[str, str]:
    """References to the classes on the manual's page."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/participants.md").read_text(), re.DOTALL)
    slow = "class Slow{0}({0}):\n    async def respond(self, acts):\n        await asyncio.sleep({1})\n"
    slow += "        return super().respond(acts)\n"
    blocking = f"class Blocking(MySystem):\n    def respond(self, acts):\n        time.sleep({WAIT})\n"
    blocking += "        return super().respond(acts)\n"
    slower = slow.format("MySystem", WAIT), slow.format("MyUser", WAIT), blocking
    source = "\n".join(["import asyncio, time", *examples, *slower])
    (folder / "mine.py").write_text(source)
    return {name: f"{folder / 'mine.py'}:{name}" for name in re.findall(r"^class (\w+)", source, re.MULTILINE)}


def scores(own: dict[str, str]) -> str:
    """Each pairing on all test goals, and PPO trained against the manual's user."""
    system, user = own["MySystem"], own["MyUser"]
    pairings = [("town", system, None), ("town", "rule", user), ("town", system, user), ("multiwoz", system, None)]
    rows = []
    for task, agent, partner in [*pairings, ("multiwoz", system, user)]:
        summary = db.evaluate(agent, user=partner, **(MULTIWOZ if task == "multiwoz" else {})).summary
        rows.append([task, agent.split(":")[-1], "MyUser" if partner else "standard", interval(summary)])
    with tempfile.TemporaryDirectory() as folder:
        runs: Any = [
            db.train("ppo", user=user, seed=seed, run_dir=f"{folder}/{seed}", progress=False) for seed in SEEDS
        ]
        rows.append(["town", "`ppo`, by seed", "MyUser", by_seed([run.result for run in runs])])
    return table(["world", "system", "user", "success"], rows)


def same_as_compiled(own: dict[str, str]) -> str:
    """The rule system behind the tools, beside the compiled one."""
    rows = []
    for world in ({"task": "town"}, MULTIWOZ):
        inside, outside = (
            db.evaluate(system, dialogues=1000, **world).dialogues for system in ("rule", own["Wrapped"])
        )
        pairs = list(zip(inside, outside, strict=True))
        same = [sum(a[key] == b[key] for a, b in pairs) for key in ("success", "reasons")]
        words = sum([t["sys"] for t in a["turns"]] == [t["sys"] for t in b["turns"]] for a, b in pairs)
        rows.append([world["task"], len(pairs), *same, words])
    return table(["world", "dialogues", "same success", "same reasons", "same replies"], rows)


def turns_a_second(system: Any, user: Any) -> list[str]:
    """Medians of five: of play that the engine scores, and of whole evaluations."""
    agent = resolve_agent(system)
    player = agent.player(task := agent.task("town", {"user": user} if user else {}))
    assert isinstance(task, ActTask)
    turns = sum(len(dialogue["turns"]) for dialogue in db.evaluate(system, user=user).dialogues)

    goals = task.game.goals("test")

    def rate(play: Callable[[], Any]) -> float:
        start = time.process_time()
        play()
        return turns / (time.process_time() - start)

    ways = (
        partial(task._play, player, task.user, goals, len(goals), 0, 0, "test"),
        partial(db.evaluate, system, user=user),
    )
    return [f"{statistics.median(rate(way) for _ in range(5)):,.0f}" for way in ways]


def waiting(own: dict[str, str]) -> str:
    """200 dialogues whose participants wait before every move."""

    def seconds(system: str, user: str | None, parallel: int) -> float:
        start = time.perf_counter()
        db.evaluate(system, user=user, dialogues=200, parallel=parallel)
        return time.perf_counter() - start

    rows = []
    for name, system, user, parallel in (
        ("not `async`", own["Blocking"], None, 32),
        ("`async`", own["SlowMySystem"], own["SlowMyUser"], 200),
    ):
        alone, together = seconds(system, user, 1), seconds(system, user, parallel)
        rows.append([name, parallel, f"{alone:.1f}", f"{together:.1f}", f"{alone / together:.0f}"])
    return table(["system", "`parallel`", "seconds, one at a time", "seconds, together", "times sooner"], rows)


def compiled_path(revision: str) -> str:
    """This checkout and another revision each step in a process of their own, in alternation."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        subprocess.run(["git", "archive", "-o", f"{folder}/old.tar", revision, "dialogbench"], cwd=ROOT, check=True)
        with tarfile.open(f"{folder}/old.tar") as archive:
            archive.extractall(folder, filter="data")
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", STEPPING, MULTIWOZ["data"]]
        processes: Any = [
            stack.enter_context(subprocess.Popen(command, cwd=place, env=os.environ | {"PYTHONPATH": place}, **pipes))
            for place in (folder, str(ROOT))
        ]

        def rate(process: Any) -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        rounds = [[rate(process) for process in processes] for _ in range(ROUNDS + 1)][1:]
    medians = [f"{statistics.median(rates):,.0f}" for rates in zip(*rounds, strict=True)]
    ratio = statistics.median(new / old for old, new in rounds)
    return table([f"at {revision}", "now", "median ratio"], [[*medians, f"{ratio:.2f}"]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        own = from_the_manual(Path(folder))
        casts = {"trivial, trivial": (Trivial, Brief), "trivial, standard": (Trivial, None)}
        speeds = [[name, *turns_a_second(*cast)] for name, cast in casts.items()]
        speeds += [["MySystem, MyUser", *turns_a_second(own["MySystem"], own["MyUser"])]]
        speeds += [["rule, standard (both compiled)", *turns_a_second("rule", None)]]
        write(
            "participants",
            "report-participants",
            "Participants in plain Python",
            "`MySystem`, `MyUser` and `Wrapped` are the classes in [the manual](../docs/participants.md). "
            "The protocol is `grounded` unless another is named.",
            "## Scores",
            "On all test goals, with 95% intervals. PPO has its defaults, and trains against the user that tests it.",
            scores(own),
            "## The rule system behind the tools",
            same_as_compiled(own),
            "## Turns a second",
            "1,000 goals in `town`, by processor time; medians of 5. A turn is a move of each side. Play is what "
            "training does, in one batch and with the engine's verdict. A whole `db.evaluate` plays each dialogue "
            "of a Python participant on its own, writes it down, and judges it again from its strings.",
            table(["system, user", "play", "whole evaluation"], speeds),
            "## Waiting together",
            f"200 dialogues of `MySystem`, made to wait {WAIT * 1000:.0f} ms a move. The `async` one talks to "
            "`MyUser`, which waits too.",
            waiting(own),
            "## The compiled path",
            "Turns a second of the rule system in 1,024 MultiWOZ dialogues, by processor time, "
            f"beside the first release; {ROUNDS} rounds in alternation.",
            compiled_path(RELEASE),
        )
