"""Tiny runs and results, which every later version must open. Those that exist are never written again."""

import contextlib
from pathlib import Path
from typing import Any

import dialogbench as db
from scripts.endpoints import RuleAgent, serving

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
TINY: dict[str, Any] = {"steps": 256, "eval_every": 256, "eval_dialogues": 3, "test_dialogues": 3}
TINY |= {"eval_transcripts": 1, "keep_best": 1, "hidden": 4, "device": "cpu", "progress": False}
_PLAYS: dict[str, Any] = {"num_envs": 4}
_DQN = _PLAYS | {"algo": "dqn", "replay_size": 32, "learning_starts": 16, "batch_size": 8, "horizon": 8}
FAMILIES: dict[str, dict[str, Any]] = {
    "acts": _DQN | {"network": "mlp"},
    "slots": _DQN | {"network": "slots"},
    "memory": _PLAYS | {"algo": "ppo", "network": "slots", "memory": "gru", "clone_steps": 0, "horizon": 8},
    "pairs": _PLAYS | {"algo": "madpl", "critic_hidden": 2, "hidden": 2, "clone_steps": 128, "demonstration_steps": 64},
    "tree": _DQN | {"task": "tree", "encoder": "ngrams", "max_steps": 20},
    "teams": _PLAYS | {"algo": "tom2c", "task": "cn", "agents": 2, "targets": 2},
    "text": {
        "algo": "text_sl",
        "task": "text",
        "hidden": 8,
        "layers": 1,
        "steps": 16,
        "user_steps": 16,
        "scorer_steps": 0,
        "max_exchanges": 2,
    },
}


def write_runs() -> None:
    """One for each family."""
    for family, settings in FAMILIES.items():
        if not Path(family).exists():
            db.train(run_dir=family, **TINY | settings)


def write_results() -> None:
    """Evaluations in acts and in customer service, a model's with its journal, and a benchmark."""
    if Path("benchmark").exists():
        return
    db.evaluate("rule", dialogues=3, out_dir="evaluation")
    db.evaluate("oracle", "ferries", dialogues=2, out_dir="service")
    with serving(RuleAgent()) as server:
        db.evaluate(db.LLM("m", server.url, parallel=1), dialogues=2, out_dir="journal")
    db.benchmark("rule", "small", out_dir="benchmark", jobs=0, progress=False)


if __name__ == "__main__":
    for name, write in {db.__version__: write_runs, f"{db.__version__}-results": write_results}.items():
        (folder := FIXTURES / name).mkdir(exist_ok=True)
        with contextlib.chdir(folder):  # so that no path of this machine is stored
            write()
        for lock in folder.rglob(".lock"):
            lock.unlink()
