"""The default learners with every user and under noise, and our learners in the learning suite."""

from collections.abc import Iterator
from typing import Any

from dialogbench.acts.env.protocols import PROFILES
from dialogbench.api.studies.ranking import MARK, draw_ranking, ranking_of, ranking_tables, trained_in
from dialogbench.api.studies.sweep import SweepSettings
from dialogbench.runs.run import trained_task
from dialogbench.runs.task import build_task
from scripts.old_reporting import ROOT, RUNS, table, trained_here, write

WORLDS: dict[str, dict[str, Any]] = {"`town`": {"task": "town"}}
QUICK = {"test_dialogues": 20}  # the figures below come from the engine's own score, which is far quicker
NOISY: dict[str, Any] = {"user": "standard", "noise": 0.3}
GOALS = 500
RANKED = ("dqn", "pg", "ppo", "mle")


def success(run: Any, **changes: Any) -> float:
    """Of a run's system, on the test goals."""
    return float(trained_task(run, **changes).solved(run.agent(), "test", GOALS, 1).mean())


def by_profile(algo: str, world: str) -> list[str]:
    """The worst seed with each user."""
    runs = trained_here({"algo": algo, **WORLDS[world], **QUICK})
    worst = [min(success(run, user=user) for run in runs) for user in PROFILES]
    return [f"`{algo}`", world, *(f"{score:.3f}" for score in worst)]


def tuned_rule(world: str) -> float:
    """The rule system under noise, with the `confirm_below` that does best on dev."""
    settings = {**WORLDS[world], **NOISY}
    name = settings.pop("task")
    tasks = [build_task(name, settings | {"confirm_below": level / 10}) for level in range(3, 10)]
    best: Any = max(tasks, key=lambda task: task.solved("rule", "dev", GOALS, 1).mean())
    return float(best.solved("rule", "test", GOALS, 1).mean())


def under_noise(world: str) -> list[str]:
    """DQN by seed, beside the rule system."""
    runs = trained_here({"algo": "dqn", **WORLDS[world], **NOISY, **QUICK, "eval_dialogues": 300})
    return [world, ", ".join(f"{success(run):.3f}" for run in runs), f"{tuned_rule(world):.3f}"]


def ranking() -> Iterator[str]:
    """The suite's tables. PPO enters a second time, on other seeds."""
    sweep = SweepSettings(runs_dir=str(RUNS / "learning"), jobs=0, progress=False)
    entries = trained_in("learning", RANKED, [0, 1, 2], {}, sweep)
    entries.runs.update(trained_in("learning", {"ppo again": "ppo"}, [3, 4, 5], {}, sweep).runs)
    found = ranking_of(entries, MARK)
    draw_ranking(found, MARK).savefig(ROOT / "reports/learning.png", dpi=110, facecolor="white")
    for each in ranking_tables(found, entries, MARK):
        yield from (f"### {each.title}", each.about, each.as_markdown())
    yield "![Success on dev against steps](learning.png)"


def report() -> None:
    """Write the report."""
    write(
        "learning",
        "report-learning",
        "The default learners, and the learning suite",
        f"Under `grounded`, with default settings, on seeds 0, 1 and 2. Outside the suite, figures are on {GOALS} test "
        "goals, by the engine's own score, of the checkpoint chosen on dev.",
        "## Every user",
        "The worst seed with each profile, after training with `mixed` users. `dqn` starts from nothing. `ppo` starts "
        "as a clone of the rule system, which is already this good. DQN does not always find out that a `reticent` "
        "user must be asked. In single runs on MultiWOZ it never did, with longer horizons or more exploration either.",
        table(["learner", "world", *PROFILES], [by_profile(a, world) for a in ("dqn", "ppo") for world in WORLDS]),
        "## DQN at noise 0.3",
        "With the standard user and no demonstrations. `rule` has the `confirm_below` that does best on dev.",
        table(["world", "`dqn` by seed", "`rule`"], map(under_noise, WORLDS)),
        "## The learning suite",
        "[The manual](../docs/compare.md#a-benchmark-for-learners) defines the figures. No arm has a warm start, but "
        "`mle` imitates the rule system. Each keeps its other [defaults](../docs/settings.md), which differ. "
        "`ppo again` is `ppo` on seeds 3, 4 and 5.",
        *ranking(),
    )


if __name__ == "__main__":
    report()
