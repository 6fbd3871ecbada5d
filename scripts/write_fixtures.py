"""A tiny run folder for each family, which every later version must open. Those that exist are never written again."""

import contextlib
from pathlib import Path
from typing import Any

import dialogbench as db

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

if __name__ == "__main__":
    (folder := FIXTURES / db.__version__).mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):  # so that no path of this machine is stored
        for family, settings in FAMILIES.items():
            if not Path(family).exists():
                (db.train(run_dir=family, **TINY | settings).path / ".lock").unlink(missing_ok=True)
                print(f"wrote {folder / family}")
