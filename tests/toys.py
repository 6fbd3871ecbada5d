"""A task whose optimum is known, for learners to find."""

import numpy as np

from dialogbench.core.interfaces import Spec, Step
from dialogbench.core.settings import Settings
from dialogbench.runs.task import Evaluation, Task

SPEC = Spec(("cue 0", "cue 1", "door 0", "door 1"), ("left", "right", "grab", "forbidden"))
BEST = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]], bool)


class Doors:
    """Two steps. Following the cue pays nothing yet, but leads to a door where the other side pays 1.

    Grabbing pays 0.1 at once and ends the episode, so a learner that looks no further than one step fails.
    """

    spec = SPEC

    def __init__(self, num_envs):
        self.num_envs, self.state, self.started = num_envs, np.arange(num_envs) % 2, num_envs

    def observe(self):
        return np.eye(4, dtype=np.float32)[self.state], np.tile([True, True, True, False], (self.num_envs, 1))

    def advice(self, system):
        return BEST[self.state]

    def step(self, actions):
        assert not actions[:, 3].any(), "the mask was ignored"
        right = (actions == BEST[self.state]).all(1)
        won, ended = right & (self.state >= 2), ~right | (self.state >= 2)
        reward = (won + 0.1 * (actions == [0, 0, 1, 0]).all(1)).astype(np.float32)
        final_obs, final_mask = (array[ended] for array in self.observe())
        self.state = np.where(ended, (self.started + ended.cumsum()) % 2, self.state + 2)
        self.started += int(ended.sum())
        return Step(*self.observe(), reward, ended, np.zeros_like(ended), won * 1.0, final_obs, final_mask)

    def state_dict(self):
        return {"state": self.state, "started": self.started}

    def load_state_dict(self, state):
        self.state, self.started = state["state"], state["started"]


class DoorsTask(Task):
    Settings, scripted, spec, hashes = Settings, ("rule", "terse"), SPEC, {}

    def env(self, num_envs, seed, split="train"):
        return Doors(num_envs)

    def evaluate(self, agent, split, dialogues, goals, seed):
        env = Doors(2)
        wins = sum(env.step(agent(*env.observe())).success for _ in range(2))
        return Evaluation({"success": float(wins.mean()), "fingerprint": "doors"}, [{"success": w} for w in wins])
