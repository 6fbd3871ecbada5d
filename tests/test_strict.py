"""What the strict protocol accepts and refuses, and that its two scorers agree."""

import copy
import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import shared

import dialogbench as db
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.protocols import STRICT, ActSettings
from dialogbench.acts.env.recording import play_goals
from dialogbench.acts.task.worlds import load_game
from scripts.agreement import damaged

evaluate, make, about = (partial(call, protocol="strict") for call in (db.evaluate, db.make, Conversation.about))


@pytest.fixture(params=["town", "multiwoz"])
def world(request):
    return {"task": request.param, "data": request.getfixturevalue("multiwoz") if request.param != "town" else None}


def test_floors_and_ceiling(world):
    summaries = {name: evaluate(name, **world).summary for name in ("rule", "silent", "random", "dump")}
    assert summaries["rule"]["dialogues"] == 1000 and summaries["rule"]["success"] >= 0.99
    assert summaries["silent"]["success"] == 0
    assert 0 < summaries["random"]["success"] < 0.3
    assert summaries["dump"]["success"] > 0.5 and summaries["dump"]["concise_success"] < 0.05
    for summary in summaries.values():
        assert sum(summary["failures"].values()) == round(1000 * (1 - summary["success"]))


def test_only_three_training_goals_are_unsolvable(multiwoz):
    game = load_game("multiwoz", ActSettings.parse({"data": multiwoz, "protocol": "strict"}))
    assert [game.set_aside(split) for split in ("train", "dev", "test")] == [3, 0, 0]


def played(multiwoz, goal):
    dialogue = evaluate("rule", "multiwoz", data=multiwoz, goals=[goal]).dialogues[0]
    assert dialogue["success"]
    return dialogue


def rescored(multiwoz, dialogue, change):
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
    dialogue, wrong = played(multiwoz, BOOKING), {("wrong or missing booking", "day")}
    misheard = rescored(multiwoz, dialogue, lambda act: [[*act[:3], "friday"] if act[2] == "Day" else act])
    stated = rescored(
        multiwoz, dialogue, lambda act: [act] + [["Book", "Booking", "Day", "friday"]] * (act[2] == "Ref")
    )
    assert faults(misheard) == faults(stated) == wrong


def test_a_second_booking_fails_and_a_repeated_reference_does_not(multiwoz):
    dialogue = played(multiwoz, BOOKING)
    assert rescored(multiwoz, dialogue, lambda act: [act] * (1 + (act[2] == "Ref")))["success"]
    twice = rescored(multiwoz, dialogue, lambda act: [act] + [[*act[:3], "00000000"]] * (act[2] == "Ref"))
    assert faults(twice) == {("wrong or missing booking", None)}


@pytest.mark.parametrize("wish", [{"book": {"people": "1"}}, {"reqt": ["trainID"]}])
def test_a_train_that_arrives_too_late_fails(multiwoz, wish):
    info = {"departure": "cambridge", "destination": "london kings cross", "day": "monday", "arriveBy": "07:00"}
    later = {"Ref": "00000001", "Id": "TR2289"}  # the second train of the day
    verdict = rescored(
        multiwoz,
        played(multiwoz, {"train": {"info": info} | wish}),
        lambda act: [[*act[:3], later[act[2]]] if act[2] in later and act[0] != "Request" else act],
    )
    assert "arriveBy" in {slot for _, slot in faults(verdict)}


def test_the_user_takes_in_eight_acts():
    filler = [["reqmore", "general", "none", "none"]]
    for before, heard in ((7, True), (8, False)):
        talk = about({"bike": {"info": {"kind": "city"}, "reqt": ["price"]}})
        talk.reply(filler * before + talk.worded(["bike-Inform-price-1"]))
        assert talk.ended == talk.verdict()["success"] == heard


def assert_same_scores(outcome, dialogue):
    for name in ("success", "tp", "fp", "fn"):
        assert outcome[name] == dialogue[name], (name, dialogue)
    assert (outcome["success"] and not outcome["extra"]) == dialogue["concise_success"], dialogue


CASES = [
    ("town", {}),
    ("town", {"noise": 0.3, "user": "mixed"}),
    ("multiwoz", {}),
    ("multiwoz", {"mask": False}),
    ("multiwoz", {"noise": 0.3, "user": "mixed"}),
    ("multiwoz", {"protocol": "convlab2"}),
    ("sgd", {"noise": 0.1, "user": "mixed", "mask": False}),
]


def case(task, changes):
    settings = ActSettings.parse(
        {"protocol": "strict"} | changes | ({"data": shared(f"data/{task}")} if task != "town" else {})
    )
    return load_game(task, settings), settings


@pytest.mark.parametrize(("task", "changes"), CASES)
def test_engine_and_scorer_agree_on_random_policies(task, changes):
    """2,000 dialogues a case, and 12,000 under strict."""
    (game, settings), rng, successes = case(task, changes), np.random.default_rng(0), 0

    def babble(acts):
        return lambda obs, mask: mask & (rng.random(mask.shape) < acts / mask.sum(1, keepdims=True))

    for seed, system in enumerate(["random", babble(3), babble(12), "dump", "rule"]):
        outcomes, dialogues = play_goals(game, settings, system, game.goals("train")[400 * seed :], 400, seed, 400)
        for outcome, dialogue in zip(outcomes, dialogues, strict=True):
            assert_same_scores(outcome, dialogue)
        successes += outcomes["success"].sum()
    assert 100 < successes < 1900


@pytest.mark.parametrize(("task", "changes"), CASES)
def test_engine_and_scorer_agree_on_damaged_values(task, changes):
    (game, settings), rng, successes = case(task, changes), random.Random(0), 0
    for episode, goal in enumerate(game.goals("dev", 300)):
        talk = Conversation(game, settings, goal, episode)
        talk.user_moves()
        while not talk.ended:
            talk.reply(list(damaged(talk, rng)))
        assert_same_scores(talk.state.outcome, talk.transcript())
        successes += talk.state.outcome.success
    assert 30 < successes < 290


@pytest.mark.parametrize("user", STRICT.profiles)
def test_the_rule_system_serves_every_profile(world, user):
    assert evaluate("rule", split="dev", dialogues=300, user=user, **world).summary["success"] >= 0.99


def test_profiles_talk_differently():
    def said(user):
        return [turn["usr"] for d in evaluate("rule", dialogues=200, user=user).dialogues for turn in d["turns"]]

    terse, standard, talkative = said("terse"), said("standard"), said("talkative")
    assert max(sum(act[2] != "none" for act in turn) for turn in terse) == 1
    assert len(terse) > len(standard) > len(talkative)
    assert any(act[0] == "Alternative" for turn in said("fickle") for act in turn)
    assert evaluate("silent", user="impatient", dialogues=50).summary["turns"] < 10
    assert {dialogue["user"] for dialogue in evaluate("rule", user="mixed", dialogues=100).dialogues} == {
        *STRICT.profiles
    }


def test_noise_mishears_its_share_and_confirming_helps():
    turns = [turn for dialogue in evaluate("rule", noise=0.3, dialogues=400).dialogues for turn in dialogue["turns"]]
    acts = [row for turn in turns for row in zip(turn["usr"], turn["understood"], turn["confidence"], strict=True)]
    right, wrong = (
        [sure for said, heard, sure in acts if said[2] != "none" and (said == heard) == same] for same in (1, 0)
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


def test_success_is_paid_once_at_the_end():
    for dialogue in evaluate("dump", dialogues=200, act_cost=0, fact_cost=0).dialogues:
        rewards = [turn["reward"] for turn in dialogue["turns"]]
        assert rewards == [0] * (len(rewards) - 1) + [dialogue["success"]]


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
    talk.reply([])
    talk.reply([*talk.worded(["Booking-Book-Ref-1"]), ["Book", "Booking", "day", "friday"]])
    assert talk.verdict()["success"] and talk.state.outcome.success
