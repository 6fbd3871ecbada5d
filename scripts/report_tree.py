"""Conversational tree search: scores, an ablation, and the simulator's speed."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dialogbench as db
from scripts.large_graph import write_large_graph
from scripts.old_reporting import RUNS, SEEDS, SHARED, Arm, by_seed, cost_of, flags, runs_of, table, train_all, write

CTS, TREE = SHARED / "data" / "cts", {"algo": "dqn", "task": "tree"}
ENGLISH = TREE | {"data": str(CTS / "en" / "reimburse")}
GRAPHS = {
    "English reimburse": ENGLISH,
    "German reimburse": TREE
    | {"data": str(CTS / "de" / "reimburse"), "encoder": "paraphrase-multilingual-MiniLM-L12-v2+ngrams+yesno"},
    "onboarding": TREE | {"data": str(CTS / "en" / "onboarding")},
}
ABLATION: dict[str, dict[str, Any]] = {
    "default": {},
    "prioritised replay": {"replay": "prioritised"},
    "LAP": {"replay": "lap"},
    "hindsight, on LAP": {"replay": "hindsight"},
    "no Munchausen": {"munchausen": 0, "double": True},
    "intent head": {"intent_weight": 0.1},
    "noise in training": {"train_noise": 1.0},
    "the paper's rewards alone": {"ask_cost": 0},
}
ENCODERS = ("all-MiniLM-L6-v2+ngrams", "all-MiniLM-L6-v2+ngrams+yesno")
RAW, ONE_SEED = ENGLISH | {"preset": "raw"}, (0,)
RAW_EXAMPLE = TREE | {"preset": "raw", "encoder": "ngrams", "steps": 40_000}
RAW_ABLATION: list[dict[str, Any]] = [
    {"products": False},
    {"teacher_weight": 0},
    {"teacher_weight": 0, "replay": "hindsight"},
]
FIGURES = {"success_free": "free", "success_guided": "guided", "nodes_shown_free": "shown, free"}
FIGURES |= {"nodes_shown_guided": "shown, guided"}
NOISE = 1.0


def task_of(arm: Arm) -> dict[str, Any]:
    """An arm's settings for its task."""
    return {name: value for name, value in arm.items() if name in ("task", "data", "encoder")}


def mean(summaries: Sequence[dict[str, Any]], name: str) -> str:
    """Over seeds."""
    return f"{np.mean([summary[name] for summary in summaries]):.{1 if 'shown' in name else 3}f}"


def score_rows(label: str, arm: Arm, **changes: Any) -> Iterator[list[str]]:
    """DQN and the scripted agents, on the same dialogues."""
    results = {"DQN": [db.evaluate(run, **changes).summary if changes else run.result for run in runs_of(arm)]}
    for name, agent in {"hand rule": "rule", "paper's baseline": "baseline", "oracle": "oracle"}.items():
        results[name] = [db.evaluate(agent, **task_of(arm), **changes).summary]
    assert len({summary["fingerprint"] for summaries in results.values() for summary in summaries}) == 1
    for name, summaries in results.items():
        interval = "{:.3f} to {:.3f}".format(*min(summary["success_ci"] for summary in summaries))
        yield [label, name, by_seed(summaries), interval, *(mean(summaries, figure) for figure in FIGURES)]


def ablation_row(label: str, changes: dict[str, Any]) -> list[str]:
    """One arm, without noise and with it."""
    runs = runs_of(ENGLISH | changes)
    clean, noisy = [run.result for run in runs], [db.evaluate(run, noise=NOISE).summary for run in runs]
    figures = [by_seed(clean), mean(clean, "success"), mean(clean, "nodes_shown_free"), mean(noisy, "success")]
    return [label, flags(changes), *figures, f"{cost_of(ENGLISH | changes, 'cpu_seconds'):.0f}"]


def raw_row(label: str, arm: Arm, seeds: Sequence[int]) -> list[str]:
    """An agent on the raw state: how well it fits its training text, and its test."""
    runs = runs_of(arm, seeds)
    fitted, tested = [db.evaluate(run, split="train").summary for run in runs], [run.result for run in runs]
    minutes = f"{cost_of(arm, 'cpu_seconds', seeds) / 60:.1f}"
    return [label, by_seed(fitted), by_seed(tested), *(mean(tested, figure) for figure in FIGURES), minutes]


def encoder_row(arm: Arm) -> list[str]:
    """One encoder on onboarding."""
    runs = runs_of(arm)
    dev, tested = [db.evaluate(run, split="dev").summary for run in runs], [run.result for run in runs]
    figures = [mean(dev, "success"), by_seed(tested), mean(tested, "success_free"), mean(tested, "success_guided")]
    return [f"`{runs[0].settings['encoder']}`", *figures]


def speed(**settings: Any) -> str:
    """Steps a processor second: the median of three stretches."""
    env, rates = db.make(num_envs=1024, **settings), []
    for _ in range(4):  # the first is a warm-up
        start = time.process_time()
        for _ in range(40):
            env.step("rule")
        rates.append(40 * env.num_envs / (time.process_time() - start))
    return f"{np.median(rates[1:]):,.0f}"


def size_row(label: str, data: Path) -> list[str]:
    """What a graph costs, with the n-gram encoder."""
    where: dict[str, Any] = {"task": "tree", "data": data, "encoder": "ngrams"}
    start = time.process_time()
    db.make(**where)
    built, rate = time.process_time() - start, speed(**where)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        result = db.train("dqn", run_dir=folder, progress=False, test_dialogues=1000, **where).result
        costs = [f"{built:.1f}", rate, f"{time.process_time() - start:.0f}"]
    scripted = [db.evaluate(agent, dialogues=1000, **where).summary for agent in ("rule", "oracle")]
    nodes = sum(db.check_graph(data).nodes.values())
    return [label, f"{nodes:,}", *costs, *(f"{summary['success']:.3f}" for summary in (result, *scripted))]


def size_rows() -> list[list[str]]:
    """Kept with the finished runs, and like them measured only once."""
    if not (kept := RUNS / "tree-sizes.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            large = write_large_graph(Path(ENGLISH["data"]), Path(folder, "graph"))
            kept.write_text(json.dumps([size_row("English", Path(ENGLISH["data"])), size_row("ten times", large)]))
    rows: list[list[str]] = json.loads(kept.read_text())
    return rows


if __name__ == "__main__":
    encoded = [GRAPHS["onboarding"] | {"encoder": name} for name in ENCODERS]
    ARMS = [*GRAPHS.values(), RAW, *encoded, *(ENGLISH | changes for changes in ABLATION.values() if changes)]
    for arm in ARMS:
        db.make(**task_of(arm))  # embeds the texts, and compiles the simulator
    train_all(ARMS)
    train_all([RAW_EXAMPLE, *(RAW | changes for changes in RAW_ABLATION)], ONE_SEED)
    raw = [raw_row("the example graph, at 40,000 steps", RAW_EXAMPLE, ONE_SEED), raw_row("English", RAW, SEEDS)]
    raw += [raw_row(f"English, {flags(changes)}", RAW | changes, ONE_SEED) for changes in RAW_ABLATION]
    scores = [row for label, arm in GRAPHS.items() for row in score_rows(label, arm)]
    header = ["graph", "agent", "success, by seed", "lowest 95% interval", *FIGURES.values()]
    unseen = db.evaluate("oracle", **task_of(ENGLISH), texts="unseen", dialogues=2)._task.notes()
    costs = [
        [label, f"{cost_of(arm, 'cpu_seconds'):.0f}", f"{cost_of(arm, 'megabytes'):.0f}", speed(**task_of(arm))]
        for label, arm in GRAPHS.items()
    ]
    write(
        "tree",
        "report-tree",
        "Conversational tree search",
        "`papermill nbs/train.ipynb out.ipynb -p algo dqn -p task tree -p data FOLDER`, with seeds 0, 1 and 2. The "
        f"encoder is the default, and for German `{GRAPHS['German reimburse']['encoder']}`. "
        "Settings and checkpoints were chosen on text that is split from train. [The task's page](../docs/tree.md) "
        "defines the figures.",
        "## On the test text",
        "Success is the share of at least 1,000 dialogues whose goal was shown: half with a free user, half with a "
        "guided user who has a destination. The other columns are means over seeds; *shown* counts the nodes that a "
        "user saw.",
        table(header, scores),
        "The paper reports 0.77 for its agent and 0.44 for its baseline. Those are on German text that the agent had "
        "trained on, and average a share of turns for guided users with an outcome for free ones, so they cannot be "
        "compared with this table.",
        "Most answers have few test paraphrases, and some nodes lie on many paths. One misread paraphrase can "
        "therefore move a guided figure by more than the interval, which counts questions. The scripted agents suffer "
        "most, since they never ask again or head back.",
        "### English, without the test text that occurs in train",
        f"The same runs, with `texts=unseen`. {' '.join(unseen)}",
        table(header, score_rows("English, unseen", ENGLISH, texts="unseen")),
        "### Encoders on onboarding",
        "The last row is the default. Dev is a fifth of the training text, so it holds few paraphrases.",
        table(
            ["encoder", "dev", "success, by seed", "free", "guided"], map(encoder_row, [*encoded, GRAPHS["onboarding"]])
        ),
        "The aim on onboarding is 0.92, and the default falls short of it, mostly with guided users. More "
        "`train_noise` raises success on dev, but only by showing a free user nearly twice as many nodes, so it is not "
        "the default.",
        "## Raw embeddings",
        "`preset=raw` sees the paper's inputs, less the history, and no similarity feature. It adds two things to the "
        "paper's method: the oracle as a teacher, and products of embeddings. The later rows take each away, on one "
        "seed. The example graph is invented and model-written, and uses `encoder=ngrams`. Success on the training "
        "text is measured with the noise that the preset trains with, `train_noise=1`, and the test has none.",
        table(["agent", "on its training text", "success, by seed", *FIGURES.values(), "minutes"], raw),
        "The products are what is needed: without them the agent does no better than the paper's baseline. Without the "
        "teacher it still beats that baseline, but finds fewer goals and shows a free user about twice as many nodes. "
        "Hindsight does not help.",
        "## Ablation on English",
        "The default has uniform replay, Munchausen targets, no intent head, similarity features and no noise. "
        "Differences within the spread of the seeds mean nothing.",
        table(
            ["change", "settings", "success, by seed", "mean", "shown, free", f"mean at `noise={NOISE}`", "seconds"],
            [ablation_row(label, changes) for label, changes in ABLATION.items()],
        ),
        "## Cost",
        "Other work shared the machine, so all seconds on this page are processor time, on one thread. A run's are its "
        "worst seed's, for the whole command, with the texts embedded and the simulator compiled. Steps a second are "
        "for 1,024 dialogues at once, and include matching the texts, the observations and the hand rule's choices.",
        table(["graph", "seconds a run", "MB", "simulator steps a second"], costs),
        "The large graph is ten copies of English, each with its own variables and questions, behind a new question. "
        "Both rows use `encoder=ngrams`, the default budget, seed 0 and 1,000 test dialogues.",
        table(
            ["graph", "nodes", "seconds to build", "steps a second", "seconds to train", "DQN", "hand rule", "oracle"],
            size_rows(),
        ),
    )
