"""Schema-Guided Dialogue: floors, ceiling, learners, and how the people in it score."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.acts.data.sgd.world import mined_sgd, read_sgd
from dialogbench.acts.data.world import Transcript, World
from dialogbench.acts.env.game import Game
from dialogbench.acts.env.protocols import GROUNDED
from dialogbench.acts.scoring.facts import read_facts
from dialogbench.acts.scoring.verdict import diagnose
from dialogbench.acts.scoring.wishes import score_wishes
from scripts.old_reporting import FIGURES, SHARED, by_seed, cost_of, means, runs_of, table, train_all, write
from scripts.report_pairs import gain_table, pairing_tables

SGD: dict[str, Any] = {"task": "sgd", "data": str(SHARED / "data" / "sgd")}
PPO = {"algo": "ppo", **SGD}
PAIRS = {"MADPL": {"algo": "madpl", **SGD, "keep_best": 11}}
MEANINGS = {
    "goal unsolvable": "No row meets the goal: the user books, without a search, an entity that no search returned",
    "wrong value": "An answer is not that of the table's row. Most come from a transaction's own result, such as the "
    "price of several nights; others from a later search, or from a result that disagrees with its own call",
    "request unanswered": "A question was asked together with a yes, and the transaction then failed",
    "wrong or missing booking": "The call leaves out a detail that was affirmed, so the goal holds the default",
}


def causes_of(world: World, logs: Iterable[Transcript]) -> Counter[str]:
    """Whether people met their own goals. Their logs give references as row numbers, and only the wishes are judged."""
    game, causes = Game(world, replace(GROUNDED, opaque_references=False)), Counter[str]()
    for log in logs:
        _, reasons = score_wishes(game, log, read_facts(game, log))
        causes[diagnose(game, log["turns"], reasons).cause if reasons else "accepted"] += 1
    return causes


def human_rows() -> tuple[int, list[list[object]]]:
    """How many logged dialogues there are, and their verdicts against their own mined goals."""
    logs = mined_sgd(Path(SGD["data"]))["dialogues"]
    causes = causes_of(read_sgd(Path(SGD["data"])), logs)
    return len(logs), [[c, n, f"{n / len(logs):.1%}", MEANINGS.get(c, "")] for c, n in causes.most_common()]


if __name__ == "__main__":
    train_all([PPO, *PAIRS.values()])
    scripted = {name: [db.evaluate(name, **SGD).summary] for name in ("silent", "random", "dump", "rule")}
    results, (count, people) = [run.result for run in runs_of(PPO)], human_rows()
    rows = [[f"{name} (scripted)", by_seed(summary), *means(summary), ""] for name, summary in scripted.items()]
    rows.append(["`ppo`", by_seed(results), *means(results), f"{cost_of(PPO, 'cpu_seconds'):.0f}"])
    write(
        "sgd",
        "report-sgd",
        "Schema-Guided Dialogue",
        f"Under `grounded`: the eight default services, on {results[0]['dialogues']} test goals; "
        f"{results[0]['goals_set_aside']} more "
        "cannot be met by the tables. Seeds 0, 1 and 2, with default settings. SGD (Rastogi et al. 2020) was published "
        "without a simulator, so nothing published is comparable. " + " ".join(results[0]["notes"]),
        "## With the agenda user",
        table(["system", "success by seed", *FIGURES.values(), "CPU seconds"], rows),
        "## Both sides learned",
        gain_table(PAIRS),
        *pairing_tables(PAIRS),
        "## The logged dialogues",
        f"All {count:,}, each held to the answers and bookings of its own mined goal. The explanations are "
        "model-written, from a reading of examples.",
        table(["verdict", "dialogues", "share", "what usually lies behind it"], people),
    )
