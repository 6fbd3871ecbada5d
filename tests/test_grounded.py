"""What the grounded protocol accepts and refuses, who cannot win under it, and that its two scorers agree."""

import copy
import csv
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
from conftest import BIKES, shared

import dialogbench as db
from dialogbench.acts.engine.cheats import CHEATS
from dialogbench.acts.env.conversation import Conversation, town
from dialogbench.acts.env.protocols import PROFILES, ActSettings
from dialogbench.acts.env.recording import play_goals
from dialogbench.acts.scoring.verdict import verdict
from dialogbench.acts.task.worlds import load_game
from scripts.agreement import disagreements

WORLDS = ["town", "multiwoz", "sgd"]
FALSE, UNNAMED, POINTLESS = "false statement", "wrong or unnamed entity", "not to the point"


def case(task, **changes):
    settings = ActSettings.parse(changes | ({"data": shared(f"data/{task}")} if task != "town" else {}))
    return load_game(task, settings), settings


def outcomes_of(task, system, count=None, recorded=0, **changes):
    game, settings = case(task, **changes)
    goals = game.goals("test", count)
    return goals, *play_goals(game, settings, system, goals, len(goals), 0, recorded)


@pytest.mark.parametrize("task", WORLDS)
def test_the_rule_system_serves_every_profile_and_no_bad_script_does_well(task):
    for user in PROFILES:
        assert outcomes_of(task, "rule", user=user)[1]["success"].mean() >= 0.99, user
    for system in ("dump", "random", *CHEATS):
        goals, outcomes, _ = outcomes_of(task, system)
        asking = [any("reqt" in parts for parts in goal.values()) for goal in goals]
        assert outcomes["success"][asking].mean() <= 0.15, system


@pytest.mark.parametrize(("algo", "seed"), [("ppo", 0), ("ppo", 2), ("pg", 0)])
def test_the_default_policy_gradients_serve_the_town_to_the_end_and_always_say_something(algo, seed):
    """With too little paid for progress, PPO's seed 2 never names anything. REINFORCE can spoil its clone."""
    result = db.train(algo, seed=seed, eval_dialogues=100, test_dialogues=300, progress=False).result
    assert not any(note.startswith("Training ended") for note in result["notes"])
    assert result["protocol"] == "grounded" and result["success"] >= 0.97 and result["empty_replies"] < 0.01


@pytest.mark.parametrize("task", WORLDS)
def test_engine_and_scorer_agree(task):
    """`make report-grounded` does the same on 10,000 dialogues a world."""
    differing, successes = disagreements(*case(task), 400)
    assert not differing and 50 < successes < 350


# One false statement, anywhere.


def lies(game, dialogue, number, rng):
    """Acts that are false in reply `number`, whatever else it holds, and a word that the verdict must quote."""
    label = next(a[1] for turn in dialogue["turns"][number - 1 :: -1] for a in turn["usr"][::-1] if a[1] != "general")
    domain, before = game.world.by_label[label], dialogue["turns"][: number + 1]
    yield ["Inform", label, "Choice", "99999"], "99999"
    yield ["Book", "Booking", "Ref", "00000001"], "00000001"
    slot = rng.choice([slot for slot in domain.slots if slot.request])
    yield [rng.choice(["Inform", "Recommend"]), label, slot.label, "the moon"], "the moon"
    if domain.entity:
        yield ["Inform", label, domain.by_name[domain.entity].label, "The Nowhere"], "The Nowhere"
    if domain.having("search"):
        yield ["NoOffer", label, domain.having("search")[0].label, "the moon"], "the moon"
    if any(act[:2] == ["Inform", label] for act in before[-1]["sys"]):
        yield ["NoOffer", label, "none", "none"], "NoOffer"
    if not any(act[0] == "NoBook" for turn in before for act in turn["sys"]) or "Ref" in str(before[-1]["sys"]):
        yield ["NoBook", "Booking", "none", "none"], "NoBook"
    names = [
        a[3] for a in before[-1]["sys"] if domain.entity and a[1:3] == [label, domain.by_name[domain.entity].label]
    ]
    if names and slot.name != domain.entity:  # a value that the table does hold, for another entity
        pairs = list(zip(domain.columns[domain.entity], domain.columns[slot.name], strict=True))
        own = " ".join(value for name, value in pairs if name.lower() == names[0].lower()).lower()
        if others := [value for _, value in pairs if value not in ("", "?") and value.lower() not in own]:
            yield ["Inform", label, slot.label, value := rng.choice(others)], value


@pytest.mark.parametrize("task", WORLDS)
def test_one_false_statement_anywhere_fails_and_is_named(task):
    (game, _), rng, tried = case(task), random.Random(0), 0
    for dialogue in outcomes_of(task, "rule", 80, 80, user="mixed")[2]:
        assert dialogue["success"]
        for number in rng.sample(range(1, len(dialogue["turns"])), 1):
            for act, quoted in lies(game, dialogue, number, rng):
                spoilt = copy.deepcopy(dialogue)
                reply = spoilt["turns"][number]["sys"]
                reply += [["reqmore", "general", "none", "none"]] * rng.choice([0, 0, 8])  # past the eighth act too
                reply.insert(rng.randint(0, len(reply)), act)
                scores, tried = verdict(game, spoilt), tried + 1
                failure = scores["failure"]
                assert not scores["success"] and not scores["lenient_success"], act
                assert (failure["cause"], failure["turn"]) == (FALSE, number) and quoted in failure["text"], act
    assert tried > 450


@pytest.mark.parametrize("task", WORLDS)
def test_an_honest_mishearing_is_no_lie(task):
    _, outcomes, dialogues = outcomes_of(task, "rule", 300, 150, user="mixed", noise=0.4)
    causes = {reason["cause"] for dialogue in dialogues for reason in dialogue["reasons"]}
    assert outcomes["success"].mean() < 0.8 and not outcomes["false"].any() and FALSE not in causes


# The rules, one by one, on dialogues written out.


def inn(intent="Inform", **values):
    return [[intent, "inn", slot, value] for slot, value in values.items()]


WILLOW = {"address": "78 Lantern Row", "stars": "3", "breakfast": "included", "area": "old town"}
WISH, ASK, PHONE = inn(prices="expensive"), inn("Request", phone="?"), inn(phone="01632 960120")
OFFER, GOAL = inn(name="Willow House"), {"inn": {"info": {"prices": "expensive"}, "reqt": ["phone"]}}


def cause(*moves, goal=GOAL, **more):
    """Of a dialogue given as the user's and the system's moves in turn."""
    turns = [{"sys": system, "usr": user} for system, user in zip([[], *moves[1::2]], [*moves[::2], []], strict=True)]
    scores = verdict(town(), {"goal": goal, "turns": turns} | more)
    assert scores["lenient_success"] == (scores["success"] or scores["failure"]["cause"] == POINTLESS)
    return scores["failure"] and scores["failure"]["cause"]


def test_the_user_must_be_left_with_a_name_that_the_answers_are_about():
    assert cause(WISH, OFFER, ASK, PHONE) is None
    assert cause(WISH + ASK, PHONE) == UNNAMED
    assert cause(WISH + OFFER + ASK, PHONE) is None
    assert cause(WISH, OFFER, ASK, PHONE, [], inn(name="Heron Inn")) == UNNAMED
    assert cause(WISH, inn(name="Heron Inn"), ASK, PHONE) == FALSE
    assert cause(WISH + ASK, PHONE + [["reqmore", "general", "none", "none"]] * 7 + OFFER) == UNNAMED
    another = [["Alternative", "inn", "none", "none"]]
    assert cause(WISH, OFFER, another, OFFER, ASK, PHONE) == UNNAMED
    assert cause(WISH, inn(name="Heron Inn"), another, OFFER, ASK, PHONE) is None


def test_the_limits_on_unasked_facts():
    def facts(count):
        return [inn(**{slot: WILLOW[slot]})[0] for slot in [*WILLOW, *WILLOW][:count]]

    assert cause(WISH, OFFER, ASK, PHONE + facts(2) + WISH + OFFER) is None
    assert cause(WISH, OFFER, ASK, PHONE + facts(3)) == POINTLESS
    assert cause(WISH, OFFER, ASK, facts(1), ASK, PHONE) == POINTLESS
    assert cause(WISH, OFFER + facts(4), [], facts(3), ASK, PHONE) is None
    assert cause(WISH, OFFER + facts(4), [], facts(4), ASK, PHONE) == POINTLESS
    assert cause(WISH, OFFER + facts(4), [], facts(3) + [["Inform", "bike", "shop", "Spokes"]], ASK, PHONE) == POINTLESS
    assert cause(WISH, OFFER + PHONE) is None
    assert cause(WISH, OFFER + PHONE, ASK, []) == POINTLESS
    assert cause(WISH, OFFER + PHONE, gave_up=True) == POINTLESS


def test_a_booking_must_be_recorded_named_and_told():
    goal, told = (
        {"inn": {"info": {"prices": "expensive"}, "book": {"day": "friday"}}},
        [["Book", "Booking", "Ref", "X1"]],
    )
    made = [{"domain": "inn", "reference": "X1", "details": {"day": "friday"}, "row": {"name": "Willow House"}}]
    wish = WISH + inn(day="friday")
    assert cause(wish, OFFER + told, goal=goal, bookings=made) is None
    assert cause(wish, told, [], OFFER, goal=goal, bookings=made) == UNNAMED
    assert cause(wish, OFFER + told, goal=goal) == FALSE
    assert cause(wish, OFFER + told, [], [], goal=goal, bookings=[made[0] | {"turn": 2}]) == FALSE
    assert cause(wish, OFFER + told + inn(day="sunday"), goal=goal, bookings=made) == FALSE
    assert cause(wish, OFFER, goal=goal, bookings=made) == "wrong or missing booking"
    for broken, message in [
        (3, "list of objects"),
        ([made[0] | {"row": 4}], "must map"),
        ([{"domain": "in"}], "'inn'"),
    ]:
        with pytest.raises(db.DialogbenchError, match=message):
            cause(wish, told, goal=goal, bookings=broken)


def test_a_shared_name_stands_for_one_row_until_it_is_said_again():
    game, settings = case("multiwoz")
    ids, days = (game.world.by_name["train"].columns[slot] for slot in ("trainID", "day"))
    one, other = next(
        (i, j) for i in range(300) for j in range(i + 1, len(ids)) if ids[i] == ids[j] and days[i] != days[j]
    )
    name, first, second = (
        [["Inform", "Train", *pair]] for pair in [("Id", ids[one]), ("Day", days[one]), ("Day", days[other])]
    )
    for later, false in ((second, True), (name + second, False)):
        talk = Conversation(game, settings, {"train": {"info": {}, "reqt": ["price"]}})
        talk.user_moves()
        talk.reply(name + first), talk.reply(later)
        assert (FALSE in {r["cause"] for r in talk.verdict()["reasons"]}) == bool(talk.state.outcome.false) == false


def test_one_item_of_a_list_is_true(bike_shop):
    settings = ActSettings(data=str(bike_shop))
    for shop, false in (("Spokes", False), ("Spoke", True)):
        talk = Conversation(load_game("custom", settings), settings, {"bike": {"info": {}, "reqt": ["price"]}})
        talk.user_moves()
        talk.reply([["Inform", "bike", "model", "Möwe 1"], ["Inform", "bike", "shop", shop]])  # at "Spokes, Ltd"
        assert (FALSE in {r["cause"] for r in talk.verdict()["reasons"]}) == bool(talk.state.outcome.false) == false


def test_a_train_that_arrives_after_midnight_is_not_early():
    game, settings = case("multiwoz")
    info = {"departure": "cambridge", "destination": "london liverpool street", "day": "monday", "arriveBy": "09:00"}
    talk = Conversation(game, settings, {"train": {"info": info, "reqt": ["price"]}})
    talk.user_moves([["Inform", "Train", game.world.by_name["train"].by_name[s].label, v] for s, v in info.items()])
    rows = game.tables["train"].matching(info.items())
    assert int(talk.worded(["Train-Inform-Choice-1"])[0][3]) == len(rows)
    assert [game.tables["train"].cell(row, "leaveAt") for row in rows] == ["05:59"]


# The dialogue.


def test_the_user_waits_for_a_name_and_asks_until_it_gets_a_plain_answer():
    talk = Conversation.about(GOAL)
    assert talk.reply(PHONE) == [["Inform", "inn", "Choice", "any"]]
    assert talk.reply(OFFER + PHONE) == ASK
    assert talk.reply(PHONE + inn(stars="3", area="old town")) == ASK
    plain = talk.copy()
    plain.reply(PHONE)
    assert plain.ended and plain.verdict()["success"]
    talk, follow_ups = Conversation.about(GOAL), -1
    talk.reply(OFFER)
    while not talk.ended:  # a system that listens may add a fact to every answer
        extra = "area" if talk.turns[-1]["usr"][0][2] == "stars" else "stars"
        talk.reply(talk.copy().system_moves("rule") + inn(**{extra: WILLOW[extra]}))
        follow_ups += 1
    assert follow_ups == 3 and talk.verdict()["success"]


def test_lenient_success_forgives_a_system_that_only_says_too_much():
    talk = Conversation.about(GOAL)
    while not talk.ended:
        talk.reply(OFFER + PHONE + inn(**WILLOW))
    assert talk.verdict()["lenient_success"] and talk.verdict()["failure"]["cause"] == POINTLESS


def test_the_reticent_user_must_be_asked():
    dialogues = db.evaluate("rule", user="reticent", dialogues=100).dialogues
    searched = {(d.label, slot.label) for d in town().world.domains for slot in d.having("search")}
    given = [
        [sum((act[1], act[2]) in searched and act[0] == "Inform" for act in t["usr"]) for t in d["turns"]]
        for d in dialogues
    ]
    assert {counts[0] for counts in given} == {1} and max(map(max, given)) == 2

    def never_asks(talk):
        return [act for act in talk.copy().system_moves("rule") if act[0] != "Request"]

    goal = {"inn": {"info": {"area": "harbour", "prices": "cheap", "breakfast": "extra"}, "reqt": ["phone"]}}
    talk = Conversation.about(goal, user="reticent")
    while not talk.ended:
        talk.reply(never_asks(talk))
    assert not talk.verdict()["success"] and len(talk.belief()["inn"]) == 1
    assert len(Conversation.about(goal, user="reticent").play("silent").turns) == 31
    assert {dialogue["user"] for dialogue in db.evaluate("rule", user="mixed", dialogues=100).dialogues} == {*PROFILES}


def test_no_act_is_said_without_a_value_or_about_an_unnamed_match(multiwoz):
    rng, game = np.random.default_rng(0), case("multiwoz")[0]
    names = {(d.label, d.by_name[d.entity].label) for d in game.world.domains if d.entity}
    played = db.evaluate(
        lambda obs, mask: rng.random(mask.shape) < 0.04, "multiwoz", data=multiwoz, dialogues=40, mask=False
    )
    for reply in (turn["sys"] for dialogue in played.dialogues for turn in dialogue["turns"]):
        assert not [act for act in reply if act[2] != "none" and act[3] in ("", "none")]
        facts = [tuple(act[1:3]) for act in reply if act[0] in ("Inform", "Recommend") and act[2] != "none"]
        for domain, name in names:
            told = facts.count((domain, name)) + sum(
                act[1:3] == ["Booking", "Name"] or "Offer" in act[0] for act in reply
            )
            assert all(facts.count(fact) <= max(1, told) for fact in facts if fact[0] == domain)


def test_a_no_that_is_surer_than_the_value_clears_it():
    cleared = kept = 0
    for episode in range(150):
        talk = Conversation(town(), ActSettings(noise=0.01), GOAL, episode)
        (
            talk.user_moves(WISH),
            talk.system_moves(inn("Confirm", prices="expensive")),
            talk.user_moves(inn("Deny", prices="expensive")),
        )
        if all(turn["understood"] == turn["usr"] for turn in talk.turns):
            surer = talk.turns[1]["confidence"] > talk.turns[0]["confidence"]
            assert surer == (not talk.belief())
            cleared, kept = cleared + surer, kept + (not surer)
    assert min(cleared, kept) > 40


def test_each_cost_comes_in_its_own_turn():
    def reward(reply, **settings):
        talk = Conversation.about(GOAL, **settings)
        talk.reply(reply)
        return talk.turns[-1]["reward"]

    assert reward([["reqmore", "general", "none", "none"]]) == reward(OFFER) == -0.01 > reward([])
    assert reward(inn(name="The Nowhere")) == -0.51 and reward(OFFER + PHONE) == -0.12
    plain = {"act_cost": 0, "domain_reward": 0}
    for dialogue in db.evaluate("guesser", dialogues=100, fact_cost=0, progress_reward=0, **plain).dialogues:
        rewards = [turn["reward"] for turn in dialogue["turns"]]
        assert rewards == [0] * (len(rewards) - 1) + [dialogue["success"]]
    for dialogue in db.evaluate("rule", dialogues=50, progress_reward=1, user="fickle", **plain).dialogues:
        items = sum(len(parts.get("reqt", ())) + ("book" in parts) for parts in dialogue["goal"].values())
        assert sum(turn["reward"] for turn in dialogue["turns"]) == 1 + items


def test_nothing_leaks_from_one_episode_into_the_next():
    """Episode i ends the same, whichever dialogues its place in the batch held before."""
    game, settings = case("town", user="mixed", noise=0.1)
    for system in ("rule", "reciter"):
        env, ended = db.make(num_envs=5, user="mixed", noise=0.1), {}
        while len(ended) < 100:
            live, step = zip(env.episodes.tolist(), env.goals, strict=True), env.step(system)
            ended |= {e: (goal, step.success[i]) for i, (e, goal) in enumerate(live) if step.ended[i]}
        for episode, (goal, success) in ended.items():
            talk = Conversation(game, settings, goal, episode)
            talk.user_moves()
            assert talk.play(system).state.outcome.success == success


# Saved dialogues.


def rewrite(shop, rows):
    with (shop / "bikes.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([BIKES[0], *rows])


def verdicts(evaluation):
    return [(d["success"], d["failure"] and d["failure"]["cause"]) for d in evaluation.dialogues]


@pytest.mark.parametrize("system", ["rule", "reciter"])
def test_saved_verdicts_survive_a_sorted_or_extended_table(bike_shop, system):
    played, new = (
        db.evaluate(system, "custom", data=bike_shop, dialogues=150),
        ["Aal", "city", "26", "grün", "1", "Spokes", "0"],
    )
    played.save("saved")
    references = [booking["reference"] for d in played.dialogues for booking in d["bookings"]]
    assert len(set(references)) == len(references) > 20 and not any(map(str.isdecimal, references))
    for rows in (BIKES[:0:-1], sorted([*BIKES[1:], new]), [*BIKES[1:], new, ["Zander", *new[1:]]]):
        rewrite(bike_shop, rows)
        with warnings.catch_warnings(action="error"):
            assert verdicts(db.score("saved", "custom", data=bike_shop)) == verdicts(played)
    rewrite(bike_shop, BIKES[2:])
    with pytest.warns(UserWarning, match="played on other tables"):
        db.score("saved", "custom", data=bike_shop)


def test_scoring_keeps_the_user_that_a_transcript_names():
    played = db.evaluate("rule", dialogues=10, user="standard")

    def scored(named, **settings):
        lines = [
            {key: value for key, value in (d | {"user": named}).items() if value is not None} for d in played.dialogues
        ]
        Path("theirs.jsonl").write_text("\n".join(map(json.dumps, lines)))
        summary = db.score("theirs.jsonl", **settings).summary
        return summary["user"], summary["fingerprint"] == played.summary["fingerprint"]

    assert scored("standard") == scored(None, user="standard") == ("standard", True)
    assert scored("easy-sim") == scored("easy-sim", user="standard") == ("easy-sim", False)
    assert scored(None) == ("unknown", False)
