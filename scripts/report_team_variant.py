"""ToM2C's variant: offsets in the sensor's frame, geometry for the theory of mind, and training on two team sizes."""

from collections.abc import Iterator
from typing import Any

from scripts.old_reporting import by_seed, folder_of, table, trained_here, write
from scripts.report_teams import SCORES, tested

VARIANTS: dict[str, dict[str, Any]] = {task: {"algo": "tom2c", "task": task, "preset": "variant"} for task in SCORES}
LARGE: dict[str, Any] = {"agents": 10, "targets": 10, "dialogues": 200}
SIZES = VARIANTS["msmtc"] | {"preset": "variant_sizes", "init": folder_of(VARIANTS["msmtc"])}
SIZES |= {"test_dialogues": LARGE["dialogues"]}


def scores() -> Iterator[list[str]]:
    """The variant of each task, and what it infers."""
    for task, name in SCORES.items():
        results = [run.result for run in trained_here(VARIANTS[task])]
        scripts = [f"{tested(script, task)[name]:.3f}" for script in ("rule", "central")]
        gains = (
            ", ".join(f"{each[f'{head}_accuracy'] - each[f'{head}_majority']:+.3f}" for each in results)
            for head in ("goal", "observation")
        )
        yield [f"{task} {name}", by_seed(results, name), *scripts, *gains]


def sizes() -> Iterator[list[str]]:
    """Coverage with the small team and with the large one."""
    small, plain, tuned = {"agents": 4, "targets": 5}, trained_here(VARIANTS["msmtc"]), trained_here(SIZES)
    rows = {
        "`rule`": ([tested("rule", "msmtc")], [tested("rule", "msmtc", **LARGE)]),
        "`preset=variant`": ([run.result for run in plain], [tested(run, "msmtc", **LARGE) for run in plain]),
        "then `preset=variant_sizes`": ([tested(run, "msmtc", **small) for run in tuned], [r.result for r in tuned]),
    }
    for name, both in rows.items():
        yield [name, *(by_seed(results, "coverage") for results in both)]


if __name__ == "__main__":
    write(
        "team-variant",
        "report-team-variant",
        "A variant of ToM2C",
        "[The variant](../docs/teams.md#a-variant-that-knows-where-things-lie) is not the published method, whose "
        "figures are in [the teams' report](teams.md). Seeds 0, 1 and 2, on 500 test episodes. Settings and "
        "checkpoints were chosen on dev.",
        "## Scores",
        "The last two columns are each guess's accuracy, less that of always giving the commonest answer.",
        table(["score", "`preset=variant`, by seed", "`rule`", "`central`", "goals", "observations"], scores()),
        "In `msmtc` a sensor can say nothing about a target that it does not observe itself, though accuracy is "
        "counted over all targets. That keeps the gain on goals small.",
        "## Team sizes",
        f"Coverage in `msmtc`. The large team is tested on {LARGE['dialogues']} episodes. The second stage trains on "
        "both sizes in turn, and chooses its checkpoint with the large team.",
        table(["team", "4 sensors, 5 targets", "10 sensors, 10 targets"], sizes()),
    )
