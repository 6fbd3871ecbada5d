"""A task whose optimum is known, for learners to find."""

import numpy as np

from dialogbench.acts.env.pairs import Ending
from dialogbench.core.interfaces import Spec, Step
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
    algorithms, scripted, spec = ("dqn", "dqfd", "mle", "pg", "ppo", "gdpl"), ("rule", "terse"), SPEC

    def env(self, num_envs, seed, split="train"):
        return Doors(num_envs)

    def evaluate(self, agent, split, dialogues, goals, seed):
        env = Doors(2)
        wins = sum(env.step(agent(*env.observe())).success for _ in range(2))
        return Evaluation({"success": float(wins.mean()), "fingerprint": "doors"}, [{"success": w} for w in wins])


class Signals:
    """One exchange. Only the user sees the cue, and all are paid if the system's act equals it."""

    spec, user_spec = Spec(("said", "silent"), ("guess",)), Spec(("cue", "no cue"), ("say",))

    def __init__(self, num_envs):
        self.num_envs, self.cue = num_envs, np.arange(num_envs)[:, None] % 2 == 0

    def view(self, bit):
        return np.hstack([bit, ~bit]).astype(np.float32), np.ones_like(bit)

    def observe_user(self):
        return self.view(self.cue)

    def user_moves(self, actions):
        return self.view(actions)

    def system_moves(self, actions):
        right, ended = actions == self.cue, np.ones(self.num_envs, bool)
        return Ending(np.where(right, 20.0, -5.0).repeat(3, 1), ended, ~ended, right[:, 0], None)

    def state_dict(self):
        return {}


class SignalsTask(DoorsTask):
    algorithms, spec = ("madpl", "crl", "iterdpl"), Signals.spec

    def user_spec(self):
        return Signals.user_spec

    def user_examples(self, from_corpus, steps):
        env = Signals(steps)
        obs, mask = env.observe_user()
        return obs, mask, env.cue, np.ones(steps, bool), obs, mask

    def pair_env(self, num_envs, seed, scripted=0.0, split="train"):
        return Signals(num_envs)

    def evaluate(self, agent, split, dialogues, goals, seed):
        env = Signals(2)
        wins = env.system_moves(agent(*env.user_moves(agent.partner(*env.observe_user())))).success
        return Evaluation({"success": float(wins.mean()), "fingerprint": "signals"}, [])
