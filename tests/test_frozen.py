"""`convlab2` gives the very dialogues that it was released with."""

import hashlib
import json

import numpy as np
from conftest import shared

import dialogbench as db


def played(task, protocol, user, noise):
    """A hash of what five systems said and scored. `babble` says anything, masked or not."""
    rng, world = np.random.default_rng(0), {"data": shared(f"data/{task}")} if task != "town" else {}

    def babble(obs, mask):
        return rng.random(mask.shape) < 3 * mask / mask.sum(1, keepdims=True) + 0.002

    kept = ("goal", "turns", "success", "concise_success", "tp", "fp", "fn", "reasons", "failure", "issued", "user")
    results = [
        db.evaluate(system, task, protocol=protocol, user=user, noise=noise, dialogues=60, seed=3, **world)
        for system in ("rule", "terse", "dump", "random", babble)
    ]
    for result in results:
        del result.summary["fingerprint"]
    content = [[result.summary, [[d.get(key) for key in kept] for d in result.dialogues]] for result in results]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def test_the_same_seeds_give_the_same_dialogues():
    assert played("multiwoz", "convlab2", "standard", 0.0) == "096ad6946765"
