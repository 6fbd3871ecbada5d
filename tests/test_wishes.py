"""The wishes that a system must meet, the users who have them, and that the two scorers count alike."""

import copy
import json
import random
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import dialogbench as db
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.protocols import PROFILES, ActSettings
from dialogbench.acts.env.recording import play_goals
from dialogbench.acts.task.worlds import load_game
from scripts.agreement import damaged

evaluate, make, about = db.evaluate, db.make, Conversation.about


@pytest.fixture(params=["town", "multiwoz"])
def world(request):
    return {"task": request.param, "data": request.getfixturevalue("multiwoz") if request.param != "town" else None}


def test_each_failure_has_one_cause(world):
    for name in ("silent", "random", "dump"):
        summary = evaluate(name, dialogues=100, **world).summary
        assert sum(summary["failures"].values()) == round(100 * (1 - summary["success"])) > 80


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_asking_for_strict_gives_the_upgrade_step():
    for call in (partial(evaluate, "rule"), partial(db.train, "dqn"), make):
        with pytest.raises(db.DialogbenchError, match="strict has been removed.*Leave `protocol` out"):
            call(protocol="strict")
    with pytest.raises(gymnasium.error.DeprecatedEnv, match="Town-v2"):
        gymnasium.make("dialogbench/Town-v1")


def test_transcripts_that_name_no_protocol_are_scored_under_the_default():
    for system in ("rule", "nameless", "liar"):
        played = evaluate(system, dialogues=50)
        bare = [{key: d[key] for key in ("goal", "turns", "bookings")} for d in played.dialogues]
        Path("bare.jsonl").write_text("\n".join(map(json.dumps, bare)))
        summary = db.score("bare.jsonl").summary
        assert (summary["protocol"], summary["success"]) == ("grounded", played.summary["success"])


def test_only_three_training_goals_are_unsolvable(multiwoz):
    game = load_game("multiwoz", ActSettings.parse({"data": multiwoz}))
    assert [game.set_aside(split) for split in ("train", "dev", "test")] == [3, 0, 0]


def played(multiwoz, goal):
    dialogue = evaluate("rule", "multiwoz", data=multiwoz, goals=[goal]).dialogues[0]
    assert dialogue["success"]
    return dialogue


def rescored(multiwoz, dialogue, change=lambda act: [act]):
    """The verdict once `change` has rewritten every act."""
    dialogue = copy.deepcopy(dialogue)
    for turn in dialogue["turns"]:
        turn["sys"], turn["usr"] = ([new for act in turn[side] for new in change(act)] for side in ("sys", "usr"))
    Path("changed.jsonl").write_text(json.dumps(dialogue))
    return db.score("changed.jsonl", "multiwoz", data=multiwoz).dialogues[0]


def faults(verdict):
    assert not verdict["success"]
    return {(reason["cause"], reason["slot"]) for reason in verdict["reasons"]}


def test_another_hotels_phone_number_fails(multiwoz):
    dialogue = played(multiwoz, {"hotel": {"info": {"area": "north"}, "reqt": ["phone"]}})
    eastern = "01223315702"
    verdict = rescored(
        multiwoz, dialogue, lambda a: [[*a[:3], eastern] if a[:3] == ["Inform", "Hotel", "Phone"] else a]
    )
    assert ("wrong value", "phone") in faults(verdict)


BOOKING = {"hotel": {"info": {"area": "north"}, "book": {"day": "monday", "people": "2", "stay": "3"}}}


def test_a_booking_for_the_wrong_day_fails(multiwoz):
    dialogue = played(multiwoz, BOOKING)
    dialogue["bookings"][0]["details"]["day"] = "friday"
    assert faults(rescored(multiwoz, dialogue)) == {("wrong or missing booking", "day")}


def test_a_second_booking_fails_and_a_repeated_reference_does_not(multiwoz):
    dialogue = played(multiwoz, BOOKING)
    assert rescored(multiwoz, dialogue, lambda act: [act] * (1 + (act[2] == "Ref")))["success"]
    dialogue["bookings"].append(dialogue["bookings"][0] | {"reference": "another"})
    assert faults(rescored(multiwoz, dialogue)) == {("wrong or missing booking", None)}


@pytest.mark.parametrize("wish", [{"book": {"people": "1"}}, {"reqt": ["trainID"]}])
def test_a_train_that_arrives_too_late_fails(multiwoz, wish):
    info = {"departure": "cambridge", "destination": "london kings cross", "day": "monday", "arriveBy": "07:00"}
    dialogue = played(multiwoz, {"train": {"info": info} | wish})
    dialogue["goal"]["train"]["info"]["arriveBy"] = "05:30"
    assert "arriveBy" in {slot for _, slot in faults(rescored(multiwoz, dialogue))}


def test_the_user_takes_in_eight_acts():
    filler = [["reqmore", "general", "none", "none"]]
    for before, heard in ((7, True), (8, False)):
        talk = about({"bike": {"info": {"kind": "city"}, "reqt": ["price"]}})
        talk.reply(talk.worded(["bike-Inform-model-1"]))
        talk.reply(filler * before + talk.worded(["bike-Inform-price-1"]))
        assert talk.ended == talk.verdict()["success"] == heard


def assert_same_scores(outcome, dialogue):
    for name in ("success", "tp", "fp", "fn"):
        assert outcome[name] == dialogue[name], (name, dialogue)
    assert (outcome["success"] and not outcome["extra"]) == dialogue["concise_success"], dialogue


@pytest.fixture
def convlab2(multiwoz):
    settings = ActSettings.parse({"protocol": "convlab2", "data": multiwoz})
    return load_game("multiwoz", settings), settings


def test_under_convlab2_engine_and_scorer_agree_on_random_policies(convlab2):
    (game, settings), rng, successes = convlab2, np.random.default_rng(0), 0

    def babble(acts):
        return lambda obs, mask: mask & (rng.random(mask.shape) < acts / mask.sum(1, keepdims=True))

    for seed, system in enumerate(["random", babble(3), babble(12), "dump", "rule"]):
        outcomes, dialogues = play_goals(game, settings, system, game.goals("train")[400 * seed :], 400, seed, 400)
        for outcome, dialogue in zip(outcomes, dialogues, strict=True):
            assert_same_scores(outcome, dialogue)
        successes += outcomes["success"].sum()
    assert 100 < successes < 1900


def test_under_convlab2_engine_and_scorer_agree_on_damaged_values(convlab2):
    (game, settings), rng, successes = convlab2, random.Random(0), 0
    for episode, goal in enumerate(game.goals("dev", 300)):
        talk = Conversation(game, settings, goal, episode)
        talk.user_moves()
        while not talk.ended:
            talk.reply(list(damaged(talk, rng)))
        assert_same_scores(talk.state.outcome, talk.transcript())
        successes += talk.state.outcome.success
    assert 30 < successes < 290


def test_profiles_talk_differently():
    def said(user):
        return [turn["usr"] for d in evaluate("rule", dialogues=200, user=user).dialogues for turn in d["turns"]]

    terse, standard, talkative = said("terse"), said("standard"), said("talkative")
    assert max(sum(act[2] != "none" for act in turn) for turn in terse) == 1
    assert len(terse) > len(standard) > len(talkative)
    assert any(act[0] == "Alternative" for turn in said("fickle") for act in turn)
    assert evaluate("silent", user="impatient", dialogues=50).summary["turns"] < 10
    assert {dialogue["user"] for dialogue in evaluate("rule", user="mixed", dialogues=100).dialogues} == {*PROFILES}


def test_noise_mishears_its_share_and_confirming_helps():
    turns = [turn for dialogue in evaluate("rule", noise=0.3, dialogues=400).dialogues for turn in dialogue["turns"]]
    acts = [row for turn in turns for row in zip(turn["usr"], turn["understood"], turn["confidence"], strict=True)]
    right, wrong = (
        [sure for said, heard, sure in acts if said[2] not in ("none", "Choice") and (said == heard) == same]
        for same in (1, 0)
    )
    assert len(wrong) / (len(right) + len(wrong)) == pytest.approx(0.3, abs=0.03)
    assert np.mean(right) == pytest.approx(0.75, abs=0.03) and np.mean(wrong) == pytest.approx(0.25, abs=0.03)
    never, doubtful = (evaluate("rule", noise=0.3, confirm_below=level).summary["success"] for level in (0, 0.6))
    assert doubtful > never + 0.1


def test_one_layout_for_every_user_and_none_of_them_under_convlab2(multiwoz):
    assert make().spec == make(noise=0.3, user="fickle").spec
    for change in ({"noise": 0.1}, {"user": "terse"}):
        with pytest.raises(db.DialogbenchError, match="convlab2 has one user and no noise"):
            make("multiwoz", data=multiwoz, protocol="convlab2", **change)


def test_nothing_leaks_from_one_episode_into_the_next(world):
    """Episode i opens the same, whichever dialogue its place in the batch held before."""
    opening = make(num_envs=200, noise=0.2, **world)
    obs, goals, env = opening.observe()[0], opening.goals, make(num_envs=7, noise=0.2, **world)
    seen = 0
    while seen < 150:
        step = env.step("dump")
        for place in np.flatnonzero(step.ended):
            seen = env.episodes[place]
            assert env.goals[place] == goals[seen] and np.array_equal(step.obs[place], obs[seen])


def test_scoring_a_file_keeps_its_user_and_noise_and_warns_of_stray_acts():
    played = evaluate("rule", noise=0.3, user="terse", dialogues=30)
    played.save("saved")
    assert db.score("saved").summary["fingerprint"] == played.summary["fingerprint"]
    Path("lower.jsonl").write_text(Path("saved/transcripts.jsonl").read_text().replace('"Inform"', '"inform"'))
    with pytest.warns(UserWarning, match="mean nothing in this world"):
        db.score("lower.jsonl")


def test_dontcare_is_no_booking_detail():
    talk = about({"bike": {"info": {"kind": "city"}, "book": {"day": "dontcare", "hours": "1"}}})
    talk.reply(talk.worded(["bike-Inform-model-1"]))
    talk.reply([*talk.worded(["Booking-Book-Ref-1"]), ["Book", "Booking", "day", "friday"]])
    assert talk.verdict()["success"] and talk.state.outcome.success
