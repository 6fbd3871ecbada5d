"""The convlab2 protocol against answers recorded from ConvLab-2 itself."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import oracle, shared

import dialogbench as db
from dialogbench.acts.data.transcripts import goal_of
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.protocols import ActSettings
from dialogbench.acts.task.worlds import load_game

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def settings(multiwoz):
    return {"task": "multiwoz", "data": multiwoz, "protocol": "convlab2"}


@pytest.fixture(scope="module")
def game(multiwoz):
    return load_game("multiwoz", ActSettings.parse({"data": multiwoz, "protocol": "convlab2"}))


def test_vocabularies_and_state_size(game):
    recorded = {line["name"]: line["entries"] for line in oracle("vocab")}
    assert list(game.spec.action_names) == recorded["system"]
    assert [entry.name for entry in game.layout.user] == recorded["user"]
    assert game.spec.observations == 340


def test_every_query(game):
    assert len(oracle("queries")) == 400
    for query in oracle("queries"):
        assert game.tables[query["domain"]].matching(query["constraints"]).tolist() == query["rows"], query


def test_every_score(settings):
    scored = db.score(shared("oracles/multiwoz/dialogues.jsonl.gz"), **settings)
    assert len(scored.dialogues) == 600 and scored.summary["success"] == 0.5
    for ours, recorded in zip(scored.dialogues, oracle("dialogues"), strict=True):
        for name, value in recorded["scores"].items():
            assert ours[name] == (pytest.approx(value, abs=1e-9) if isinstance(value, float) else value), recorded["id"]


def from_recorded_agenda(game, dialogue, reward):
    talk = Conversation(game, ActSettings(protocol="convlab2", reward=reward), goal_of(game.world, dialogue))
    agenda = []
    for domain, intent, field, value in dialogue["agenda"]:
        owner, slot = game.layout.pairs[game.layout.by_name[domain, field]]
        agenda.append([{"inform": "Inform"}.get(intent, intent), owner.label, slot.label, value])
    talk._dialogues.write(talk.state.agenda, agenda)
    return talk


def without_taxi_draws(acts):
    return [act for act in acts if act[1:3] not in (["Taxi", "Car"], ["Taxi", "Phone"])]


@pytest.mark.parametrize(("reward", "key"), [("evaluator", "reward"), ("user", "user_reward")])
def test_the_engine_replays_every_recorded_turn(game, reward, key):
    """All ten systems, up to the first turn in which the recorded user drew a random number."""
    compared = 0
    for dialogue in oracle("dialogues"):
        talk = from_recorded_agenda(game, dialogue, reward)
        for number, turn in enumerate(dialogue["turns"]):
            if turn.get("user_random"):
                break
            place = (dialogue["id"], number)
            if "action_ids" in turn:
                worded = talk.worded([game.spec.action_names[i] for i in turn["action_ids"]])
                assert without_taxi_draws(worded) == without_taxi_draws(turn["sys"]), place
            assert (talk.reply(turn["sys"]) if number else talk.user_moves()) == turn["usr"], place
            assert talk.obs[0].nonzero()[0].tolist() == turn["state"], place
            assert number == 0 or talk.turns[-1]["reward"] == turn[key], place
            compared += 1
    assert compared > 4000


def assert_fits(ours, our_total, theirs, their_total, what):
    """Each share is within 4.5 standard errors of the recorded one; some 500 shares are compared in all."""
    for key in ours.keys() | theirs.keys():
        a, b = ours.get(key, 0), theirs.get(key, 0)
        pooled = (a + b) / (our_total + their_total)
        error = math.sqrt(pooled * (1 - pooled) * (1 / our_total + 1 / their_total))
        assert abs(a / our_total - b / their_total) <= 4.5 * error, (what, key, a / our_total, b / their_total)


def test_sampled_goals_fit_the_statistics(game):
    goals, (overall, *domains) = game.goals("train"), oracle("goal_stats")
    totals = len(goals), overall["goals"]
    shapes = {
        "domain_order": Counter(",".join(goal) for goal in goals),
        "domains_per_goal": Counter(str(len(goal)) for goal in goals),
    }
    for name, counts in shapes.items():
        assert_fits(counts, totals[0], overall[name], totals[1], name)
    for part in ("book", "fail_info", "fail_book", "reqt"):
        having = sum(any(part in parts for parts in goal.values()) for goal in goals)
        assert_fits({part: having}, totals[0], {part: overall[f"with_{part}"]}, totals[1], "all")
    for recorded in domains:
        own = [goal[recorded["scope"]] for goal in goals if recorded["scope"] in goal]
        ours = {"info_sets": Counter(",".join(sorted(parts["info"])) for parts in own)}
        for part in ("info", "reqt", "book"):
            ours[f"{part}_slots"] = Counter(slot for parts in own for slot in parts.get(part, ()))
            ours[f"{part}_count"] = Counter(str(len(parts.get(part, ()))) for parts in own)
        for name, counts in ours.items():
            assert_fits(counts, len(own), recorded[name], recorded["goals"], (recorded["scope"], name))
        for slot, values in recorded["info_values"].items():
            if len(values) < 30:
                counts = Counter(parts["info"][slot] for parts in own if slot in parts["info"])
                assert_fits(counts, len(own), values, recorded["goals"], (recorded["scope"], slot))


def test_the_rule_system_scores_as_convlab2s(settings):
    summary = db.evaluate("rule", **settings).summary
    assert summary["success"] == pytest.approx(0.973, abs=0.015)
    assert summary["precision"] == pytest.approx(0.859, abs=0.03)
    assert summary["turns"] == pytest.approx(5.34, abs=0.25)


def test_the_recorded_checkpoint_scores_as_in_convlab2(settings):
    summary = db.evaluate(shared("oracles/multiwoz/clone_mle.pol.mdl"), dialogues=3000, **settings).summary
    assert summary["success"] == pytest.approx(0.37, abs=0.03)
    assert summary["turns"] == pytest.approx(12.5, abs=0.7)


def convlab2_actions(path, obs):
    """Greedy actions as ConvLab-2 works them out from such a file."""
    weights, x = torch.load(path, weights_only=True), torch.tensor(obs)
    for layer in (0, 2, 4):
        x = (x.relu() if layer else x) @ weights[f"net.{layer}.weight"].T + weights[f"net.{layer}.bias"]
    return (x.sigmoid() > 0.5).numpy()


def test_a_checkpoint_comes_in_and_goes_out_unchanged(settings):
    source = shared("oracles/multiwoz/clone_mle.pol.mdl")
    run = db.train("ppo", init=source, preset="smoke", checkpoint_every=2048, keep_best=5, **settings)
    obs = np.zeros((600, 340), np.float32)
    for row, dialogue in zip(obs, oracle("dialogues"), strict=True):
        row[dialogue["turns"][1]["state"]] = 1
    assert np.array_equal(run.agent(checkpoint=0).act(obs), convlab2_actions(source, obs))
    with pytest.warns(UserWarning, match="no mask"):
        exported = db.export_convlab2(run, "ours.pol.mdl", checkpoint="last")
    trained = run.agent(checkpoint="last").act(obs)
    assert np.array_equal(trained, convlab2_actions(exported, obs))
    assert not np.array_equal(trained, convlab2_actions(source, obs))
    with pytest.raises(db.DialogbenchError, match="another world"):
        db.train("ppo", init=source, preset="smoke")
