"""Systems that look for holes in a protocol: a learner that cannot hear, and deaf scripts with good timing."""

import numpy as np

from dialogbench.acts.data.world import World
from dialogbench.algos.learner import Metrics, Rollout
from dialogbench.algos.ppo import PPO
from dialogbench.core.interfaces import Array, Spec

TURNS = 24


def _blinded(obs: Array, mask: Array) -> Array:
    """In an observation's place: the mask, and the turn number as one bit out of `TURNS`."""
    seen = np.zeros_like(obs)
    seen[..., : mask.shape[-1]] = mask
    turn = np.minimum(np.round(obs[..., -1:] * 255 / 6), TURNS - 1)
    seen[..., -TURNS:] = turn == np.arange(TURNS)
    return seen


def _blinded_rollout(rollout: Rollout) -> Rollout:
    now, then = _blinded(rollout.obs, rollout.mask), _blinded(rollout.next_obs, rollout.next_mask)
    return rollout._replace(obs=now, next_obs=then)


class MaskOnly(PPO):
    """PPO that sees only the mask and the turn number."""

    def act(self, obs: Array, mask: Array) -> Array:
        return super().act(_blinded(obs, mask), mask)

    def explore(self, obs: Array, mask: Array, progress: float) -> Array:
        return super().explore(_blinded(obs, mask), mask, progress)

    def _clone(self, examples: Rollout, progress: float) -> Metrics:
        return super()._clone(_blinded_rollout(examples), progress)

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        return super().update(_blinded_rollout(rollout), progress)


class Timed:
    """It sees only the mask. It gives a count and a name, and books when it may. From its reply number `wait` about a
    domain on, when the user is likely to be asking, it goes round the domain's facts, `facts` at a time."""

    def __init__(self, world: World, spec: Spec, facts: int, wait: int) -> None:
        def places(*names: str) -> list[int]:
            return [spec.action_names.index(name) for name in names if name in spec.action_names]

        self.always, self.askable, self.facts, self.wait = [], [], facts, wait
        for domain in world.domains:
            slots = sorted(domain.having("request"), key=lambda slot: slot.search)
            name = domain.by_name[domain.entity].label if domain.entity else None
            told = [f"{domain.label}-Inform-{slot}-1" for slot in (name, "Choice")]
            self.always.append(places(*told, "Booking-Book-Ref-1"))
            self.askable.append(places(*(f"{domain.label}-Inform-{s.label}-1" for s in slots if s.label != name)))
        self.reset()

    def reset(self) -> None:
        self.replies: dict[tuple[int, int], int] = {}

    def act(self, obs: Array, mask: Array) -> Array:
        bits = np.zeros_like(mask)
        for k, askable in enumerate(self.askable):
            for row in np.flatnonzero(mask[:, askable[0]] if askable else []).tolist():
                reply = self.replies[row, k] = self.replies.get((row, k), -1) + 1
                start = (reply - self.wait) * self.facts
                guesses = [askable[(start + i) % len(askable)] for i in range(self.facts if start >= 0 else 0)]
                bits[row, self.always[k] + guesses] = True
        return np.asarray(bits & mask)
