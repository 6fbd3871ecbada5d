"""Train the policy `pretrained` on generated worlds alone, and put its weights into the package."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

import dialogbench as db
from dialogbench.acts.learning.pretrained import WEIGHTS
from dialogbench.runs.run import weights_of
from scripts.reporting import RUNS

WORLDS = {"task": "generated", "train_worlds": "generated:1-4", "train_users": "standard,mixed"}
NOISE = {"train_noise": "0,0.2,0.35", "user": "mixed", "noise": 0.2, "eval_dialogues": 2000}
LEARNING = {"steps": 3_500_000, "num_envs": 1080, "horizon": 12, "batch_size": 1080, "epochs": 2, "lr": 8e-3}
LEARNING |= {"gamma": 0.995, "gae_lambda": 0.95, "entropy_weight": 0.015, "act_cost": 0.002, "progress_reward": 0.0}
LEARNING |= {"domain_reward": 0.0}
CLONING = {"demonstrations": "rule", "confirm_below": 0.7, "demonstration_steps": 12_000, "clone_steps": 40_000}
CLONING |= {"clone_batch_size": 256, "clone_lr": 2e-2, "positive_weight": 2.0}
RECIPE: dict[str, Any] = {"algo": "ppo", "network": "slots", **WORLDS, **NOISE, **LEARNING, **CLONING}

if __name__ == "__main__":
    run = db.train(**RECIPE, device="cpu", run_dir=RUNS / "pretrained")
    save_file(weights_of(run)[1]["policy"], Path(str(WEIGHTS)))
    print(f"Wrote the weights of step {run.result['checkpoint']} to {WEIGHTS}.")
