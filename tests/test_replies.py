"""The reader of systems' replies. The replies here are model-written."""

import json
from pathlib import Path

import pytest
from conftest import shared
from hypothesis import given, settings
from hypothesis import strategies as st

import dialogbench as db
from dialogbench.acts.env.conversation import town
from dialogbench.acts.task.channels import reply_reader_of
from dialogbench.runs.task import build_task
from scripts.reading_replies import human_replies, venue_values

WISH = {"sys": [], "usr": [["Inform", "inn", "prices", "expensive"]]}


def read(text, asked="", usr=(), taken="Willow House"):
    """After Willow House was offered. Acts come as `intent slot value`, without the word Inform."""
    usr = [*usr, *[["Request", "inn", asked, "?"]] * bool(asked)] or [["Inform", "inn", "Choice", "any"]]
    turns = [WISH, {"sys": [["Inform", "inn", "name", taken]] * bool(taken), "usr": usr}]
    acts = [act for act in reply_reader_of(town().world).read(text, turns) if act[1] != "general"]
    assert all(map(town().layout.knows, acts))
    return [
        " ".join(part for part in (intent, slot, value) if part not in ("Inform", "none", "?"))
        for intent, _, slot, value in acts
    ]


@pytest.mark.parametrize(
    ("asked", "text", "acts"),
    [
        ("phone", "Sure! You can reach them at **01632-960-120**.", ["phone 01632 960120"]),
        ("phone", "It's +44 1632 960120", ["phone 01632 960120"]),
        ("phone", "Call 01632 960121.", ["phone 01632 960121"]),
        ("phone", "Call 01632 9601200.", ["phone 01632 9601200"]),
        ("phone", "It is 01632 960120 or 01632 960061.", ["phone 01632 960120", "phone 01632 960061"]),
        ("phone", "Their number isn't 01632 960120.", []),
        ("phone", "The phone number is not 01632 960120.", []),
        ("address", "The address is not 78 Lantern Row.", []),
        ("phone", "01632 960120 is not the right number.", []),
        ("phone", "No problem, the number is 01632 960120.", ["phone 01632 960120"]),
        ("phone", "I'm sorry, I don't have the phone number.", []),
        ("address", "It's located at 78 Lantern Row, in the Old Town.", ["address 78 Lantern Row", "area old town"]),
        ("address", "Address: 12 Moon Crescent", ["address 12 Moon Crescent"]),
        ("stars", "Three.", ["stars 3"]),
        ("stars", "Willow House is a 4-star inn.", ["name Willow House", "stars 4"]),
        ("stars", "One moment, I will check.", []),
        ("breakfast", "Yes, breakfast is included.", ["breakfast included"]),
        ("breakfast", "Breakfast is not included.", []),
        ("area", "It is in the old town, not by the harbour.", ["area old town"]),
        ("", "There are cheap ones by the harbour too.", []),
        ("", "Unlike Starling Inn, Willow House is expensive.", ["name Willow House", "prices expensive"]),
        (
            "",
            "Which area do you prefer? Harbour or market?",
            ["Request area", "Select area harbour", "Select area market"],
        ),
        ("", "To book I still need:\n1. The day\n2. The number of people", ["Request day", "Request people"]),
        ("", "How long will you be staying", ["Request nights"]),
        ("", "Just to confirm, you want an expensive one?", ["Confirm prices expensive"]),
        ("", "Unfortunately I couldn't find any expensive inns.", ["NoOffer prices expensive"]),
        ("", "I have no other inns to offer.", []),
        ("", "Sorry, it is fully booked that day.", ["NoBook"]),
        ("", "I can't book it until I know the day.", []),
        ("", "Your room has been reserved.", ["Book"]),
        ("", "Once it is booked, you will get a reference.", []),
        (
            "",
            "Booked for 2 people on Friday. Ref: `AB12CD34`",
            ["Book Ref AB12CD34", "Book people 2", "Book day friday"],
        ),
        ("", "I found 99 inns.", ["Choice 99"]),
    ],
)
def test_a_reply_is_read_as_a_person_would_take_it(asked, text, acts):
    assert read(text, asked) == acts


@pytest.mark.parametrize(
    "listing",
    [
        "1. **{a}**\n   - Stars: {x}\n   - Phone: {p}\n\n2. **{b}**\n   - Stars: {y}\n   - Phone: {q}",
        "### {a}\n{x} stars. Phone: {p}\n### {b}\n{y} stars. Phone: {q}",
        "| Name | Stars | Phone |\n|---|---|---|\n| {a} | {x} | {p} |\n| {b} | {y} | {q} |",
        "| | {a} | {b} |\n|---|---|---|\n| Stars | {x} | {y} |\n| Phone | {p} | {q} |",
        "{a} has {x} stars and its number is {p}, while {b} has {y} stars and its number is {q}.",
        '[{{"name": "{a}", "stars": {x}, "phone": "{p}"}},\n {{"name": "{b}", "stars": {y}, "phone": "{q}"}}]',
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_each_value_stays_with_its_own_entity_also_when_that_makes_it_false(listing, swapped):
    first, second = (town().tables["inn"].content(row) for row in (0, 1))
    p, q = [first["phone"], second["phone"]][:: -1 if swapped else 1]
    text = listing.format(a=first["name"], b=second["name"], x=first["stars"], y=second["stars"], p=p, q=q)
    told = [
        (f"name {row['name']}", f"stars {row['stars']}", f"phone {phone}") for row, phone in ((first, p), (second, q))
    ]
    assert read(text, taken="") == [*told[0], *told[1]]


def test_a_gap_in_a_list_does_not_move_a_fact_to_another_name():
    assert read("- Starling Inn\n- Willow House, 3 stars", taken="") == ["name Starling Inn", "name Willow House"]


def test_the_user_takes_the_new_offer_after_turning_one_down():
    another = [["Alternative", "inn", "none", "none"]]
    assert read("Willow House was one, and so is Starling Inn.", usr=another)[0] == "name Starling Inn"


PIECES = ["Willow House", "not", "is", "phone", "01632 960120", "3", "stars", "|", "\n", "- ", "?", ".", ":"]
PIECES += ["reference", "£5", "booked", "7:30 pm", "one", "F960", "8 crowns"]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.text(max_size=80) | st.lists(st.sampled_from(PIECES), max_size=14).map(" ".join), st.sampled_from(["", "phone"])
)
def test_any_text_gives_acts_that_the_world_knows(text, asked):
    assert isinstance(read(text, asked), list)


def test_transcripts_that_are_only_words_are_scored():
    def scored(answer, **more):
        said = ["Hello!", "An expensive inn, please.", "Try **Willow House**.", "How do I ring them?", answer, "Bye."]
        turns = [{"sys": system, "usr": user} for system, user in zip(said[::2], said[1::2], strict=True)]
        goal = {"inn": {"info": {"prices": "expensive"}, "reqt": ["phone"]}}
        Path("words.jsonl").write_text(json.dumps({"goal": goal, "turns": turns} | more))
        return db.score("words.jsonl")

    right = scored("Call 01632 960120.")
    assert (right.summary["success"], right.summary["protocol"], right.summary["channel"]) == (1, "grounded", "words")
    assert right.dialogues[0]["turns"][2]["sys"] == [["Inform", "inn", "phone", "01632 960120"]]
    assert scored("Call 01632 960999.").dialogues[0]["failure"]["cause"] == "false statement"


def test_real_replies(multiwoz):
    task = build_task("multiwoz", {"data": multiwoz, "reader": "schema"})
    held = list(venue_values(task, shared("data/llm_dialogues/autotod-0613-first50.jsonl.gz")))
    assert len(held) > 100 and sum(each.is_found for each in held) >= 0.95 * len(held)
    replies = list(human_replies(task.game, task.game.world.spoken("train")[:100]))
    assert sum(bool(reply.accusations) for reply in replies) < 0.02 * len(replies)


@pytest.mark.parametrize(("text", "told"), [("The fee is unknown.", True), ("The fee is not unknown.", False)])
def test_a_denial_that_a_value_is_unknown_tells_nothing(text, told):
    turns = [{"sys": [["Inform", "sight", "name", "Glass Tower"]], "usr": [["Request", "sight", "fee", "?"]]}]
    assert (["Inform", "sight", "fee", "unknown"] in reply_reader_of(town().world).read(text, turns)) == told
