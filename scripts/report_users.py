"""Noise and profiles: where a learned policy can beat a script, and what it has never seen."""

from typing import Any

import numpy as np

import dialogbench as db
from dialogbench.envs.acts.protocols import STRICT
from scripts.reporting import (
    STRICT_MULTIWOZ,
    Arm,
    by_seed,
    cost_of,
    folder_of,
    interval,
    lead,
    means,
    runs_of,
    table,
    train_all,
    write,
)

LEVELS, THRESHOLDS = (0.0, 0.15, 0.3), [round(0.1 * tenth, 1) for tenth in range(10)]


def arm(algo: str, noise: float = 0.0, **changes: Any) -> Arm:
    """Without noise the defaults; with it the preset, and for DQN a start from its run without noise."""
    clean = {"algo": algo, **STRICT_MULTIWOZ, **changes}
    start = {"init": folder_of(clean)} if algo == "dqn" else {}
    return {**clean, "noise": noise, "preset": "noisy", **start} if noise else clean


def noise_rows(noise: float) -> list[list[object]]:
    """The rule system at its best threshold on dev, and each learner against it on the same test goals."""
    on_dev = [
        db.evaluate("rule", **STRICT_MULTIWOZ, split="dev", noise=noise, confirm_below=t).summary["success"]
        for t in THRESHOLDS
    ]
    threshold = THRESHOLDS[int(np.argmax(on_dev))]
    rule = db.evaluate("rule", **STRICT_MULTIWOZ, noise=noise, confirm_below=threshold)
    rows: list[list[object]] = [
        [
            noise,
            f"rule, `confirm_below={threshold}`",
            interval(rule.summary),
            "",
            *means([rule.summary], ["precision", "turns"]),
            "",
        ]
    ]
    for algo in ("dqn", "ppo"):
        runs = runs_of(arm(algo, noise))
        results = [run.result for run in runs]
        rows.append(
            [
                noise,
                f"`{algo}`",
                by_seed(results),
                lead([run.dialogues for run in runs], [rule.dialogues]),
                *means(results, ["precision", "turns"]),
                f"{cost_of(arm(algo, noise), 'cpu_seconds'):.0f}",
            ]
        )
    return rows


def profile_row(label: str, agents: list[Any], met: tuple[str, ...]) -> list[str]:
    """Mean success with each profile, in bold where the policy never trained with it."""
    cells = []
    for user in STRICT.profiles:
        scores = [db.evaluate(agent, **STRICT_MULTIWOZ, user=user).summary["success"] for agent in agents]
        cell = f"{np.mean(scores):.3f}" + f" ({min(scores):.2f})" * (len(scores) > 1)
        cells.append(cell if user in met else f"**{cell}**")
    return [label, *cells]


if __name__ == "__main__":
    policies = [("dqn", "standard"), ("ppo", "standard"), ("ppo", "mixed")]
    trained = {(algo, user): arm(algo) if user == "standard" else arm(algo, user=user) for algo, user in policies}
    train_all(trained.values())
    train_all(arm(algo, noise) for noise in LEVELS[:0:-1] for algo in ("ppo", "dqn"))
    profiles = [profile_row("rule", ["rule"], STRICT.profiles)]
    for (algo, user), settings in trained.items():
        profiles.append(
            profile_row(
                f"`{algo}`, trained with `{user}`", runs_of(settings), STRICT.profiles if user == "mixed" else (user,)
            )
        )
    write(
        "users",
        "report-users",
        "Users who are hard to serve",
        "MultiWOZ under `strict`, on 1,000 test goals, with seeds 0, 1 and 2.",
        "## Noise",
        "The rule system's threshold is the best of 0, 0.1, ... 0.9 on dev, for each level. With noise the learners "
        "use `preset=noisy`; PPO first clones the rule system, and DQN starts from its own run without noise. The "
        "lead over the rule system is the mean over seeds, paired by goal, with its 95% interval over goals. CPU "
        "seconds are those of the worst seed's whole command.",
        table(
            ["noise", "system", "success", "lead over the rule", "precision", "turns", "CPU seconds"],
            [row for noise in LEVELS for row in noise_rows(noise)],
        ),
        "## Profiles",
        "Mean success without noise, with the worst seed in brackets. **Bold** marks a user that the policy never "
        "trained with.",
        table(["policy", *(f"`{user}`" for user in STRICT.profiles)], profiles),
    )
