"""Every single-agent learner on MultiWOZ, between the scripted floors and ceiling."""

from typing import Any

import dialogbench as db
from scripts.reporting import FIGURES, MULTIWOZ, Arm, by_seed, cost_of, flags, means, runs_of, table, train_all, write

ALGOS = ("mle", "pg", "gdpl", "ppo", "dqn", "dqfd")
CONVLAB2 = {**MULTIWOZ, "protocol": "convlab2"}
DEFAULTS = {
    protocol: [{"algo": algo, **MULTIWOZ, "protocol": protocol} for algo in ALGOS]
    for protocol in ("convlab2", "strict")
}
ONE_AID_LESS = [{"algo": "ppo", **CONVLAB2, **change} for change in ({"mask": False}, {"reward": "evaluator"})]
UNAIDED: list[tuple[dict[str, Any], str]] = [
    ({"algo": "mle", **CONVLAB2, "mask": False}, "0.56"),
    ({"algo": "pg", **CONVLAB2, "mask": False, "reward": "evaluator"}, "0.54"),
    ({"algo": "gdpl", **CONVLAB2, "mask": False, "preset": "published"}, "0.58"),
    ({"algo": "ppo", **CONVLAB2, "mask": False, "reward": "evaluator"}, "0.89"),
    ({"algo": "dqn", **CONVLAB2, "mask": False, "reward": "evaluator"}, "0.70"),
]
HEADER = ["system", "success by seed", *FIGURES.values(), "dev: start, end", "CPU seconds"]


def learned(arm: Arm) -> list[str]:
    """One learner's row."""
    runs = runs_of(arm)
    results, dev = [run.result for run in runs], [[row for row in run.metrics if row["kind"] == "dev"] for run in runs]
    course = "; ".join(f"{rows[0]['success']:.2f}, {rows[-1]['success']:.2f}" for rows in dev if rows[0]["step"] == 0)
    return [
        f"`{arm['algo']}` {flags(arm)}".strip(),
        by_seed(results),
        *means(results),
        course,
        f"{cost_of(arm, 'cpu_seconds'):.0f}",
    ]


def scripted(protocol: str) -> list[list[str]]:
    """The floors and the ceiling."""
    summaries = {
        name: [db.evaluate(name, **MULTIWOZ, protocol=protocol).summary]
        for name in ("silent", "random", "dump", "rule")
    }
    return [[f"{name} (scripted)", by_seed(summary), *means(summary), "", ""] for name, summary in summaries.items()]


if __name__ == "__main__":
    train_all([*DEFAULTS["convlab2"], *DEFAULTS["strict"], *ONE_AID_LESS, *(arm for arm, _ in UNAIDED)])
    write(
        "learners",
        "report-learners",
        "The single-agent learners on MultiWOZ",
        "Seeds 0, 1 and 2, on 1,000 test goals, with default settings but for those shown. Figures other than success "
        "are means over the seeds. *Dev: start, end* is each seed's dev success after its warm start and at its last "
        "step. CPU seconds are those of the worst seed's whole papermill command, which trains on one thread.",
        "The published training dialogues were not at hand. Cloning therefore used 899 dev dialogues, and under "
        "`strict` those runs chose their checkpoint on the other 100 dev goals. `dqfd` learns from the `terse` script.",
        "## `strict`",
        "Nothing published is comparable with these.",
        table(HEADER, [*scripted("strict"), *map(learned, DEFAULTS["strict"])]),
        "## `convlab2`",
        "The scores mean what published ones mean, but our mask and reward make the task easier to learn. These rows "
        "therefore do not compare algorithms with published ones.",
        table(HEADER, [*scripted("convlab2"), *map(learned, DEFAULTS["convlab2"])]),
        "### With one aid less",
        "Nothing was tuned again for these rows or the next.",
        table(HEADER, map(learned, ONE_AID_LESS)),
        "### Without the mask, and with the reference's reward",
        "Only these rows can be set beside published ones, and even they differ in budget, hyper-parameters and "
        "cloning data. `preset=published` is GDPL with its learned reward alone. ConvLab-2's README gives the first "
        "four, from 100 dialogues with an older user; people who rerun its defaults report 0.26 to 0.54 for PPO and "
        "0.01 for DQN. The last is from the README of Happy-Yasuo/MSc-Project.",
        table([*HEADER, "published"], [[*learned(arm), published] for arm, published in UNAIDED]),
    )
