"""The protocol `grounded`: what good systems, bad systems and learners score under it."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.acts.engine.cheats import CHEATS
from dialogbench.acts.env.protocols import PROFILES
from dialogbench.acts.task.task import ActTask
from dialogbench.runs.task import build_task
from scripts.agreement import disagreements
from scripts.attacks import Timed
from scripts.old_reporting import MULTIWOZ, ROOT, SHARED, Arm, by_seed, cost_of, runs_of, table, train_all, write

TRAINED: dict[str, dict[str, Any]] = {"town": {"task": "town"}, "MultiWOZ": MULTIWOZ}
WORLDS = TRAINED | {"SGD": {"task": "sgd", "data": str(SHARED / "data" / "sgd")}}
ONE_SEED, AGREEMENT = (0,), 10_000
OTHERS = [{"algo": algo, **world} for algo in ("dqfd", "mle", "pg", "gdpl", "madpl") for world in TRAINED.values()]
OTHERS += [{"algo": algo, "task": "town"} for algo in ("crl", "iterdpl")]
ATTACKS: dict[str, Arm] = {
    "PPO that sees only the mask and the turn number": {
        "algo": f"{ROOT}/scripts/attacks.py:MaskOnly",
        "demonstrations": "rule",
        "progress_reward": 0.2,
        "entropy_weight": 0.01,
        "lr": 0.002,
        "steps": 350_000,
    },
    "PPO paid for success alone": {
        "algo": "ppo",
        "act_cost": 0,
        "fact_cost": 0,
        "progress_reward": 0,
        "domain_reward": 0,
    },
}


def task_of(world: Arm) -> ActTask:
    """A world's task, with the default settings."""
    task = build_task(world["task"], {name: value for name, value in world.items() if name != "task"})
    assert isinstance(task, ActTask)
    return task


def where_asked(dialogues: Sequence[Any]) -> str:
    """Success on the goals that have a question, and on all."""
    asked = [d["success"] for d in dialogues if any("reqt" in parts for parts in d["goal"].values())]
    return f"{np.mean(asked):.3f} ({np.mean([d['success'] for d in dialogues]):.3f})"


def best_timed(world: Arm) -> str:
    """The deaf script's timing is chosen on dev."""
    task = task_of(world)
    scripts = [Timed(task.game.world, task.spec, facts, wait) for facts, wait in product((1, 2, 3), (0, 1, 2))]
    best = max(scripts, key=lambda script: db.evaluate(script, split="dev", **world).summary["success"])
    return where_asked(db.evaluate(best, **world).dialogues)


def scripts() -> list[str]:
    """The rule system with each user, and the bad scripts with the standard one."""
    good = [
        [
            f"`{user}`",
            *(f"{db.evaluate('rule', user=user, **world).summary['success']:.3f}" for world in WORLDS.values()),
        ]
        for user in PROFILES
    ]
    bad = [
        [f"`{name}`", *(where_asked(db.evaluate(name, **world).dialogues) for world in WORLDS.values())]
        for name in ("silent", "random", "dump", *CHEATS)
    ]
    return [
        "## The rule system",
        table(["user", *WORLDS], good),
        "## Bad scripts",
        "Success on the goals that have a question, and in brackets on all goals. A goal that only books is rightly "
        "met by naming and booking. The timed script sees only the mask: it names, books when it may, and goes round "
        "a domain's facts. How many it says at once, and from which reply on, is the best of nine choices on dev. "
        "What it gets is the luck of guessing a goal's question.",
        table(["system", *WORLDS], [*bad, ["timed and deaf", *map(best_timed, WORLDS.values())]]),
    ]


def _valueless(dialogues: Sequence[Any]) -> int:
    acts = (act for dialogue in dialogues for turn in dialogue["turns"] for act in turn["sys"])
    return sum(act[0] != "Request" and act[2] != "none" and act[3] in ("", "none", "?") for act in acts)


def defaults() -> str:
    """DQN and PPO, over three seeds."""
    rows = []
    for (name, world), algo in product(TRAINED.items(), ("dqn", "ppo")):
        runs = runs_of(arm := {"algo": algo, **world})
        results, valueless = [run.result for run in runs], sum(_valueless(run.dialogues) for run in runs)
        seconds = f"{cost_of(arm, 'cpu_seconds'):.0f}"
        rows.append([name, f"`{algo}`", by_seed(results), by_seed(results, "empty_replies"), valueless, seconds])
    return table(["world", "algo", "success by seed", "with an empty reply", "acts with no value", "CPU seconds"], rows)


def _start_and_end(arm: Arm) -> list[str]:
    (run,) = runs_of(arm, ONE_SEED)
    dev = [row["success"] for row in run.metrics if row["kind"] == "dev"]
    return [f"`{arm['algo']}`", arm["task"], f"{run.result['success']:.3f}", f"{dev[0]:.2f}", f"{dev[-1]:.2f}"]


def attacks() -> str:
    """Learners that are free to look for holes."""
    rows = []
    for (label, attack), (name, world) in product(ATTACKS.items(), TRAINED.items()):
        (run,) = runs_of({**attack, **world}, ONE_SEED)
        rows.append(
            [label, name, where_asked(run.dialogues), *(f"{run.result[k]:.2f}" for k in ("precision", "turns"))]
        )
    return table(["learner", "world", "success", "precision", "turns"], rows)


def agreement() -> str:
    """The engine's verdicts beside the string scorer's."""
    rows = []
    for name, world in WORLDS.items():
        task = task_of(world)
        differing, successes = disagreements(task.game, task.settings, AGREEMENT)
        rows.append([name, f"{AGREEMENT:,}", f"{successes:,}", len(differing)])
    return table(["world", "dialogues", "successes", "verdicts that differ"], rows)


def text() -> str:
    """The cap on unasked placeholders."""
    results = {name: db.evaluate(name, "text", data=MULTIWOZ["data"]).summary for name in ("dump", "human")}
    rows = [[f"`{name}`", f"{each['strict_success']:.3f}", f"{each['success']:.3f}"] for name, each in results.items()]
    return table(["system", "`strict`", "`grounded`"], rows)


if __name__ == "__main__":
    train_all({"algo": algo, **world} for algo in ("dqn", "ppo") for world in TRAINED.values())
    train_all([*OTHERS, *({**arm, **world} for arm in ATTACKS.values() for world in TRAINED.values())], ONE_SEED)
    write(
        "grounded",
        "report-grounded",
        "The protocol `grounded`",
        "Success on all test goals, under [the default rules](../docs/grounded.md). On 1,000 goals, the 95% interval "
        "reaches at most 0.03 to either side.",
        *scripts(),
        "## The default learners",
        "`papermill nbs/train.ipynb out.ipynb -p algo ALGO`, with seeds 0, 1 and 2. Checkpoints are chosen on dev. CPU "
        "seconds are the worst seed's, for the whole command, with the engine compiled.",
        defaults(),
        "The other learners have their defaults too, and seed 0. The first score on dev is that of the clone, where "
        "there is one. Those that learn both sides are scored as a pair.",
        table(["algo", "task", "success", "first on dev", "last on dev"], map(_start_and_end, OTHERS)),
        "## Learners that look for holes",
        "Seed 0. Success is on the goals that have a question, and in brackets on all. The first starts from a clone "
        "of the rule system, and is paid for each step towards the goal. The second pays nothing for acts or for "
        "unasked facts, and so says whatever the protocol lets it.",
        attacks(),
        "## The engine and the string scorer",
        "Random play, and the rule system's replies with acts dropped, repeated, added or given other values; half of "
        "each with noise 0.3, mixed users and no mask. Compared are success, lenient success, the counts of right, "
        "wrong and missing answers, and whether anything false was said.",
        agreement(),
        "## Task `text`",
        "MultiWOZ's test dialogues. `dump` is given the true belief, and says every placeholder.",
        text(),
    )
