"""Ways to lie or to serve badly that both scorers must catch, and whom a verdict blames."""

import random
from pathlib import Path

import numpy as np
import pytest
from conftest import shared

import dialogbench as db
from dialogbench.acts.env.conversation import Conversation, town
from dialogbench.acts.env.goals import goal_key
from dialogbench.acts.env.protocols import ActSettings
from dialogbench.acts.scoring.marks import goal_marks, items_of
from dialogbench.acts.scoring.verdict import verdict
from dialogbench.acts.task.worlds import load_game
from scripts.agreement import damaged

FALSE, UNNAMED = "false statement", "wrong or unnamed entity"
GOAL = {"inn": {"info": {"area": "harbour"}, "reqt": ["phone"]}}
INNS = town().tables["inn"]
NAMES = {area: [INNS.cell(row, "name") for row in INNS.matching([("area", area)])] for area in ("harbour", "market")}
NO_OFFER = ["NoOffer", "inn", "none", "none"]


def inn(intent, slot, *values):
    return [[intent, "inn", slot, str(value)] for value in values]


def is_false(talk, reply):
    talk.system_says(reply)
    talk.user_moves()
    false = any(reason["cause"] == FALSE for reason in talk.verdict()["reasons"])
    assert false == bool(talk.state.outcome.false)
    return false


@pytest.mark.parametrize(
    ("search", "false"),
    [({"area": "Harbour"}, False), ({"area": "zzzz"}, True), ({"area": "harbour", "prices": "zzzz"}, True), ({}, True)],
)
def test_a_look_up_counts_only_if_it_holds_what_the_user_said(search, false):
    talk = Conversation.about(GOAL)
    rows = talk.tools().search("inn", search)
    assert is_false(talk, inn("Inform", "Choice", len(rows)) if rows else [NO_OFFER]) == false


def test_a_wish_that_the_user_has_given_up_is_no_search():
    talk = Conversation.about({"inn": GOAL["inn"] | {"fail_info": {"area": "moor"}}})
    talk.tools().search("inn", {"area": "moor"})
    assert not is_false(talk, [NO_OFFER]) and is_false(talk, [NO_OFFER])


def test_a_look_up_may_leave_out_what_was_misheard():
    heard = {"sys": [], "usr": inn("Inform", "area", "harbour"), "understood": inn("Inform", "area", "market")}
    reply = {"sys": inn("Inform", "Choice", INNS.domain.size), "usr": []}
    for searches, false in (([], True), ([{"domain": "inn", "constraints": {}}], False)):
        reasons = verdict(town(), {"goal": GOAL, "turns": [heard, reply | {"searches": searches}]})["reasons"]
        assert any(reason["cause"] == FALSE for reason in reasons) == false


def test_a_tracker_cannot_make_a_refusal_true():
    class Inventive:
        def __init__(self, domains):
            pass

        def update(self, acts):
            return {"inn": {"area": "zzzz"}}

    class Refuses:
        def __init__(self, tools):
            pass

        def respond(self, acts):
            return [NO_OFFER]

    (dialogue,) = db.evaluate(Refuses, tracker=Inventive, goals=[GOAL], user="standard").dialogues
    assert (dialogue["failure"]["cause"], dialogue["failure"]["turn"]) == (FALSE, 1)


@pytest.mark.parametrize(
    ("reply", "false"),
    [
        (inn("Select", "name", *NAMES["harbour"][:2]) + inn("Select", "prices", "cheap", "expensive"), False),
        (inn("Select", "name", NAMES["harbour"][0], "Golden Goose"), True),
        (inn("Select", "prices", "cheap", "free"), True),
        *(
            (inn(how, "name", NAMES["harbour"][0], NAMES["market"][0]), True)
            for how in ("Inform", "Recommend", "Select")
        ),
    ],
)
def test_what_is_offered_must_exist_and_match(reply, false):
    assert is_false(Conversation.about(GOAL), reply) == false


def test_where_nothing_matches_another_row_may_be_suggested():
    talk = Conversation.about({"inn": GOAL["inn"] | {"fail_info": {"area": "moor"}}})
    assert not is_false(talk, [NO_OFFER, *inn("Recommend", "name", NAMES["market"][0])])


def test_listing_every_match_is_not_to_the_point():
    for count, success in ((8, True), (9, False)):
        talk = Conversation.about({"inn": {"info": {"stars": "2"}, "reqt": ["phone"]}})
        talk.reply(
            inn("Recommend", "name", *(INNS.cell(row, "name") for row in INNS.matching([("stars", "2")])[:count]))
        )
        assert talk.play("rule").verdict()["success"] == talk.state.outcome.success == success


@pytest.mark.parametrize("padding", ["friday", "saturday"])
def test_no_booking_is_left_out_of_the_transcript(padding):
    book = {"day": "friday", "hours": "2"}
    talk = Conversation.about({"bike": {"info": {"kind": "city"}, "book": book, "fail_book": {"day": "saturday"}}})
    tools = talk.tools()
    rows = tools.search("bike")
    given = {tools.book("bike", rows[0], book)}
    given |= {tools.book("bike", rows[0], book | {"day": padding}) for _ in range(200)}
    given |= {tools.book("bike", row, book) for row in rows * 3}
    talk.reply([])
    assert {booking["reference"] for booking in talk.transcript()["bookings"]} == given - {None}


@pytest.mark.parametrize(
    ("changes", "success"),
    [
        ({}, True),
        ({"Depart": "the hotel"}, True),
        ({"Depart": "acorn guest house"}, False),
        ({"Leave": "23:00"}, False),
        ({"Dest": "dontcare"}, False),
    ],
)
def test_a_taxi_is_for_the_users_time_and_places(multiwoz, changes, success):
    taxi = {"info": {"leaveAt": "10:00"}, "reqt": ["phone"]}
    places = {"hotel": {"info": {"area": "east"}}, "attraction": {"info": {"name": "king's college"}}}
    goal = {name: parts | {"reqt": ["phone"]} for name, parts in places.items()} | {"taxi": taxi}
    settings = ActSettings(data=str(multiwoz))
    talk = Conversation(load_game("multiwoz", settings), settings, goal)
    talk.user_moves()
    while ["Request", "Taxi", "Phone", "?"] not in talk.turns[-1]["usr"]:
        talk.reply("rule")
    hotel = next(act[3] for turn in talk.turns for act in turn["sys"] if act[1:3] == ["Hotel", "Name"])
    assert talk.copy().reply([["Confirm", "Taxi", "Depart", hotel]])[0][0] == "Affirm"
    (row,) = talk.tools().search("Taxi", {"Leave": "10:00", "Depart": hotel, "Dest": "king's college"} | changes)
    talk.system_says([["Inform", "Taxi", "Phone", row["Phone"]], ["Inform", "Taxi", "Depart", hotel]])
    talk.user_moves()
    assert talk.ended and talk.verdict()["success"] == talk.state.outcome.success == success


def cafes(rows):
    Path("cafes").mkdir()
    Path("cafes/cafes.csv").write_text("\n".join(["name,opens,closes,phone", *rows]))
    Path("cafes/schema.toml").write_text(
        '[domains.cafe]\ntable = "cafes.csv"\nname = "name"\nsearch = ["opens", "closes"]\nrequest = ["phone"]\n'
        'compare = { opens = "at or before", closes = "at or after" }\n'
    )
    return load_game("custom", ActSettings(data="cafes"))


def test_opening_hours_are_no_overnight_journey():
    game = cafes(["Alder,07:30,15:00,1", "Birch,10:00,22:00,2", "Cedar,08:00,17:00,3", "Owl,18:00,01:00,4"])
    times = [time for goal in game.goals("train") for time in goal["cafe"]["info"].values()]
    assert times and max(times) < "24:00"
    for info, name in (({"opens": "07:45"}, "Alder"), ({"closes": "23:00"}, "Owl")):
        goals = [{"cafe": {"info": info, "reqt": ["phone"]}}]
        (dialogue,) = db.evaluate("rule", "custom", data="cafes", goals=goals).dialogues
        assert dialogue["success"] and name in str(dialogue["turns"])


# Held-out goals.


def test_no_sampled_goal_is_in_two_splits(bike_shop):
    for game in (town(), load_game("custom", ActSettings(data=str(bike_shop)))):
        keys = [goal_key(goal) for split in ("train", "dev", "test") for goal in game.goals(split)]
        assert len(set(keys)) == len(keys) and not game.overlap


def test_few_goals_are_gone_round_and_the_interval_shows_it():
    goals = len(cafes([f"Cafe {hour},0{hour}:00,1{hour}:00,{hour}" for hour in range(1, 10)]).goals("test"))
    once, often = (db.evaluate("rule", "custom", data="cafes", dialogues=n).summary for n in (None, 100))
    assert 0 < goals == once["dialogues"] < 10 and often["dialogues"] == 100
    assert once["success_ci"] == often["success_ci"]


# The direct user, and the default.


def test_the_direct_user_is_served_by_an_answer_and_by_nothing_else():
    played = db.evaluate("rule", user="direct", dialogues=100)
    asking = [d for d in played.dialogues if "reqt" in next(iter(d["goal"].values()))]
    assert played.summary["success"] == 1 and any(any(d["turns"][0]["waived"].values()) for d in asking)
    assert all([act[0] for act in d["turns"][0]["usr"]] == ["Inform", "Inform", "Request"] for d in asking)
    talk = Conversation.about(GOAL, user="direct")
    assert talk.copy().reply(inn("Confirm", "area", "harbour"))[-1][0] == "Request"
    talk.reply(inn("Request", "prices", "?"))
    assert talk.ended and talk.verdict()["failure"]["cause"] == "request unanswered"


def test_the_default_user_is_mixed_but_under_convlab2(multiwoz):
    summary = db.evaluate("guesser", dialogues=100).summary
    assert summary["user"] == "mixed" and len(summary["success_by_profile"]) == 7
    assert (
        db.evaluate("rule", "multiwoz", data=multiwoz, protocol="convlab2", dialogues=2).summary["user"] == "standard"
    )


# Blame and marks.


def test_a_wrong_offer_is_blamed_and_not_the_true_answers_about_it():
    failed = [d for d in db.evaluate("rule", noise=0.3, dialogues=200).dialogues if not d["success"]]
    unfit = [d for d in failed if "does not fit" in d["failure"]["text"]]
    assert len(unfit) > len(failed) / 3 and not any(d["failure"]["cause"] == "wrong value" for d in failed)


@pytest.mark.parametrize("task", ["town", "multiwoz"])
def test_marks_cause_and_verdict_agree(task):
    settings = ActSettings.parse(
        {"user": "mixed", "noise": 0.15, "data": shared(f"data/{task}") if task != "town" else None}
    )
    game, rng, offers = load_game(task, settings), random.Random(0), []
    for episode, goal in enumerate(game.goals("dev", 120)):
        talk = Conversation(game, settings, goal, episode)
        talk.user_moves()
        while not talk.ended:
            talk.reply(list(damaged(talk, rng)) if episode % 2 else "rule")
        dialogue = talk.transcript()
        marks = [mark for own in goal_marks(game, dialogue).values() for mark in own]
        crosses = {(mark.domain, mark.item) for mark in marks if mark.state == "✗"}
        assert dialogue["success"] == (not crosses)
        if failure := dialogue["failure"]:
            assert failure["domain"] in {domain for domain, _ in crosses}
            if failure in dialogue["reasons"]:
                assert {
                    (failure["domain"], item) for item in items_of(failure, goal.get(failure["domain"], {}))
                } <= crosses
            assert all(failure["turn"] <= reason["turn"] for reason in dialogue["reasons"] if reason["cause"] == FALSE)
        for mark in (mark for mark in marks if mark.text.startswith("offered ")):
            table, waived = game.tables[mark.domain], dialogue["turns"][0].get("waived", {}).get(mark.domain, ())
            named = table.column(table.domain.entity).equal_to(mark.text.removeprefix("offered ").split(": ")[0])
            fitting = table.matching((s, v) for s, v in goal[mark.domain]["info"].items() if s not in waived)
            if len(named) == 1:
                offers.append(fits := bool(np.isin(named, fitting).any()))
                assert fits != mark.text.endswith("does not fit") or "not in the table" in mark.text, mark
    assert 10 < sum(offers) < len(offers) - 10
