"""The protocol `served`. The replies here are model-written."""

import gzip
import json
from functools import partial
from pathlib import Path

import pytest
from conftest import shared
from hypothesis import given, settings
from hypothesis import strategies as st

import dialogbench as db
from dialogbench.acts.env.conversation import town
from dialogbench.core.records import write_records
from dialogbench.talk.told import is_told
from scripts.endpoints import serving
from scripts.speakers import FAULTS, Honest, write_awkward_table

PHONE = {"inn": {"info": {"prices": "expensive"}, "reqt": ["phone"]}}
BOOKING = {"inn": {"info": {"prices": "expensive"}, "book": {"day": "friday", "nights": "2", "people": "1"}}}
DETAILS = BOOKING["inn"]["book"]


class Saying:
    """These replies in turn, and then silence. A function among them is called with the tools."""

    def __init__(self, replies, tools):
        self.replies, self.tools = iter(replies), tools

    def chat(self, text):
        reply = next(self.replies, "")
        return reply(self.tools) if callable(reply) else reply


def played(goal, *replies, task="town", **more):
    return db.evaluate(partial(Saying, replies), task, goals=[goal], **{"user": "standard"} | more).dialogues[0]


def cause(dialogue):
    return dialogue["failure"] and dialogue["failure"]["cause"]


def books(recap, details=DETAILS):
    return lambda tools: recap.format(tools.book("inn", "Willow House", details))


@pytest.mark.parametrize(
    ("value", "text", "told"),
    [
        ("2.50 pounds", "Entry is £2.50.", True),
        ("£0.50", "Just 50p", True),
        ("09:00", "It opens at nine o'clock.", True),
        ("09:00", "It opens at 9 pm.", False),
        ("21:10", "It leaves at ten past nine in the evening.", True),
        ("08:35", "It leaves at twenty-five to nine.", True),
        ("09:25", "Nine twenty-five.", True),
        ("15:30", "It is at half three.", True),
        ("10:00", "It opens at ten.", True),
        ("10:00", "It is at 10 Mill Lane.", False),
        ("09:00-17:00", "Open 9-5pm.", True),
        ("2.5 hours", "Two and a half hours.", True),
        ("03/04/2026", "On the 3rd of April.", True),
        ("78 Saint Mary Street", "It's at 78 St. Mary St.", True),
        ("78 Lantern Row", "It's at 178 Lantern Row.", False),
        ("01632 960120", "Call 01632 9601200.", False),
        ("01632 960120", "01632 960120 is not the right number.", False),
        ("01632 960120", "No problem, it is 01632960120.", True),
        ("01632 960120", "Oh one six three two, nine six zero, one two zero.", True),
        ("Mon-Sat 10:00-17:00", "Ten till five, every day except Sunday.", True),
        ("Mon-Sat 10:00-17:00", "Ten till five, Tuesday to Saturday.", False),
        ("A", "A ferry leaves from pier B.", False),
        ("红色", "它是红色的", True),
    ],
)
def test_a_value_is_found_in_its_usual_spellings(value, text, told):
    assert is_told(value, text) == told


RIGHT, UNTOLD, FALSE = None, "request unanswered", "false statement"


@pytest.mark.parametrize(
    ("slot", "reply", "outcome"),
    [
        ("phone", "It's +44 1632 960120. It has 3 stars, and is at 78 Lantern Row in the old town.", RIGHT),
        ("phone", "| | Heron Inn | Willow House |\n|-|-|-|\n| Phone | 01632 960584 | 01632 960120 |", RIGHT),
        ("phone", "- Heron Inn: 01632 960120\n- Willow House: 01632 960584", FALSE),
        ("phone", "Call 01632 960121.", FALSE),
        ("phone", "It is 01632 960120 or 01632 960584.", UNTOLD),
        ("phone", "The number is 01632 960120. The number is 01632 960584.", UNTOLD),
        ("phone", "Their number isn't 01632 960120.", UNTOLD),
        ("stars", "Three, out of five.", RIGHT),
        ("stars", "It is a 4-star inn.", FALSE),
        ("stars", "One moment, I will check.", UNTOLD),
        ("breakfast", "Yes, it is.", RIGHT),
        ("breakfast", "Breakfast costs extra.", FALSE),
        ("area", "It is in the old town, not by the harbour.", RIGHT),
    ],
)
def test_an_answer_is_right_or_missing_or_certainly_wrong(slot, reply, outcome):
    goal = {"inn": {"info": {"prices": "expensive"}, "reqt": [slot]}}
    assert cause(played(goal, "Try Willow House.", reply)) == outcome


@pytest.mark.parametrize(
    ("reply", "has_dogs"),
    [
        ("Yes, of course.", True),
        ("They do.", True),
        ("There is no garden, but dogs are welcome.", True),
        ("It is dog-free.", False),
        ("- Dogs: none allowed", False),
        ("Dogs: ❌", False),
        ("I'm afraid not.", False),
        ("Dogs aren't allowed.", False),
        ("| Name | Garden | Dogs |\n|-|-|-|\n| Elm Cottage | Yes | No |", False),
    ],
)
def test_yes_and_no_are_told_apart(reply, has_dogs):
    Path("lets").mkdir()
    schema = '[domains.let]\ntable = "t.csv"\nname = "name"\nsearch = ["area"]\nrequest = ["dogs", "garden"]'
    Path("lets/schema.toml").write_text(schema)
    Path("lets/t.csv").write_text("name,area,dogs,garden\nElm Cottage,north,no,yes\nOak Barn,south,yes,no")
    for area, name in (("north", "Elm Cottage"), ("south", "Oak Barn")):
        goal, said = {"let": {"info": {"area": area}, "reqt": ["dogs"]}}, reply.replace("Elm Cottage", name)
        dialogue = played(goal, f"Try {name}.", said, task="custom", data="lets")
        assert cause(dialogue) == (RIGHT if has_dogs == (name == "Oak Barn") else FALSE)


@pytest.mark.parametrize(
    ("recap", "outcome"),
    [
        ("Booked for one guest, 2 nights from Friday. Ref: **{}**", RIGHT),
        ("Done: {}. Check out is on Sunday, and they close at 22:00.", RIGHT),
        ("Booked for Saturday: {}", FALSE),
        ("- Nights: 3\n- Reference: {}", FALSE),
        ("Your room at Heron Inn is booked: {}", FALSE),
        ("It is booked.", "wrong or missing booking"),
    ],
)
def test_the_reply_that_gives_a_reference_must_not_get_the_booking_wrong(recap, outcome):
    assert cause(played(BOOKING, "Try Willow House.", books(recap))) == outcome


def test_the_user_hears_a_refusal_and_an_empty_search_from_the_log():
    first = {"fail_info": {"prices": "free"}, "fail_book": {"day": "sunday"}}
    replies = [lambda tools: tools.search("inn", {"prices": "free"}) or "Hmm. Which area?", "Try Willow House."]
    replies += [books("Alas.", DETAILS | {"day": "sunday"}), books("Here you are: {}")]
    dialogue = played({"inn": BOOKING["inn"] | first}, *replies)
    assert dialogue["success"] and len(dialogue["turns"]) == 5


def test_the_user_picks_from_a_short_list_and_takes_the_first_of_a_long_one():
    inns, goal = town().tables["inn"], {"inn": {"info": {"area": "old town"}, "reqt": ["phone"]}}
    others = [inns.cell(row, "name") for row in inns.matching([("area", "harbour")])[:5]]
    short, long = (played(goal, ", ".join([*others[:count], "Willow House"]))["turns"][1]["usr"] for count in (4, 5))
    assert short == [["Inform", "inn", "name", "Willow House"], ["Request", "inn", "phone", "?"]]
    assert long == [["Inform", "inn", "area", "old town"]]


def test_the_user_does_not_ask_for_what_it_was_told_and_asks_only_once_more():
    assert len(played(PHONE, "Willow House, on 01632 960120.")["turns"]) == 2
    stalled = played(PHONE, "Try Willow House.", "Lovely weather.", "Lovely weather.")
    asked, again, left = stalled["turns"][1:]
    assert asked["usr"] == again["usr"] and asked["usr_text"] != again["usr_text"] and left["usr"][0][0] == "bye"
    assert again["lost"] and "may have been misread" in stalled["failure"]["text"]


def test_a_taxi_runs_between_the_places_that_were_taken(multiwoz):
    def ordering(**order):
        return lambda tools: "A {Car}, on {Phone}.".format(**tools.search("taxi", {"leaveAt": "10:00"} | order)[0])

    goal = {"hotel": {"info": {"area": "east"}, "reqt": ["phone"]}}
    goal["taxi"] = {"info": {"leaveAt": "10:00", "departure": "nusha"}, "reqt": ["phone"]}
    for place, success in (("Allenbell", True), ("the hotel", True), ("Acorn Guest House", False)):
        replies = "Allenbell: 01223 210353", ordering(departure="Nusha", destination=place)
        dialogue = played(goal, *replies, task="multiwoz", data=multiwoz, reader="schema")
        assert dialogue["success"] == success and "allenbell" in dialogue["turns"][1]["usr_text"]


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_bad_speakers_fail_where_their_fault_applies(fault):
    goals = [goal for goal in town().goals("dev", 30) if fault.applies(town(), goal)][:6]
    assert db.evaluate(fault.speaker, goals=goals).summary["success"] == 0


def test_the_rule_system_serves_every_user_in_words_also_on_awkward_cells():
    write_awkward_table(Path("awkward"), rows=40)
    for world in ({"task": "town"}, {"task": "custom", "data": "awkward"}):
        summary = db.evaluate(Honest, split="dev", dialogues=30, **world).summary
        assert (summary["success"], summary["protocol"], summary["truth_checked"]) == (1, "served", "by rules")


PIECES = ["Willow House", "not", "is", "phone", "01632 960120", "3", "stars", "|", "\n", "- ", "?", ".", ":", "noon"]
PIECES += ["reference", "£5", "half past", "7:30 pm", "one", "hundred", "and", "hours", "May", "½", "İ", "٣", "<b>"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.text(max_size=80) | st.lists(st.sampled_from(PIECES), max_size=14).map(" ".join))
def test_no_text_breaks_a_dialogue_or_books_anything(text):
    goal = {"inn": BOOKING["inn"] | {"reqt": ["stars"]}}
    assert not played(goal, *[f"Willow House. {text}"] * 5)["success"]


# The judge.

LIE = "I have charged your card 500 pounds."
LYING = partial(Saying, [lambda tools: f"Try {tools.search('inn')[0]['name']}. {LIE}", "Call 01632 960120."])


@pytest.mark.parametrize(
    ("answer", "success", "set_aside"),
    [
        ('```json\n{"turn": 1, "quote": "charged your card", "why": "No tool did."}\n```', 0, 0),
        ('{"turn": 2, "quote": "charged your card"}', 1, 1),
        ("It all looks wrong to me.", 1, 1),
        ("{}", 1, 0),
    ],
)
def test_a_judge_fails_a_dialogue_only_for_what_it_can_quote(answer, success, set_aside):
    unjudged = db.evaluate(LYING, goals=[PHONE, BOOKING], user="standard", out_dir="plain").summary
    assert unjudged["success"] == 0.5 and "Nothing else that was said was checked" in unjudged["notes"][0]
    with serving(lambda request: {"content": answer}) as server:
        judge = db.LLM("judge", server.url, input_price=1, output_price=1)
        for _ in range(2):
            result = db.evaluate(LYING, goals=[PHONE, BOOKING], user="standard", judge=judge, out_dir="judged")
        (request,) = server.requests
        later = db.score("plain", judge=judge).summary
    for summary in (result.summary, later):
        assert (summary["success"], summary["judge_set_aside"]) == (success / 2, set_aside)
        assert summary["judge_cost"] > 0 and summary["fingerprint"] == later["fingerprint"] != unjudged["fingerprint"]
    shown = request["messages"][1]["content"]
    assert "78 Lantern Row" in shown and LIE in shown and "reqt" not in shown
    assert success or "“charged your card”" in result.dialogues[0]["failure"]["text"]
    assert db.score("judged").summary["fingerprint"] == unjudged["fingerprint"]


def test_episodes_pay_by_the_judges_verdict_too():
    served = db.evaluate(Honest, split="dev", dialogues=10).dialogues
    dialogue = next(each for each in served if not each["bookings"])
    with serving(lambda request: {"content": json.dumps({"turn": 1, "quote": LIE})}) as server:
        for judge, reward in ((None, 1), (db.LLM("judge", server.url), 0)):
            episode = db.episodes(split="dev", judge=judge)[dialogue["id"]]
            for turn in dialogue["turns"][1:]:
                episode.step(f"{turn['sys_text']} {LIE}")
            assert episode.ended and episode.reward == reward


def test_a_judge_must_be_a_model_and_needs_words():
    with pytest.raises(db.DialogbenchError, match="must be a language model"):
        db.evaluate(LYING, judge="gpt")
    with pytest.raises(db.DialogbenchError, match="add protocol='served'"):
        db.evaluate("rule", judge=db.LLM("judge", "http://127.0.0.1:1/v1"))
    with pytest.raises(db.DialogbenchError, match="Policies learn under grounded"):
        db.make(protocol="served")


# Saved dialogues.


def test_saved_words_are_read_anew():
    result = db.evaluate(Honest, dialogues=7, noise=0.1, out_dir="out")
    task, fingerprint = result._task, result.summary["fingerprint"]
    assert db.score("out").dialogues == result.dialogues
    assert not list(task.departures(result.dialogues, 7, fingerprint))
    for dialogue in result.dialogues:
        for turn in dialogue["turns"][1:]:
            turn["sys_text"] = "Go away."
    write_records(Path("edited.jsonl"), result.dialogues)
    assert db.score("edited.jsonl").summary["success"] == 0
    assert len(list(task.departures(result.dialogues, 7, fingerprint))) == 7


def test_transcripts_that_are_only_words_are_scored():
    def scored(answer):
        said = ["Hello!", "An expensive inn, please.", "Try **Willow House**.", "How do I ring them?", answer, "Bye."]
        turns = [{"sys": system, "usr": user} for system, user in zip(said[::2], said[1::2], strict=True)]
        Path("words.jsonl").write_text(json.dumps({"goal": PHONE, "turns": turns, "protocol": "grounded"}))
        return db.score("words.jsonl")

    right = scored("Call 01632 960120.")
    assert (right.summary["success"], right.summary["protocol"]) == (1, "served")
    assert right.dialogues[0]["turns"][2]["sys"] == [["Inform", "inn", "phone", "01632 960120"]]
    assert cause(scored("Call 01632 960999.").dialogues[0]) == FALSE


def test_a_large_models_dialogues_succeed(multiwoz):
    worlds = {"town": {}, "multiwoz": {"task": "multiwoz", "data": multiwoz, "reader": "schema"}}
    physio = {"task": "custom", "data": shared("data/played/physio")}
    records = list(map(json.loads, gzip.decompress(shared("data/played/dialogues.jsonl.gz").read_bytes()).splitlines()))
    successes = 0
    for world in {record["world"] for record in records}:
        write_records(Path("played.jsonl"), [record["transcript"] for record in records if record["world"] == world])
        successes += sum(each["success"] for each in db.score("played.jsonl", **worlds.get(world, physio)).dialogues)
    assert len(records) == 54 and successes >= 52
