"""DQN on a user's small table and on CamRest."""

import csv
import random
from pathlib import Path

import dialogbench as db
from scripts.old_reporting import RUNS, SHARED, by_seed, cost_of, means, runs_of, table, train_all, write

SCHEMA = """\
[domains.bike]
table = "bikes.csv"
name = "model"
search = ["kind", "size", "colour"]
request = ["price", "shop", "phone"]
book = { day = ["friday", "saturday"], hours = ["1", "2", "4"] }
"""


def write_shop(folder: Path, rows: int) -> Path:
    """The example schema, with a table in which every model and phone number is unique."""
    rng = random.Random(0)
    choices = [["city", "cargo", "racing"], ["S", "M", "L"], ["red", "green", "blue", "black"], ["8", "10", "12", "15"]]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "schema.toml").write_text(SCHEMA)
    with (folder / "bikes.csv").open("w", newline="") as file:
        lines = csv.writer(file)
        lines.writerow(["model", "kind", "size", "colour", "price", "shop", "phone"])
        lines.writerows([f"model {i}", *map(rng.choice, choices), f"shop {i % 5}", f"0{i:09}"] for i in range(rows))
    return folder


if __name__ == "__main__":
    worlds = {"20 bikes": write_shop(RUNS / "shop", 20), "CamRest": SHARED / "data/unified/camrest"}
    arms = {name: {"algo": "dqn", "task": "custom", "data": str(data)} for name, data in worlds.items()}
    train_all(arms.values())
    rows, notes = [], []
    for name, arm in arms.items():
        results = [run.result for run in runs_of(arm)]
        floor = db.evaluate("random", "custom", data=arm["data"]).summary["success"]
        rows.append(
            [
                name,
                results[0]["dialogues"],
                by_seed(results),
                *means(results, ["precision"]),
                f"{floor:.3f}",
                f"{cost_of(arm, 'seconds'):.0f}",
            ]
        )
        notes += [f"- {name}: {note}" for note in results[0]["notes"]]
        notes += [
            f"- {name}: test goals set aside as unsolvable: {count}."
            for count in [results[0]["goals_set_aside"]]
            if count
        ]
    write(
        "own-domain",
        "report-own-domain",
        "Your own domain",
        "DQN under `grounded`, with seeds 0, 1 and 2. Seconds are the worst seed's whole papermill command, "
        "with another run on the other core. The cost of large tables is in [speed](speed.md). "
        "CamRest is the work of Wen et al. (2016).",
        table(["world", "test goals", "success by seed", "precision", "random policy", "seconds"], rows),
        "\n".join(notes),
    )
