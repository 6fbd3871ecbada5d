"""How faithful the convlab2 protocol is, and how the scripted systems fare. The tests hold the same points."""

import subprocess
import sys

import dialogbench as db
from scripts.old_reporting import MULTIWOZ, ROOT, SHARED, interval, means, table, write

CHECKS = {
    "400 table queries give exactly the recorded rows": "oracles.py::test_every_query",
    "600 dialogues get exactly the recorded scores": "oracles.py::test_every_score",
    "every user turn, state vector, reward and filled-in value of all ten recorded systems is identical, up to each "
    "dialogue's first random draw": "oracles.py::test_the_engine_replays_every_recorded_turn",
    "10,000 sampled goals fit the recorded statistics": "oracles.py::test_sampled_goals_fit_the_statistics",
    "engine and string scorer agree on 2,000 `convlab2` dialogues of random and scripted "
    "policies": "wishes.py::test_under_convlab2_engine_and_scorer_agree_on_random_policies",
    "they agree on 300 more with damaged values": (
        "wishes.py::test_under_convlab2_engine_and_scorer_agree_on_damaged_values"
    ),
}


def outcome(test: str) -> str:
    """Run one test."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"tests/test_{test}"], cwd=ROOT, capture_output=True, text=True
    )
    return "passes" if done.returncode == 0 and "skipped" not in done.stdout else "FAILS"


if __name__ == "__main__":
    convlab2 = {**MULTIWOZ, "protocol": "convlab2", "dialogues": 3000}
    rule, clone = (
        db.evaluate(agent, **convlab2).summary for agent in ("rule", SHARED / "oracles/multiwoz/clone_mle.pol.mdl")
    )
    write(
        "simulator",
        "report-simulator",
        "The simulator",
        "## Against ConvLab-2, and against itself",
        table(["check", "outcome"], [[claim, outcome(test)] for claim, test in CHECKS.items()]),
        "On 3,000 sampled goals under `convlab2`, with 95% intervals:",
        table(
            ["system", "success here", "precision", "turns", "in ConvLab-2"],
            [
                ["its rule system", interval(rule), *means([rule], ["precision", "turns"]), "0.973, 0.859, 5.3"],
                [
                    "a checkpoint of its own",
                    interval(clone),
                    *means([clone], ["precision", "turns"]),
                    "0.370, n/a, 12.5",
                ],
            ],
        ),
    )
