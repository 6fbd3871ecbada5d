"""The single-agent learners beside ConvLab's: its rules and its reward, with no mask."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.acts.env.vocabulary import delexicalise
from dialogbench.acts.task.task import ActTask
from dialogbench.views.style import PALETTE, Plot, tidy_axes
from scripts.old_reporting import FIGURES, MULTIWOZ, ROOT, Arm, by_seed, flags, means, table, trained_here, write

WORLD: dict[str, Any] = {**MULTIWOZ, "protocol": "convlab2", "mask": False}
LIKE_FOR_LIKE: list[tuple[dict[str, Any], str]] = [
    ({"algo": "mle"}, "0.56"),
    ({"algo": "pg", "reward": "convlab3"}, "0.54"),
    ({"algo": "ppo", "reward": "convlab3"}, "0.89"),
    ({"algo": "dqn", "reward": "convlab3", "actions": "composite"}, "0.70"),
    ({"algo": "dqfd", "reward": "convlab3"}, ""),
]
STALLING: dict[str, Any] = {"algo": "ppo", "reward": "evaluator", "steps": 150_000}
GDPL: list[dict[str, Any]] = [
    {"algo": "gdpl", "preset": "learned"},
    {"algo": "gdpl", "preset": "learned", "estimator_lr": 1e-12},
    {"algo": "gdpl", "preset": "published", "steps": 60_000},
]
HEADER = ["system", "success by seed", *FIGURES.values(), "dev: start, end", "seconds"]


def rows_of(run: Any, kind: str) -> list[dict[str, Any]]:
    """One kind of row from a run's log."""
    return [row for row in run.metrics if row["kind"] == kind and row.get("success") is not None]


def learned(arm: Arm) -> list[str]:
    """One learner's row."""
    runs = trained_here({**arm, **WORLD})
    results, dev = [run.result for run in runs], [rows_of(run, "dev") for run in runs]
    course = "; ".join(f"{rows[0]['success']:.2f}, {rows[-1]['success']:.2f}" for rows in dev if rows[0]["step"] == 0)
    return [
        f"`{arm['algo']}` {flags(arm)}".strip(),
        by_seed(results),
        *means(results),
        course,
        *means(results, ["seconds"]),
    ]


def scripted() -> Iterator[list[str]]:
    """The floors and the ceiling."""
    for name in ("random", "dump", "rule"):
        summary = [db.evaluate(name, **WORLD).summary]
        yield [f"{name} (scripted)", by_seed(summary), *means(summary), "", "", ""]


def draw_stalling() -> None:
    """The return in training beside success on dev, for both rewards."""
    figure = Plot(figsize=(8, 2.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for colour, arm in zip(PALETTE, (STALLING, LIKE_FOR_LIKE[2][0]), strict=False):
        for seed, run in enumerate(trained_here({**arm, **WORLD})):
            for axes, (kind, name) in zip(panels, (("train", "reward"), ("dev", "success")), strict=True):
                rows = [row for row in rows_of(run, kind) if row["step"] <= 1.02 * STALLING["steps"]]
                curve = [row["step"] / 1000 for row in rows], [row[name] for row in rows]
                axes.plot(*curve, color=colour, linewidth=1, label=None if seed else f"reward={arm['reward']}")
    for axes, title in zip(panels, ("return in training", "success on dev"), strict=True):
        axes.set(title=title, xlabel="thousands of steps")
        tidy_axes(axes)
    panels[1].set_ylim(0, 1)
    panels[0].legend(frameon=False)
    figure.savefig(ROOT / "reports/learners-stalling.png", dpi=110, facecolor="white")


def expressible() -> Iterator[list[str]]:
    """The share of people's replies in the test split that each set of actions can say exactly."""
    task = ActTask("multiwoz", ActTask.Settings.among(WORLD))
    assert task.game.world.spoken
    index = {entry: place for place, entry in enumerate(task.game.layout.system)}
    replies = [turn["sys"] for log in task.game.world.spoken("test") for turn in log["turns"] if turn["sys"]]
    bits, common = [delexicalise(reply, index) for reply in replies], set(task.composites())
    whole = np.array([len(own) == len(reply) for own, reply in zip(bits, replies, strict=True)])
    sets = {
        f"one of {len(index)} acts (`dqn`)": [len(own) == 1 for own in bits],
        f"those, or one of {len(common)} composites (`actions=composite`)": [len(b) == 1 or b in common for b in bits],
        "any set of those acts (`mle`, `pg`, `ppo`, `gdpl`)": [bool(own) for own in bits],
    }
    for name, fits in sets.items():
        yield [name, f"{np.mean(whole & fits):.3f}", f"{np.mean(fits):.3f}"]


if __name__ == "__main__":
    compared = [*scripted(), *([*learned(arm), published] for arm, published in LIKE_FOR_LIKE)]
    draw_stalling()
    write(
        "learners",
        "report-learners",
        "The single-agent learners beside ConvLab's",
        "MultiWOZ under `convlab2` with `mask=False`, on 1,000 test goals, with seeds 0, 1 and 2 and default settings "
        "but for those shown. Figures other than success are means over the seeds. *Dev: start, end* is each seed's "
        "dev success after its warm start and at its last step. Seconds are those of the run's log, on one thread. "
        "[The default protocol has its own report](grounded.md#the-default-learners).",
        "## Like for like",
        "The rules, the state and the acts are ConvLab-2's, and the reward is ConvLab-3's. The published figures were "
        "won with ConvLab-2's rewards and other budgets, and cloned from the training dialogues; ours cloned from 899 "
        "dev dialogues, and `dqfd` learns from the `terse` script. ConvLab-2's README gives the first three, from 100 "
        "dialogues with an older user. DQN's is from the README of Happy-Yasuo/MSc-Project.",
        table([*HEADER, "published"], compared),
        "Read success beside the acts a turn. This reward charges nothing for an act, and this scorer nothing for an "
        "unasked fact, so the policy-gradient learners come to say about as much as `dump`.",
        "## What ConvLab-2's reward pays for",
        "`evaluator` pays 40 in every turn in which the dialogue counts as a success, and 5 while one domain does. PPO "
        "learns to keep the user talking, so its return rises while its success falls. Each line is a seed.",
        "![PPO's return and success under the two rewards](learners-stalling.png)",
        table(HEADER, [learned(STALLING)]),
        "## GDPL with no task reward",
        "The second row is a control: its estimator never learns, so its reward is noise. The third is the published "
        "form. Where a run's best checkpoint is its clone, the test score is the clone's, and the run's notes say so.",
        table(HEADER, map(learned, GDPL)),
        "## What each set of actions can say",
        "The share of people's replies in the test split that are exactly one action. *Known acts* first leaves out "
        "the acts that ConvLab-2's vocabulary lacks.",
        table(["actions", "whole reply", "known acts"], expressible()),
    )
