"""Words around the act-level worlds: the wording, the readers, the channels and the chat."""

import json
import re
from pathlib import Path

import pytest
from conftest import manual, shared
from hypothesis import given, settings
from hypothesis import strategies as st

import dialogbench as db
from dialogbench.acts.data.schema import read_folder
from dialogbench.acts.data.unified import read_unified
from dialogbench.acts.env.conversation import town
from dialogbench.acts.language.agreement import agreement, judged
from dialogbench.acts.language.corpus_reader import CorpusReader, labelled_turns
from dialogbench.acts.language.reader import SchemaReader
from dialogbench.acts.participants.channel import Exchange
from dialogbench.acts.task.channels import people_of, reader_of, wording_of
from dialogbench.api.command import main

FLATS = """\
Name,District,Bedrooms,Rent,Furnished,Pets allowed,Available from,Size,Agent,Phone
Alder Court,Northgate,1,£650,yes,no,2026-03-01,S,Kim,01632 960001
Birch House,Old Docks,2,£900,no,yes,2026-04-15,M,Lee,01632 960002
Cedar Lofts,Northgate,3,"£1,400.00",yes,yes,2026-05-01,L,Kim,01632 960003
Damson Mews,Riverside,2,£850,yes,no,2026-03-20,M,Lee,01632 960004
Elm Tower,Northgate,1,£650,yes,no,2026-03-01,S,Sam,01632 960005
"""
FLAT_SCHEMA = """\
[domains.flat]
table = "flats.csv"
name = "name"
search = ["district", "bedrooms", "rent", "furnished", "pets allowed", "available from", "size"]
request = ["rent", "agent", "phone", "furnished", "pets allowed", "available from", "district"]
compare = { rent = "at most", bedrooms = "at least", "available from" = "on or before" }
book = { day = ["Monday", "Friday"], time = ["10:00", "17:30"] }
"""


def flats_in(folder, more=""):
    folder.mkdir(exist_ok=True)
    (folder / "flats.csv").write_text(FLATS, encoding="utf-8")
    (folder / "schema.toml").write_text(FLAT_SCHEMA + more, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def flats(tmp_path_factory):
    return flats_in(tmp_path_factory.mktemp("flats"))


@pytest.fixture(scope="module")
def flat_reader(flats):
    return SchemaReader(read_folder(flats))


def short(acts):
    return "; ".join(f"{intent} {slot} {value}" for intent, _, slot, value, _ in acts)


OFFER, ASKING = [["Inform", "flat", "name", "Elm Tower"]], [["Request", "flat", "district", "?"]]
CHECKING = [["Confirm", "flat", "day", "Friday"], ["Confirm", "flat", "time", "10:00"]]


@pytest.mark.parametrize(
    ("reply", "text", "meant"),
    [
        (
            OFFER,
            "a two-bed in Riversdie for under a grand",
            "Inform bedrooms 2; Inform district Riverside; Inform rent 1000",
        ),
        (OFFER, "I can't pay more than 900 pounds", "Inform rent £900"),
        (OFFER, "at least £900", ""),
        (OFFER, "unfurnished, and I have a dog", "Inform furnished no; Inform pets allowed yes"),
        (OFFER, "I need to move in by April 1st", "Inform available from 2026-04-01"),
        (OFFER, "something large", "Inform size L"),
        (OFFER, "anywhere but Northgate", "Deny district Northgate"),
        (OFFER, "Riverside, not Northgate", "Inform district Riverside"),
        (
            OFFER,
            "the district isn't important, but it must be furnished",
            "Inform district dontcare; Inform furnished yes",
        ),
        (
            OFFER,
            "one in size L with no pets and that costs no more than £900",
            "Inform size L; Inform rent £900; Inform pets allowed no",
        ),
        (OFFER, "are pets allowed?", "Request pets allowed ?"),
        (OFFER, "how do I ring them, and how much is it?", "Request phone ?; Request rent ?"),
        (OFFER, "I don't need the phone number", ""),
        (OFFER, "can I see it on fri at half five", "Inform day Friday; Inform time 17:30"),
        (OFFER, "what else have you got", "Alternative none none"),
        (OFFER, "I like that one", ""),
        (OFFER, "no need to book it", "Inform NotBook none"),
        (OFFER, "Thanks, that's all", "bye none none"),
        (ASKING, "old docks", "Inform district Old Docks"),
        (ASKING, "not fussed", "Inform district dontcare"),
        (CHECKING, "yep", "Affirm day Friday; Affirm time 10:00"),
        (CHECKING, "no", "Deny day Friday; Deny time 10:00"),
        (CHECKING, "No, I do not want Friday.", "Deny day Friday"),
        (CHECKING, "no, Monday", "Deny day Friday; Inform day Monday"),
    ],
)
def test_everyday_english_about_a_table(flat_reader, reply, text, meant):
    assert short(flat_reader.read(text, Exchange([], reply, "flat"))) == meant


def test_a_slip_or_a_guess_is_less_sure_than_the_tables_own_word(flat_reader):
    plain, slipped = (flat_reader.read(text, Exchange(topic="flat"))[0][4] for text in ("Riverside", "Riversid"))
    asked = [["Request", "Booking", slot, "?"] for slot in ("people", "nights")]
    ((*_, guessed),) = reader_of(town().world, "schema").read("2", Exchange([], asked, "inn"))
    assert guessed < 0.5 < slipped < plain


PIECES = "- : . / £ 0 7 31 99 1e9 9999999999999999999 ² ٣ half quarter past to a an the not no any pm of may th one but"
PIECES += " for me and my wife under rent day book it Elm Northgate furnished is <b> {} \\ \0 \ud800 ß İ 红"
TEXTS = st.text(max_size=60) | st.builds(
    str.join, st.sampled_from(["", " "]), st.lists(st.sampled_from(PIECES.split()), max_size=8)
)


@settings(max_examples=250, derandomize=True, deadline=None)
@given(TEXTS, st.sampled_from([[], OFFER, ASKING, CHECKING]))
def test_any_text_gives_acts_or_none(flat_reader, text, reply):
    acts = flat_reader.read(text, Exchange([], reply, "flat" * bool(reply)))
    assert all(len(act) == 5 and isinstance(act[3], str) and 0 < act[4] <= 1 for act in acts)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(TEXTS, max_size=5))
def test_any_text_gets_a_reply(flats, texts):
    desk = db.responder("rule", "custom", data=flats)
    assert all(desk.chat(text).strip() for text in texts)


def test_a_text_that_is_too_long_is_refused():
    desk = db.responder("rule", "town")
    assert desk.chat("red bike " * 222)
    with pytest.raises(db.DialogbenchError, match="at most 2,000 characters"):
        desk.chat("red bike " * 10**6)
    with pytest.raises(db.DialogbenchError, match="Expected words"):
        desk.chat(None)


def test_the_wording_reads_as_english():
    said = [["Inform", "inn", "people", "1"], ["Inform", "inn", "nights", "2"], ["Inform", "inn", "day", "friday"]]
    assert wording_of(town().world).say("usr", said, "inn", 1) == "Please book it on Friday for 1 person and 2 nights."
    played = db.evaluate("rule", "town", channel="words", user="mixed", noise=0.2, dialogues=60).dialogues
    texts = [turn[side] for d in played for turn in d["turns"] for side in ("usr_text", "sys_text") if turn[side]]
    assert not [
        text for text in texts if re.search(r"prices is|\b1 (people|nights|hours)|\ba [aeio]|[{}]|dontcare|  ", text)
    ]
    assert all(text[-1] in ".?" for text in texts)
    denials = [turn["usr_text"] for d in played for turn in d["turns"] if any(a[0] == "Deny" for a in turn["usr"])]
    assert denials and not [text for text in denials if re.search(r"\b(say|said)\b", text)]  # it may have said so


def test_systems_cope_with_held_out_phrasings(bike_shop, flats):
    for system, data in (("rule", None), ("pretrained", bike_shop), ("rule", flats)):
        played = db.evaluate(
            system, "custom" if data else "town", data=data, channel="words", user="mixed", dialogues=80
        )
        assert played.summary["success"] >= 0.95 and played.summary["wording"].startswith("held out")


def test_words_do_not_depend_on_the_batch_and_have_a_fingerprint_of_their_own():
    many, few = (db.evaluate("rule", channel="words", dialogues=12, parallel=size) for size in (12, 5))
    assert many.dialogues == few.dialogues
    assert many.summary["fingerprint"] != db.evaluate("rule", dialogues=12).summary["fingerprint"]
    many.save("saved")
    assert db.score("saved").summary["fingerprint"] == many.summary["fingerprint"]


def test_a_training_environment_is_resumed_with_its_words():
    env, other = (db.make("town", channel="words", noise=0.2, num_envs=8) for _ in "ab")
    for _ in range(3):
        env.step("rule")
    other.load_state_dict(env.state_dict())
    for _ in range(8):
        assert (env.step("rule").obs == other.step("rule").obs).all()


class ColourBlind:
    def __init__(self, domains):
        self.inner = reader_of(town().world, "schema")

    def read(self, text, last):
        return [
            [*act[:3], "red"] if act[:3] == ["Inform", "bike", "colour"] else act for act in self.inner.read(text, last)
        ]


def test_a_failure_that_began_with_a_misreading_says_so():
    goals = [{"bike": {"info": {"colour": colour}, "reqt": ["shop", "phone", "price"]}} for colour in ("green", "red")]
    played = db.evaluate("rule", channel="words", reader=ColourBlind, goals=goals, user="standard")
    failed, passed = played.dialogues
    assert failed["failure"]["misreading"] == {"turn": 0, "text": "colour green was read as red"} and passed["success"]
    assert "green" in failed["turns"][0]["usr_text"] and played.summary["failures_from_misreading"] == 1
    silent = db.evaluate("silent", channel="words", goals=goals).summary
    assert (silent["success"], silent["failures_from_misreading"]) == (0, 0)


def test_a_wording_of_ones_own_and_a_user_who_only_chats():
    class Curt:
        def say(self, side, acts, rng):
            return ". ".join(
                "bye" if act[0] == "bye" else f"{act[1]} {act[2]} {act[3]}".replace("none", "") for act in acts
            )

    class Typist:
        def __init__(self, goal):
            self.lines = iter([f"A {goal['bike']['info']['colour']} cargo bike", "how do I ring them?", "ta, bye"])

        def chat(self, text):
            return next(self.lines)

    goals = [{"bike": {"info": {"colour": "red", "kind": "cargo"}, "reqt": ["phone"]}}]
    (curt,) = db.evaluate("rule", channel="words", wording=Curt, goals=goals).dialogues
    assert curt["success"] and curt["turns"][1]["usr_text"] == "bike phone ?"
    (typed,) = db.evaluate("rule", user=Typist, goals=goals).dialogues
    assert (
        typed["success"]
        and typed["channel"] == "words"
        and typed["turns"][1]["usr"] == [["Request", "bike", "phone", "?"]]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channel": "human"}, "Use channel=words"),
        ({"reader": "corpus"}, "Use reader=schema"),
        ({"reader": "bert"}, "schema"),
        ({"wording": "plain"}, r"say\(side, acts, rng\)"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.evaluate("rule", "town", dialogues=1, **settings)


GERMAN = """
words = { flat = ["Wohnung"], agent = ["Makler"], district = ["Viertel"] }
synonyms = { district = { "Old Docks" = ["Alter Hafen", "旧港"] } }
phrases = { district = ["im Viertel {}"] }
questions = { phone = ["Wie erreiche ich sie?"] }
"""


def test_a_schemas_own_words_are_said_and_read_in_any_language():
    folder = flats_in(Path("german"), GERMAN)
    desk = db.responder("rule", "custom", data=folder)
    desk.chat("我想住在旧港")
    assert desk.belief == {"flat": {"district": "Old Docks"}}
    assert "Lee" in desk.chat("Wer ist der Makler?") and "960002" in desk.chat("wie erreiche ich sie")
    played = db.evaluate("rule", "custom", data=folder, channel="words", user="standard", dialogues=200)
    said = " ".join(turn["usr_text"] for dialogue in played.dialogues for turn in dialogue["turns"])
    assert played.summary["success"] >= 0.95 and all(word in said for word in ("Wohnung", "im Viertel 旧港"))


def test_a_chat_says_what_it_did_not_understand_and_what_it_cannot_book():
    desk = db.responder("rule", "town")
    assert "did not understand" in (lost := desk.chat("flurb?")) and "a ferry" in lost and desk.understood == []
    desk.chat("a cheap inn in the old town")
    refusal = desk.chat("book it: people 900, nights -3, on monday")
    assert all(part in refusal for part in ("900", "1, 2, 3 or 4", "-3", "monday")) and "reference" not in refusal
    desk.chat("two people on friday")
    assert "reference" not in desk.chat("make that 900 people, for three nights")
    assert "Shall I book" in desk.chat("ok, 4") and desk.belief["inn"]["people"] == "4"
    assert "reference" in desk.chat("yes")
    assert desk.chat("thanks, bye") == "Goodbye." and desk.ended
    desk.chat("a red bike")
    assert desk.belief == {"bike": {"colour": "red"}}


def test_a_chat_follows_a_name_and_a_refusal(flats):
    desk = db.responder("rule", "custom", data=flats)
    assert "960005" in desk.chat("How do I ring Elm Tower?")  # its twin, Alder Court, comes first
    assert "day" in desk.chat("book it") and "book Elm Tower (day Friday; time 10:00)?" in desk.chat("Friday at 10")
    desk.reset()
    desk.chat("what about Cedar Lofts?")
    assert "3 bedrooms" in desk.chat("how many bedrooms has it got?")  # the schema has them only for searching
    assert "Birch House" in desk.chat("no, 2 bedrooms with pets allowed")
    assert "Damson Mews" in desk.chat("pets don't matter. Furnished, but not in Northgate")
    desk.reset()
    desk.chat("2 bedrooms, under £950")
    assert "Damson Mews" in desk.chat("anything else?") and "Birch House" in desk.chat("not in Riverside")


def test_a_chat_keeps_what_was_said_in_acts():
    desk = db.responder("rule", "town")
    desk.respond([["Inform", "bike", "kind", "cargo"]])
    desk.chat("in red, please")
    assert desk.belief == {"bike": {"kind": "cargo", "colour": "red"}}


def test_the_command_chats_about_a_bare_spreadsheet(monkeypatch, capsys):
    Path("shop").mkdir()
    rows = (
        FLATS.replace("01632 960002", "\x1b[2J01632 960002") + "Fir Place,Riverside,3,£990,no,no,2026-04-01,L,Lee,0\n"
    )
    Path("shop/flats.csv").write_text(rows, encoding="utf-8")
    lines = iter(["x" * 3000, "something in the old docks", "what's the phone number?", "bye", "never read"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    main(["chat", "shop", "--acts"])
    told = capsys.readouterr().out
    for part in ("Drafted", "2,000 characters", "district Old Docks", "960002", "Goodbye"):
        assert part in told
    assert "\x1b" not in told and next(lines) == "never read"


def test_the_manuals_reader_reads_its_wording(capsys):
    exec(manual("words.md", "class MyReader"), {"__name__": "manual", "db": db})
    told = capsys.readouterr().out.splitlines()
    assert told[-1] == "1.0"


@pytest.fixture(scope="module")
def camrest():
    return read_unified(shared("data/unified/camrest/data.zip"))


def test_camrests_people_are_read_from_the_schema_alone(camrest):
    figures = agreement(judged(SchemaReader(camrest).read, camrest.spoken("dev")))
    assert figures["f1"] > 0.9 and figures["calibration_error"] < 0.1


def test_a_corpus_is_learned_once_and_its_people_speak_in_the_channel(camrest, monkeypatch, tmp_path):
    monkeypatch.setattr("dialogbench.acts.language.corpus_reader.cache_folder", lambda: tmp_path)
    world = {"task": "custom", "data": shared("data/unified/camrest"), "channel": "human", "dialogues": 60}
    played = db.evaluate("rule", **world)
    assert played.summary["success"] > 0.8 and played.summary["acts_in_our_words"] < 0.3
    assert played.summary["reader"].startswith("corpus") and len(list(tmp_path.glob("readers/*.npz"))) == 1

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(TEXTS)
    def any_text_gives_acts_or_none(text):
        acts = learned.read(f"{text} food", Exchange(topic="restaurant"))
        assert all(len(act) == 5 and 0 <= act[4] <= 1 for act in acts)

    learned = reader_of(camrest, "corpus")
    any_text_gives_acts_or_none()

    reader_of.cache_clear()
    monkeypatch.setattr(CorpusReader, "fit", None)
    assert json.dumps(db.evaluate("rule", **world).dialogues) == json.dumps(played.dialogues)

    trained_on = {turn.text for dialogue in camrest.spoken("train") for turn in labelled_turns(dialogue)}
    whole = {pattern[0] for own in people_of(camrest, "test").patterns.values() for pattern in own if not pattern[1:]}
    assert len(whole) > 30 and not whole & trained_on
