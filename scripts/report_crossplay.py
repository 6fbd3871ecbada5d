"""Each learner's system on MultiWOZ, against every user."""

from typing import Any

import dialogbench as db
from scripts.old_reporting import MULTIWOZ, ROOT, Arm, table, trained_here, write

TRIES, GOALS, ALGOS = 4, 500, ("mle", "pg", "gdpl", "ppo", "dqn", "dqfd")
ARMS: dict[str, Arm] = {algo: {"algo": algo} for algo in ALGOS}
ARMS |= {"ppo, mixed users": {"algo": "ppo", "user": "mixed"}, "ppo, noise 0.3": {"algo": "ppo", "noise": 0.3}}
ARMS |= {"MADPL": {"algo": "madpl"}, "MADPL, published": {"algo": "madpl", "preset": "published"}}

if __name__ == "__main__":
    systems: dict[str, Any] = {name: name for name in ("nameless", "rule", "pretrained")}
    systems |= {name: trained_here({**arm, **MULTIWOZ}) for name, arm in ARMS.items()}
    played = db.crossplay(systems, tries=TRIES, dialogues=GOALS, **MULTIWOZ)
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
        f"MultiWOZ under `grounded`: {TRIES} tries at each of the first {GOALS} test goals, as means over seeds 0, 1 "
        "and 2. Each learner has its default settings. Those named by their algorithm alone trained with the "
        "`standard` user, and never met the others. The rule system has its default threshold for "
        "confirming. A learned user meets the system of another seed, so never its own partner.",
        "![Success and pass^k of each system with each user](crossplay.png)",
        "## Success",
        tables[0],
        f"## pass^{TRIES}",
        "The share of goals solved in every try. Learned users and systems act greedily, so with a learned user the "
        "tries hardly differ.",
        tables[1],
    )
