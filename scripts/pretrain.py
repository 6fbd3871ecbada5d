"""Train the policy `pretrained` on generated worlds alone, and put its weights into the package."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

import dialogbench as db
from dialogbench.acts.learning.pretrained import WEIGHTS
from dialogbench.runs.run import weights_of
from scripts.reporting import RUNS

WORLDS = {"task": "generated", "train_worlds": "generated:1-4", "user": "mixed"}
NOISE = {"train_noise": "0,0.2,0.35", "noise": 0.2}
LEARNING = {"steps": 1_200_000, "num_envs": 540, "horizon": 12, "batch_size": 1080, "lr": 8e-3, "entropy_weight": 0.015}
CLONING = {"demonstration_steps": 12_000, "clone_steps": 40_000}
RECIPE: dict[str, Any] = {"algo": "ppo", **WORLDS, **NOISE, **LEARNING, **CLONING, "test_dialogues": 100}

if __name__ == "__main__":
    run = db.train(**RECIPE, device="cpu", run_dir=RUNS / "pretrained")
    save_file(weights_of(run)[1]["policy"], Path(str(WEIGHTS)))
    print(f"Wrote the weights of step {run.result['checkpoint']} to {WEIGHTS}.")
