"""Every built-in system on the benchmark's full suite."""

import json
import shutil
import time
from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.acts.task.suites import CONDITIONS, FULL, VERSION
from dialogbench.acts.task.task import ActTask
from dialogbench.runs.suite import TRIES
from scripts.old_reporting import JOBS, ROOT, RUNS, SHARED, table, write

DATA = {"multiwoz": SHARED / "data/multiwoz", "sgd": SHARED / "data/sgd", "camrest": SHARED / "data/unified/camrest"}
FOLDER = RUNS / "leaderboard"


def timed() -> dict[str, float]:
    """The seconds of `pretrained`'s whole suite on two cores, and of verifying it. Measured once, and kept."""
    if not (kept := FOLDER / "seconds.json").exists():
        shutil.rmtree(FOLDER / "pretrained", ignore_errors=True)
        start = time.perf_counter()
        found = db.benchmark("pretrained", data=DATA, out_dir=FOLDER / "pretrained", jobs=2, progress=False)
        played = time.perf_counter()
        db.verify(found.path, data=DATA)
        kept.write_text(json.dumps({"playing": played - start, "verifying": time.perf_counter() - played}))
    return dict(json.loads(kept.read_text()))


def ranked(found: Any) -> list[str]:
    """One system's row."""
    summary = found.summary
    score = "{:.3f} ({:.3f} to {:.3f})".format(summary["score"], *summary["score_ci"])
    return [
        f"`{summary['system']}`",
        score,
        f"{summary['pass^4']:.3f}",
        f"{summary['turns']:.1f}",
        f"{summary['empty_replies']:.0%}",
        next(iter(summary["failures"]), ""),
    ]


def by_condition(found: Any) -> list[str]:
    """One system's means over the worlds."""
    means = (np.mean([row["success"] for row in found.rows if row["condition"] == name]) for name in CONDITIONS)
    return [f"`{found.summary['system']}`", *(f"{mean:.3f}" for mean in means)]


if __name__ == "__main__":
    played = [
        db.benchmark(name, data=DATA, out_dir=FOLDER / name, jobs=JOBS * (JOBS > 1), progress=False)
        for name in ActTask.scripted
    ]
    seconds, cells = timed(), FULL.cells  # after the suite has been played, so that every cache is filled
    played.sort(key=lambda found: -found.summary["score"])
    assert len({found.summary["fingerprint"] for found in played}) == 1
    shutil.copy(played[0].path / "benchmark.png", ROOT / "reports/leaderboard.png")
    write(
        "leaderboard",
        "report-leaderboard",
        "The leaderboard",
        f"[The benchmark's](../docs/benchmark.md) full suite, version {VERSION}: {len(cells)} cells of "
        f"{cells[0].goals} goals, each played {TRIES} times. Intervals are 95%, over goals. The fingerprint is "
        f"{played[0].summary['fingerprint']}. It is of a partial copy of SGD, and of a reader that learned from part "
        "of MultiWOZ's training dialogues, so scores on the whole corpora will differ a little.",
        table(["system", "score", "pass^4", "turns", "empty replies", "commonest failure"], map(ranked, played)),
        "## By condition",
        "Mean success over the worlds. Only the three corpora have people's sentences.",
        table(["system", *CONDITIONS], map(by_condition, played)),
        f"## The cells of `{played[0].summary['system']}`",
        "![Success and pass^4 by world and condition](leaderboard.png)",
        "## Time",
        f"`pretrained` plays the suite in {seconds['playing']:.0f} s on two cores, with the engine compiled and the "
        f"corpora's readers cached. Verifying its folder takes {seconds['verifying']:.0f} s on one.",
    )
