"""The two-sided methods on MultiWOZ, in all three pairings."""

from collections.abc import Mapping

import dialogbench as db
from dialogbench.acts.env.pairs import PAIRINGS
from dialogbench.acts.learning.madpl import MADPLSettings
from scripts.old_reporting import MULTIWOZ, Arm, by_seed, cost_of, lead, means, runs_of, table, train_all, write

METHODS: dict[str, Arm] = {
    "cloned pair": {"algo": "madpl", "preset": "published,cloned"},
    "RL on the system": {"algo": "madpl", "preset": "published,system_only"},
    "RL on the user": {"algo": "madpl", "preset": "published,user_only"},
    "CRL": {"algo": "crl", "preset": "published"},
    "IterDPL": {"algo": "iterdpl", "preset": "published"},
    "MADPL, `preset=published`": {"algo": "madpl", "preset": "published"},
    "MADPL": {"algo": "madpl"},
}
TITLES = ("learned user, learned system", "agenda user, learned system", "learned user, rule system")
FIGURES = {"turns": "turns", "recall": "inform recall", "f1": "inform F1", "match": "match", "precision": "precision"}


def pairing_tables(arms: Mapping[str, Arm]) -> list[str]:
    """A heading and a table for each pairing."""
    parts = []
    for pairing, title in zip(PAIRINGS, TITLES, strict=True):
        results = {label: [run.result["pairings"][pairing] for run in runs_of(arm)] for label, arm in arms.items()}
        rows = [[label, by_seed(summaries), *means(summaries, FIGURES)] for label, summaries in results.items()]
        parts += [f"### {title.capitalize()}", table(["method", "success by seed", *FIGURES.values()], rows)]
    return parts


def gain_table(arms: Mapping[str, Arm]) -> str:
    """Each pair against the clones that it started from, which are checkpoint 0 of the same run."""
    rows = []
    for label, arm in arms.items():
        runs = runs_of(arm)
        starts = [db.evaluate(run, checkpoint=0) for run in runs]
        gain = lead([run.dialogues for run in runs], [start.dialogues for start in starts])
        scores = by_seed([start.summary for start in starts]), by_seed([run.result for run in runs])
        rows.append([label, *scores, gain, f"{cost_of(arm, 'cpu_seconds'):.0f}"])
    return table(["method", "cloned start", "after RL", "gain", "CPU seconds"], rows)


if __name__ == "__main__":
    arms = {label: {**method, **MULTIWOZ, "keep_best": 11} for label, method in METHODS.items()}
    train_all(reversed(arms.values()))
    budget = MADPLSettings()
    write(
        "pairs",
        "report-pairs",
        "User and system trained together, on MultiWOZ",
        f"`grounded`, on 1,000 test goals, seeds 0, 1 and 2. Every method clones {budget.clone_steps:,} examples a "
        f"side, and all but the cloned pair then play {budget.steps:,} exchanges. The settings were tuned on dev for "
        "MADPL. The baselines share them, with `preset=published`. Figures but success are means over the seeds.",
        "The published training dialogues were not at hand, so cloning used 899 dev dialogues, and checkpoints were "
        "chosen on the other 100 dev goals, by the first pairing. The default MADPL clones the agenda user and the "
        "rule system instead, and meets them in half its dialogues.",
        "## The three pairings",
        "None of the three rewards charges for a fact that nobody asked for, so precision is low.",
        *pairing_tables(arms),
        "## Against the cloned start",
        "Success in the first pairing. The gain is the mean over seeds, paired by goal, with its 95% interval over "
        "goals. CPU seconds are those of the worst seed's whole papermill command, which trains on one thread.",
        gain_table({label: arm for label, arm in arms.items() if label.startswith("MADPL")}),
    )
