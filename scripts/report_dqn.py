"""DQN under `strict` and `convlab2`, from scratch, as one papermill command."""

from scripts.reporting import FIGURES, STRICT_MULTIWOZ, by_seed, cost_of, means, runs_of, table, train_all, write

ARMS = {
    "`town`, `strict`": {"algo": "dqn", "protocol": "strict"},
    "MultiWOZ, `strict`": {"algo": "dqn", **STRICT_MULTIWOZ},
    "MultiWOZ, `convlab2`": {"algo": "dqn", **STRICT_MULTIWOZ, "protocol": "convlab2"},
}
OTHERS = [name for name in FIGURES if name != "precision"]

if __name__ == "__main__":
    train_all(ARMS.values())
    rows = []
    for label, arm in ARMS.items():
        results = [run.result for run in runs_of(arm)]
        costs = [f"{cost_of(arm, name):.0f}" for name in ("seconds", "megabytes")]
        rows.append([label, by_seed(results), by_seed(results, "precision"), *means(results, OTHERS), *costs])
    header = ["task", "success by seed", "precision by seed", *(FIGURES[name] for name in OTHERS), "seconds", "MB"]
    write(
        "dqn",
        "report-dqn",
        "DQN under the older protocols",
        "`papermill nbs/train.ipynb out.ipynb -p algo dqn`, with the row's `protocol` and seeds 0, 1 and 2, on 1,000 "
        "test goals. The checkpoint is"
        " chosen on dev. Seconds and megabytes are the worst seed's, for the whole command and its largest process, "
        "with the engine already compiled and another run on the other core.",
        table(header, rows),
        "At these rates the 95% interval of one run reaches about 0.01 below its score. MultiWOZ's training goals "
        "came from `multiwoz_train_parts/`.",
    )
