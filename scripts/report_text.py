"""The text level on MultiWOZ: published predictions, the `cpu` preset, reinforcement, the layouts, and batching."""

import json
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.runs.run import trained_task
from dialogbench.text.data.corpus import utterances
from dialogbench.text.task.sources import labelled_pairs
from scripts.old_reporting import MULTIWOZ, RUNS, SEEDS, SHARED, flags, lead, table, write

TEXT: dict[str, Any] = {"task": "text", "data": MULTIWOZ["data"]}
FOLDER = RUNS / "text"
PUBLISHED = {"ubar": "83.4 / 70.3", "pptod": "83.1 / 72.7", "galaxy-e2e": "85.4 / 75.7"}
LAYOUTS, LAYOUT_STEPS, LAYOUT_GOALS = ("mttod", "pptod", "ubar", "galaxy"), 32_000, 300
VARIANTS: dict[str, dict[str, Any]] = {"success": {}, "both": {"sides": "both"}}
VARIANTS |= {name: {f"{name}_weight": 1.0} for name in ("sentence", "session", "perplexity")}
VARIANT_STEPS, PROTOCOLS = 8000, ("grounded", "strict", "legacy")
COLUMNS = [*(f"`{name}`" for name in PROTOCOLS), "placeholders", "exchanges", "at the cap", "sentence", "session"]


def kept(name: str, measure: Callable[[], Any]) -> Any:
    """What `measure` returns and the processor time that it took, measured once and then read from a file."""
    path = FOLDER / f"{name}.json"
    if not path.exists():
        start = time.process_time()
        figures = measure()
        path.write_text(json.dumps({**figures, "cpu_seconds": time.process_time() - start}))
    return json.loads(path.read_text())


def trained(name: str, algo: str, **settings: Any) -> Any:
    """A run's result."""
    return kept(name, lambda: db.train(algo, run_dir=FOLDER / name, progress=False, **TEXT, **settings).result)


def supervised() -> Any:
    """The one start."""
    return trained("start", "text_sl", preset="cpu")


def tuned(seed: int) -> Any:
    """Reinforcement from it."""
    return trained(f"tuned{seed}", "text_rl", preset="cpu", init=FOLDER / "start", seed=seed)


def varied(name: str) -> Any:
    """Reinforcement at a smaller budget, with one thing changed."""
    budget = {"steps": VARIANT_STEPS, "eval_every": VARIANT_STEPS, "test_dialogues": LAYOUT_GOALS}
    return trained(f"varied-{name}", "text_rl", preset="cpu", init=FOLDER / "start", **budget, **VARIANTS[name])


def laid_out(layout: str) -> Any:
    """A layout at the small budget, with the start's simulator."""
    budget = {"steps": LAYOUT_STEPS, "eval_every": LAYOUT_STEPS, "eval_dialogues": 1, "test_dialogues": LAYOUT_GOALS}
    return trained(layout, "text_sl", layout=layout, user=FOLDER / "start", user_steps=0, scorer_steps=0, **budget)


def scripted(name: str, dialogues: int | None = None) -> Any:
    """A script, with the start's simulator if it can play one."""
    settings = {**TEXT, "user": FOLDER / "start", "dialogues": dialogues}
    return kept(f"{name}{dialogues or ''}", lambda: db.evaluate(name, **settings).summary)


def offline() -> Any:
    """The start against the corpus's users."""
    return kept("offline", lambda: db.evaluate(FOLDER / "start", protocol="standard").summary)


def batching() -> dict[str, Any]:
    """The same goals at once, and one at a time."""
    task: Any = trained_task(db.load(FOLDER / "start"))
    agent, figures, logs = db.load(FOLDER / "start").agent(), dict[str, Any](), []
    task.talks(agent, "test", range(1))
    for parallel in (100, 1):
        task.settings, start = task.settings.model_copy(update={"parallel": parallel}), time.process_time()
        logs.append([talk.log for talk in task.talks(agent, "test", range(100))])
        figures[str(parallel)] = time.process_time() - start
    return figures | {"same": sum(first == second for first, second in zip(*logs, strict=True))}


def session_accuracy() -> float:
    """On pairs from the test dialogues, half of which follow."""
    run = db.load(FOLDER / "start")
    task: Any = trained_task(run)
    said = [utterances(dialogue.log) for dialogue in task.texts.dialogues("test") if dialogue.log]
    pairs, follows = labelled_pairs(said, 10_000, np.random.default_rng(0))
    return float(np.mean((np.array(task.frozen_user(run.agent()).sessions.score(pairs)) > 0.5) == follows))


def both(summary: Mapping[str, Any], protocol: str) -> str:
    """Inform and Success, in points."""
    return f"{100 * summary[f'{protocol}_inform']:.1f} / {100 * summary[f'{protocol}_success']:.1f}"


def row(label: str, s: Mapping[str, Any]) -> list[str]:
    """One system's figures."""
    figures = [f"{s['placeholders_per_response']:.2f}", f"{s['turns']:.1f}", f"{s['at_cap']:.1%}"]
    words = [f"{s['sentence_score']:.2f}", f"{s['session_score']:.2f}"]
    return [label, *(both(s, protocol) for protocol in PROTOCOLS), *figures, *words]


def published_row(name: str) -> list[str]:
    """A published system's predictions, under the leaderboard's rules."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        path = SHARED / f"data/multiwoz_evaluation/predictions/{name}.json.gz"
        s = db.score(path, **TEXT | {"protocol": "standard"}).summary
    short, seconds = ", ".join(s["short_dialogues"]), f"{time.process_time() - start:.0f}"
    return [name.split("-")[0].upper(), PUBLISHED[name], both(s, "standard"), f"{s['bleu']:.1f}", short, seconds]


def gain_row(seed: int) -> list[str]:
    """What one seed's tuning added, paired by goal."""
    before, after = (db.load(FOLDER / name).dialogues for name in ("start", f"tuned{seed}"))
    gains = [
        lead(*([[{"success": d[f"{protocol}_success"]} for d in each]] for each in (after, before)))
        for protocol in PROTOCOLS
    ]
    growth = tuned(seed)["placeholders_per_response"] / supervised()["placeholders_per_response"]
    return [str(seed), *gains, f"{growth:.2f}", f"{tuned(seed)['cpu_seconds'] / 60:.1f}"]


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    published, start = [published_row(name) for name in PUBLISHED], supervised()
    systems = [row("`silent`", scripted("silent")), row("`dump`", scripted("dump")), row("supervised", start)]
    systems += [row(f"reinforced, seed {seed}", tuned(seed)) for seed in SEEDS]
    layouts = [row(f"`{name}` layout", laid_out(name)) for name in LAYOUTS]
    variants = [row(flags(changes) or "none", varied(name)) for name, changes in VARIANTS.items()]
    corpus, batches = offline(), kept("batching", batching)
    write(
        "text",
        "report-text",
        "Language models that converse",
        "MultiWOZ 2.1. Cells with two figures are Inform / Success, in points. Times are processor time on one thread. "
        + " ".join(start["notes"]),
        "## Published predictions",
        "Under `standard`. The first row's seconds include reading the corpus. BLEU is against 2.1 as delexicalised "
        "here, so it is not the leaderboard's.",
        table(["system", "published", "scored here", "BLEU", "short of turns", "seconds"], published),
        "## The `cpu` preset",
        "The `mttod` layout, on 1,000 test goals, with the supervised simulator frozen. There is one supervised "
        f"run, of seed 0, which took {start['cpu_seconds'] / 60:.1f} minutes with its scorers and its test. `dump` "
        "is given the true belief. Placeholders are per response. A lower sentence score and a higher session "
        f"score are better. The session scorer gets {session_accuracy():.1%} of 10,000 pairs from the test dialogues "
        "right, where chance is 50%. Scores depend on the simulator, which is trained with the system, so they "
        "compare only within this page.",
        table(["system", *COLUMNS], systems),
        "The human corpus cannot meet a simulator, so it is scored on its own dialogues:",
        table(["system", *COLUMNS], [row("`human`", scripted("human"))]),
        f"Given the corpus's context, the supervised system gets {corpus['belief_accuracy']:.1%} of the non-empty "
        f"belief updates exactly right. Offline, under `standard`, it has {both(corpus, 'standard')}, BLEU "
        f"{corpus['bleu']:.1f} and a combined score of {corpus['combined']:.1f}. The simulator's BLEU is "
        f"{corpus['user_bleu']:.1f}.",
        "## What reinforcement adds",
        "Success less the supervised system's, from 0 to 1, paired by goal, with its 95% interval. Minutes include "
        "the test.",
        table(["seed", *COLUMNS[:3], "placeholders, times the start's", "minutes"], map(gain_row, SEEDS)),
        "## Tuning both sides, and the other rewards",
        f"Each row is one run of {VARIANT_STEPS:,} exchanges from the same start, on the first {LAYOUT_GOALS} test "
        "goals with the frozen simulator. Success is always rewarded. With so few goals, its 95% interval is about "
        "5 points either way.",
        table(["change", *COLUMNS], variants),
        "With the simulator that was tuned beside it, the system of `sides=both` has a Success of "
        f"{100 * varied('both')['with_tuned_user']['success']:.1f} under `grounded`.",
        "## Layouts",
        f"Small models from scratch with a compact context, each trained once on {LAYOUT_STEPS:,} exchanges, on the "
        f"first {LAYOUT_GOALS} test goals with the same simulator. These are layouts, not the published systems, and "
        "the budget is too small to rank them.",
        table(["system", *COLUMNS], [row("`silent`", scripted("silent", LAYOUT_GOALS)), *layouts]),
        "## Batching",
        f"100 test goals take the supervised pair {batches['100']:.1f} s at once and {batches['1']:.1f} s one at a "
        f"time, which is {batches['1'] / batches['100']:.1f} times as long. {batches['same']} of the 100 dialogues "
        "are the same.",
    )
