"""Teams: the worlds against the reference's, ToM2C's scores, reduction, ablations, other team sizes and speed."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.core.files import digest
from dialogbench.views.style import PALETTE, Plot, tidy_axes
from scripts.old_reporting import (
    ROOT,
    RUNS,
    Arm,
    by_seed,
    cost_of,
    flags,
    folder_of,
    lead,
    runs_of,
    table,
    train_all,
    trained_here,
    write,
)

SCORES = {"msmtc": "coverage", "cn": "reward"}
BASES = {task: {"algo": "tom2c", "task": task} for task in SCORES}
ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "trained in silence": {"edges": "none"},
    "all edges": {"edges": "all"},
    "no theory of mind": {"mind": False},
}
REDUCTIONS: dict[str, dict[str, Any]] = {
    "reduced": {"preset": "reduce"},
    "reduced further": {"preset": "reduce", "edge_share": 0.25},
    "the paper's recipe": {"preset": "paper_reduce"},
}
LOSSES = (0.515, 0.75, 1.0)
SIZES: list[dict[str, Any]] = [{"agents": n, "targets": m} for n, m in [(2, 3), (4, 5), (4, 10), (6, 8), (10, 10)]]
# Means and standard errors, measured in ToM2C's own environments over 50 episodes of msmtc and 100 of cn.
REFERENCE = {
    ("msmtc", "random"): {"coverage": (0.444, 0.014), "reward": (0.393, 0.016)},
    ("msmtc", "observed"): {"coverage": (0.662, 0.008), "reward": (0.662, 0.008)},
    ("msmtc", "rule"): {"coverage": (0.713, 0.008), "reward": (0.711, 0.008)},
    ("cn", "random"): {"reward": (-2.511, 0.031)},
    ("cn", "rule"): {"reward": (-3.30, 0.15)},
    ("cn", "central"): {"reward": (-0.445, 0.006)},
}
REFERENCE_SPEED = {"msmtc": 135, "cn": 26}
Summaries = Sequence[dict[str, Any]]


def reduction(task: str, changes: Arm) -> Arm:
    """The arm that starts from a task's default runs."""
    return {**BASES[task], **changes, "init": folder_of(BASES[task])}


def tested(agent: Any, task: str, **changes: Any) -> dict[str, Any]:
    """A summary on the test episodes. It is kept with the finished runs, and like them measured only once."""
    name = agent if isinstance(agent, str) else [agent.path.parent.name, agent.result]
    if not (kept := RUNS / "teams-tests" / f"{digest([name, task, changes])}.json").exists():
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(db.evaluate(agent, task, **changes).summary))
    summary: dict[str, Any] = json.loads(kept.read_text())
    return summary


def results(arm: Arm, **changes: Any) -> Summaries:
    """By seed."""
    return [tested(run, arm["task"], **changes) if changes else run.result for run in runs_of(arm)]


def mean(summaries: Summaries, name: str, digits: int = 3) -> str:
    """Over seeds."""
    return "" if summaries[0][name] is None else f"{np.mean([summary[name] for summary in summaries]):.{digits}f}"


def gain(arm: Arm, other: Arm) -> str:
    """One arm's score less another's, on the same episodes."""
    name = SCORES[arm["task"]]
    return lead(*([[{"success": d[name]} for d in run.dialogues] for run in runs_of(each)] for each in (arm, other)))


def world_rows() -> Iterator[list[str]]:
    """The scripted teams here and in the reference's environments."""
    for (task, policy), known in REFERENCE.items():
        summary = tested(policy, task)
        for name, (theirs, their_error) in known.items():
            ours, error = summary[name], (summary[f"{name}_ci"][1] - summary[name]) / 1.96
            cells = [f"{ours:.3f} ± {error:.3f}", f"{theirs:.3f} ± {their_error:.3f}"]
            yield [task, f"`{policy}`", name, *cells, f"{abs(ours - theirs) / np.hypot(error, their_error):.1f}"]


def score_rows() -> Iterator[list[str]]:
    """ToM2C beside the scripted teams."""
    for task, name in SCORES.items():
        teams = {"ToM2C": results(BASES[task])} | {f"`{p}`": [tested(p, task)] for p in ("central", "rule", "random")}
        assert len({summary["fingerprint"] for summaries in teams.values() for summary in summaries}) == 1
        for label, each in teams.items():
            interval = "{:.3f} to {:.3f}".format(*min(summary[f"{name}_ci"] for summary in each))
            talk = [mean(each, "edges", 1), mean(each, "bandwidth", 1)]
            yield [f"{task} {name}", label, by_seed(each, name), interval, mean(each, "reward"), *talk]


def accuracy_row(task: str) -> list[str]:
    """Both heads, each beside its majority rate."""
    each, heads = results(BASES[task]), ("observation", "goal")
    return [task, *(by_seed(each, f"{head}_{kind}") for head in heads for kind in ("accuracy", "majority"))]


def reduction_rows() -> Iterator[list[str]]:
    """Each way to fewer edges, and what it cost each seed."""
    for task, name in SCORES.items():
        whole = results(BASES[task])
        ways = {(label, flags(c)): results(reduction(task, c)) for label, c in REDUCTIONS.items()}
        ways |= {("cut at random", f"`message_loss={p}`"): results(BASES[task], message_loss=p) for p in LOSSES}
        for labels, each in ways.items():
            edges = ", ".join(f"{1 - a['edges'] / b['edges']:.1%}" for a, b in zip(each, whole, strict=True))
            changes = [a[name] - b[name] for a, b in zip(each, whole, strict=True)]
            told = [", ".join(f"{change:+.4f}" for change in changes), f"{np.mean(changes):+.4f}"]
            yield [task, *labels, mean(each, "edges", 1), edges, mean(each, name), *told]


def verdict() -> str:
    """The default reduction against its aim."""
    pairs = list(zip(results(reduction("msmtc", REDUCTIONS["reduced"])), results(BASES["msmtc"]), strict=True))
    removed = np.array([1 - after["edges"] / before["edges"] for after, before in pairs])
    lost = np.array([before["coverage"] - after["coverage"] for after, before in pairs])
    return (
        f"The aim in `msmtc` is to remove at least half the edges for at most 0.01 of coverage. `preset=reduce` "
        f"removes {removed.mean():.1%} for {lost.mean():.4f}, and {((removed >= 0.5) & (lost <= 0.01)).sum()} of "
        f"{len(pairs)} seeds meet both. Its share of the links is set on training episodes, so the test's can differ."
    )


def ablation_rows() -> Iterator[list[str]]:
    """Every arm has the default's budget."""
    for task, name in SCORES.items():
        for label, changes in ABLATIONS.items():
            each, against = results(BASES[task] | changes), gain(BASES[task] | changes, BASES[task]) if changes else ""
            yield [task, label, flags(changes), by_seed(each, name), mean(each, name), against, mean(each, "edges", 1)]


def size_row(size: dict[str, Any]) -> list[str]:
    """The default weights, without further training."""
    each, scripts = results(BASES["msmtc"], **size), [[tested(p, "msmtc", **size)] for p in ("rule", "central")]
    scores = [by_seed(each, "coverage"), *(mean(summaries, "coverage") for summaries in (each, *scripts))]
    return [*map(str, size.values()), *scores, mean(each, "edges", 1)]


def speed(task: str, worlds: int) -> float:
    """Steps a processor second, with new episodes and the rule's choices: the median of three stretches."""
    env, steps, rates = db.make(task, num_envs=worlds), 50 if worlds > 1 else 500, []
    for _ in range(4):  # the first is a warm-up
        start = time.process_time()
        for _ in range(steps):
            env.step("rule")
        rates.append(steps * worlds / (time.process_time() - start))
    return float(np.median(rates[1:]))


def cost_row(task: str) -> list[str]:
    """A default run, and the environment alone."""
    arm, batched = BASES[task], speed(task, 256)
    run = [f"{results(arm)[0]['steps']:,}", *(f"{cost_of(arm, name):.0f}" for name in ("cpu_seconds", "megabytes"))]
    return [task, *run, f"{batched:,.0f}", f"{batched / REFERENCE_SPEED[task]:,.0f}", f"{speed(task, 1):,.0f}"]


def draw() -> None:
    """Score against edges. Lines join the means, and dots are seeds."""
    figure = Plot(figsize=(9, 3.8), layout="constrained")
    for axes, (task, name) in zip(figure.subplots(1, 2), SCORES.items(), strict=True):
        base, (*ours, paper) = BASES[task], (results(reduction(task, c)) for c in REDUCTIONS.values())
        lines = {
            "reduced": [results(base), *ours],
            "cut at random": [results(base), *(results(base, message_loss=loss) for loss in LOSSES)],
            "reduced by the paper's recipe": [paper],
            "trained in silence": [results(base | ABLATIONS["trained in silence"])],
        }
        for (label, points), colour, marker in zip(lines.items(), PALETTE, "osD^", strict=False):
            xs, ys = (np.array([[summary[key] for summary in point] for point in points]) for key in ("edges", name))
            axes.plot(xs.mean(1), ys.mean(1), marker + "-" * (len(points) > 1), color=colour, label=label)
            axes.plot(xs.ravel(), ys.ravel(), ".", color=colour, alpha=0.5)
        for policy, style in [("central", "--")] + [("rule", ":")] * (task == "msmtc"):
            axes.axhline(tested(policy, task)[name], color="grey", linestyle=style, label=f"scripted: {policy}")
        axes.set(xlabel="edges a step", ylabel=name)
        axes.set_title(task, fontsize=10, loc="left")
        tidy_axes(axes)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "reports" / "teams-edges.png", dpi=100)


if __name__ == "__main__":
    for task in SCORES:
        db.make(task).step("rule")  # compiles the simulator
    train_all(BASES.values())
    for task in SCORES:
        for changes in REDUCTIONS.values():
            trained_here(reduction(task, changes))
    for task in SCORES:
        for changes in ABLATIONS.values():
            trained_here(BASES[task] | changes)
    draw()
    write(
        "teams",
        "report-teams",
        "Teams that learn when to speak",
        "`papermill nbs/train.ipynb out.ipynb -p algo tom2c -p task msmtc`, or `-p task cn`, with seeds 0, 1 and 2. "
        "Every figure is over the same 500 test episodes; settings and checkpoints were chosen on dev episodes. "
        "[The tasks' page](../docs/teams.md) defines the figures. Single numbers are means over the seeds.",
        "## Scores",
        table(["score", "team", "by seed", "lowest 95% interval", "reward", "edges", "bandwidth"], score_rows()),
        "## What agents infer",
        table(["task", "observation accuracy", "majority", "goal accuracy", "majority"], map(accuracy_row, SCORES)),
        "In `msmtc` the guesses are hardly better than the majority rate. A sensor knows bearings in its own frame and "
        "its team-mates' offsets in the world's, but not its own heading, so it can hardly place a target. In `cn` "
        "both heads are far above that rate.",
        "## Fewer messages",
        "Each reduction starts from the default run of its seed, and changes only the sender. The controls leave that "
        "run as it is, and take links down at random in the test.",
        "![Score against edges](teams-edges.png)",
        table(
            ["task", "how", "settings", "edges", "removed, by seed", "score", "change, by seed", "change"],
            reduction_rows(),
        ),
        verdict(),
        "## Ablations",
        "All arms of a task have the same budget and settings, which were tuned for the default. The interval of a "
        "difference is 95%, over episodes; it leaves out the spread of the seeds.",
        table(["task", "team", "settings", "by seed", "score", "against the default", "edges"], ablation_rows()),
        "Messages help on both tasks, and learned edges are all but the same as all edges. In `cn` the actor knows of "
        "its team-mates only through guesses and messages, so without a theory of mind it is blind to them. That row "
        "shows a limit of this network: every agent observes enough to work out `central` alone.",
        "## Other team sizes",
        "The coverage of the default `msmtc` runs, which trained with 4 sensors and 5 targets.",
        table(["sensors", "targets", "by seed", "ToM2C", "`rule`", "`central`", "edges"], map(size_row, SIZES)),
        "## The worlds against the reference's",
        "Scripted teams, as a mean ± its standard error. The reference column is from ToM2C's own environments, over "
        "50 episodes of `msmtc` and 100 of `cn`.",
        table(["task", "team", "figure", "here", "reference", "gap, in combined errors"], world_rows()),
        "## Cost",
        "Other work shared the machine, so seconds are processor time, on one thread. A run's are its worst seed's, "
        "for the whole command, with the simulator compiled. Steps a second are the environment's with the rule's "
        "choices, in 256 worlds at once. The reference's environments made 135 and 26, one world at a time, on one "
        "shared AMD EPYC core.",
        table(
            ["task", "steps", "seconds a run", "MB", "steps a second", "times the reference", "in one world"],
            map(cost_row, SCORES),
        ),
    )
