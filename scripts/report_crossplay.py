"""The systems that the other reports train on MultiWOZ under `strict`, against every user."""

from typing import Any

import dialogbench as db
from scripts.report_users import LEVELS, arm
from scripts.reporting import ROOT, STRICT_MULTIWOZ, Arm, runs_of, table, train_all, write

TRIES, ALGOS = 4, ("mle", "pg", "gdpl", "ppo", "dqn", "dqfd")
PAIRS: dict[str, Arm] = {
    "CRL": {"algo": "crl"},
    "IterDPL": {"algo": "iterdpl"},
    "MADPL": {"algo": "madpl"},
    "MADPL, scripted": {"algo": "madpl", "preset": "scripted"},
}
ARMS = {algo: arm(algo) for algo in ALGOS} | {"ppo, mixed users": arm("ppo", user="mixed")}
NOISY = {f"{algo}, noise {LEVELS[-1]}": arm(algo, LEVELS[-1]) for algo in ("dqn", "ppo")}
PAIRS = {name: {**pair, **STRICT_MULTIWOZ, "keep_best": 11} for name, pair in PAIRS.items()}

if __name__ == "__main__":
    for arms in (ARMS, NOISY, PAIRS):
        train_all(arms.values())
    systems: dict[str, Any] = {"rule": "rule"} | {name: runs_of(each) for name, each in (ARMS | NOISY | PAIRS).items()}
    played = db.crossplay(systems, tries=TRIES, data=STRICT_MULTIWOZ["data"])
    played.figure.savefig(ROOT / "reports" / "crossplay.png", dpi=100, facecolor="white")
    users = [row["user"] for row in played.rows if row["system"] == "rule"]
    tables = [
        table(
            ["system", *users],
            [[name, *(f"{row[key]:.3f}" for row in played.rows if row["system"] == name)] for name in systems],
        )
        for key in ("success", "pass_k")
    ]
    write(
        "crossplay",
        "report-crossplay",
        "Cross-play",
        f"MultiWOZ under `strict`: {TRIES} tries at each of 1,000 test goals, as means over seeds 0, 1 and 2. The "
        "systems are runs of [the learners](learners.md), [the users](users.md) and [the pairs](pairs.md). Those named "
        "by their algorithm alone trained with the `standard` user. The rule system has its default threshold for "
        "confirming. A learned user meets the system of another seed, so never its own partner.",
        "![Success and pass^k of each system with each user](crossplay.png)",
        "## Success",
        tables[0],
        f"## pass^{TRIES}",
        "The share of goals solved in every try. Learned users and systems act greedily, so with a learned user the "
        "tries hardly differ.",
        tables[1],
    )
