"""`strict` and `convlab2` give the very dialogues of release 0.1.0, and what that release stored keeps its protocol."""

import hashlib
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from conftest import ROOT, shared

import dialogbench as db

STORED = ROOT / "tests/fixtures/0.1.0"
TINY = {"steps": 256, "num_envs": 4, "eval_dialogues": 3, "test_dialogues": 3, "learning_starts": 16, "progress": False}
RELEASED = {  # `played` of each case, at d56b97d
    ("town", "strict", "standard", 0.0): "8dc87eac6637",
    ("town", "strict", "mixed", 0.3): "3f6e4239847e",
    ("multiwoz", "strict", "standard", 0.0): "1835e066bd80",
    ("multiwoz", "strict", "mixed", 0.3): "ae766d394f10",
    ("multiwoz", "convlab2", "standard", 0.0): "048d79150fc4",
    ("sgd", "strict", "mixed", 0.1): "885ccb44d4cc",
}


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
    content = [[result.summary, [[d.get(key) for key in kept] for d in result.dialogues]] for result in results]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


@pytest.mark.parametrize("case", RELEASED, ids=str)
def test_the_same_seeds_give_the_same_dialogues(case):
    assert played(*case) == RELEASED[case]


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_gymnasium_ids_keep_their_protocols():
    def after_stalling(env):
        env.reset(seed=0)
        return [env.step(env.unwrapped.action_names.index("general-reqmore-none-none"))[0] for _ in range(3)]

    for version, protocol in (("v1", "strict"), ("v2", "grounded")):
        for world in ("Town", "MultiWOZ", "SGD", "Custom"):
            assert gymnasium.spec(f"dialogbench/{world}-{version}").kwargs["protocol"] == protocol
    old, new = (gymnasium.make(f"dialogbench/Town-{version}") for version in ("v1", "v2"))
    assert old.observation_space == new.observation_space and old.action_space == new.action_space
    assert not np.array_equal(after_stalling(old), after_stalling(new))


@pytest.fixture
def stored():
    return db.load(shutil.copytree(STORED / "acts", "stored"), "cpu")


def test_a_stored_run_keeps_its_protocol_and_can_play_the_new_one(stored):
    again = db.evaluate(stored, dialogues=3).summary
    assert (again["protocol"], again["fingerprint"]) == ("strict", stored.result["fingerprint"])
    assert db.score(stored.path).summary["fingerprint"] == stored.result["fingerprint"]
    assert "strict" in db.show(stored)._repr_html_()
    assert db.evaluate("rule", protocol="strict", dialogues=3).summary["fingerprint"] == stored.result["fingerprint"]
    assert db.evaluate(stored, protocol="grounded", dialogues=3).summary["protocol"] == "grounded"


@pytest.mark.filterwarnings("ignore:.*begun by other dialogbench code")
def test_a_command_that_names_no_protocol_resumes_a_stored_run(stored):
    before, usual = stored.settings, {**db.DQN.Settings().model_dump(), "protocol": "strict"}
    command = {name: value for name, value in before.items() if name not in usual or value != usual[name]}
    assert not {"protocol", "n_step"} & command.keys()  # under `grounded`, both have other defaults
    run = db.train(**command | {"run_dir": "stored", "steps": 2 * before["steps"]})
    assert run.result["protocol"] == "strict" and run.result["steps"] > before["steps"]
    assert {name for name, value in before.items() if run.settings[name] != value} <= {"steps", "run_dir"}


def test_init_gives_its_protocol_and_shape_and_nothing_else(stored):
    run = db.train("dqn", init=stored.path, **TINY)
    assert (run.settings["protocol"], run.settings["hidden"]) == ("strict", stored.settings["hidden"])
    assert run.settings["replay_size"] != stored.settings["replay_size"]
    assert db.train("dqn", init=stored.path, protocol="grounded", **TINY).result["protocol"] == "grounded"


def test_transcripts_are_scored_under_the_protocol_that_they_record():
    old = db.score(shutil.copy(STORED / "acts/transcripts.jsonl", "old.jsonl")).summary
    assert old["protocol"] == "strict" and "record no protocol" in old["notes"][0]
    assert db.score("old.jsonl", protocol="grounded").summary["protocol"] == "grounded"
    for protocol in ("strict", "grounded"):
        db.evaluate("rule", protocol=protocol, dialogues=20).save(protocol)
        again = db.score(shutil.copy(f"{protocol}/transcripts.jsonl", f"{protocol}.jsonl")).summary
        assert (again["protocol"], again["success"], again.get("notes")) == (protocol, 1, None)
    Path("both.jsonl").write_text(Path("old.jsonl").read_text() + Path("grounded.jsonl").read_text())
    with pytest.raises(db.DialogbenchError, match="mixes the protocols"):
        db.score("both.jsonl")
    text = db.score(shutil.copy(STORED / "text/transcripts.jsonl", "text.jsonl"), "text").summary
    assert text["protocol"] == "strict" and "record no protocol" in text["notes"][0]


def test_stored_and_default_arms_are_tested_under_one_protocol(stored):
    def flagged(found):
        return [flag for flag in found.flags if "All were tested under" in flag]

    arms, quietly = {"old": stored, "new": {"algo": "dqn"}}, {"seeds": [0], "jobs": 0, **TINY}
    both = db.compare(arms, **quietly)
    assert flagged(both) == ["All were tested under the protocol grounded, though old was trained under strict."]
    beside = db.compare(arms | {"rule": db.evaluate("rule", protocol="strict", dialogues=3)}, **quietly)
    assert flagged(beside) == ["All were tested under the protocol strict, though new was trained under grounded."]
    with pytest.warns(UserWarning, match="old was trained under strict"):
        crossed = db.crossplay({"old": stored, "new": both.runs["new"], "rule": "rule"}, tries=1, dialogues=3)
    assert flagged(crossed) and {row["protocol"] for row in crossed.rows} == {"grounded"}
    assert "reticent" in {row["user"] for row in crossed.rows}
    alone = db.crossplay({"old": stored, "rule": "rule"}, tries=1, dialogues=3)
    assert not alone.flags and {row["protocol"] for row in alone.rows} == {"strict"}
