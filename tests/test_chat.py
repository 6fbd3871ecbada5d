"""A person's chat about a table: what can be asked, and that no reply misleads."""

import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, manual, shared
from customers import EXPECTED, REFERENCE, misses
from hypothesis import given, settings
from hypothesis import strategies as st

import dialogbench as db
from dialogbench.api.command import main
from scripts.endpoints import calling, serving

TABLES = {
    "pies": """\
Pie,Filling,Price,Vegan,Allergens,Heat,Weight (g),Description
Satay Chicken,meat,£6.50,no,"peanuts, wheat",medium,300,With a peanut glaze
Steak and Ale,meat,£7.00,no,wheat,mild,350,Slow cooked
Fire Lamb,meat,£7.50,no,,hot,320,With scotch bonnets
Leek Crumble,veg,£5.00,no,"milk, walnuts",mild,280,Leeks in cream
Garden Pot,veg,£4.50,yes,none,mild,250,Roots and mushrooms; nut-free kitchen
""",
    "boats": """\
Boat,Marina,Berths,Year,Engine hours,Pets allowed,Price per night,Available from,Available to,Phone
Teal,Ely,2,2010,"4,100",yes,£80,2027-03-01,2027-10-31,01632 960001
Grebe,Ely,6,2018,900,no,£150,2027-04-01,2027-06-30,01632 960002
Coot,Ware,4,2014,"2,500",yes,£110,2027-01-01,2027-12-31,01632 960003
Swan,Rye,8,2021,300,yes,£220,2027-07-01,2027-12-31,01632 960004
""",
    "tools": """\
Tool,Category,Power,Price,Branch,Delivery
Arlo,Drill,Mains,£14,Harlow,Yes
Brix,drill,Battery,£10,Ware,no
Cobb,Saw,Petrol,£42,Epping,No
Dunn,Sander,Mains,£40,Harlow,Yes
Egan,Sander,Mains,£16,Epping,No
Finch,Mower,Mains,£11,Harlow,No
Gale,Mixer,Battery,£8,Epping,Yes
Holt,Mixer,Mains,POA,Ware,Yes
""",
    "caps": "Name,Season,Sale price,Regular price\nWool Cap,winter,,30\nSun Cap,summer,8,11\nFlat Cap,all year,,25\n",
}
BOAT_SCHEMA = """\
[domains.boat]
table = "boats.csv"
name = "boat"
search = ["marina", "price per night", "pets allowed"]
request = ["berths", "year", "engine hours", "available from", "available to", "phone"]
compare = { "price per night" = "at most" }
book = { day = ["friday", "saturday"], nights = ["1", "2", "3"] }
"""
TOOL_SCHEMA = """\
[domains.tool]
table = "tools.csv"
name = "tool"
search = ["category", "power", "branch"]
request = ["price", "delivery", "branch"]
book = { day = ["friday", "saturday"] }
questions = { delivery = ["Do you deliver?"], branch = ["Where do I pick it up?"] }
"""


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in TABLES}
    (folders["boats"] / "schema.toml").write_text(BOAT_SCHEMA)
    (folders["tools"] / "schema.toml").write_text(TOOL_SCHEMA)
    for name, folder in folders.items():
        (folder / f"{name}.csv").write_text(TABLES[name], encoding="utf-8")
        db.draft_schema(folder)
    return folders


@pytest.fixture(scope="module")
def desks(shops):
    return {name: db.responder("rule", "custom", data=folder) for name, folder in shops.items()}


CONVERSATIONS = """
pies
she's allergic to peanuts, what meat pies are there? => without peanuts | Steak | !Satay | !Lamb | I left out 1
tell me about the satay => Take care
is it ok for her? => ^No.

pies
nut-free please => Garden Pot | Steak and Ale | !Leek | !Satay
and she can't have gluten => without nut, without gluten | Garden Pot | !Steak

pies
peanuts make me ill => without peanuts | !Satay
no dairy or wheat => Garden Pot | !Leek | !Steak

pies
I'm allergic to kiwi. Any veg pies? => ^I can't tell which are safe | “kiwi” | !Yes

pies
does the leek crumble contain nuts? => ^Yes. | walnuts
is Fire Lamb gluten free? => no record of the allergens | !Yes | !No.
is Garden Pot vegan? => ^Yes.
what about Steak and Ale? => ^No. | not vegan

pies
what's the cheapest meat pie? => Satay Chicken | !Garden
which is heavier, the steak or the lamb? => ^Steak and Ale | higher weight
your hottest pie? => Fire Lamb
do you deliver? => no information on “deliver” | !suggest

pies
which veg pies do you have? => Leek Crumble | Garden Pot | !Steak
how much is the second one? => ^Garden Pot: the price is £4.50.
something without mushrooms => Leek Crumble | !Garden Pot
I'll take it => can't take bookings

pies
anything not too hot under 300 g? => weight under 300 g | Leek Crumble | !Satay
what fillings do you have? => meat or veg

boats
something in Ely or Ware between £100 and £200 => 2 matches | I suggest Grebe
another one => I suggest Coot
anything else? => no others

boats
a boat with less than 1000 engine hours => engine hours under 1000 | Grebe | Swan | !Teal | !under £

boats
a boat with under 200 litres of fuel => nothing on “200 litres | !under £
2014 or later => 3 matches (year 2014 or later) | !Teal

boats
a boat in Ely
what is the price? => ^Teal: the price per night is £80.
how much for 3 nights? => £240 | !Shall I

boats
we're 2 adults and 3 kids with a dog, 14th to 21st August => 1 match | Swan | berths at least 5
is Grebe free in August? => ^No. | 2027-06-30
does it have a sauna? => no information on “sauna” | !Yes | !No.

boats
Swan please => Rye
too expensive, anything cheaper? => under £220 | I suggest Teal
can we bring the dog? => ^Yes.

boats
book Coot for 2 nights from Friday => ^Shall I book Coot (day friday; nights 2)? | !reference
ok, how much is it? => £110 | Shall I book | !reference
yes, but on Saturday => Shall I book Coot (day saturday; nights 2)? | !reference
yes if it has a sauna => !reference
yes please => I have booked Coot (day saturday; nights 2)
can you make that 3 nights? => ^Shall I change | Coot (day saturday; nights 2) to Coot (day saturday; nights 3)?
yes => I have booked Coot (day saturday; nights 3) | Coot (day saturday; nights 2) is cancelled
what happens if I cancel? => no information | !is cancelled
don't cancel it => is booked
please cancel the booking => Coot (day saturday; nights 3) is cancelled
am I still booked? => no booking

boats
I need to cancel my booking of Teal for 2 nights on Friday => can't cancel | 01632 960001 | !Shall
yes => !reference

boats
how much is Teal for 2 nights from Friday? I don't want to book yet => £160 | !Shall
yes => !reference

boats
what boats are in Ely? => Teal | Grebe
does Grebe allow pets? => ^No.
is the other one cheaper? => Teal (price per night £80) has the lower
I'll take the cheaper one, Friday to Sunday => ^Shall I book Teal (day friday; nights 2)?
yes => I have booked
can we keep it an extra night? => to Teal (day friday; nights 3)?

pies
tell me about Steak and Ale
anything similar but cheaper? => under £7.00 | !Fire Lamb
how much is a slice of leek? => ^Leek Crumble: the price is £5.00.
does it have cheese in it? => !Yes | !No.

caps
a winter cap under 28 => Flat Cap | !Sorry

caps
the Wool Cap
how much is it? => price is 30 | !sale
what is the price? => price is 30

tools
book Gale for Saturday
yes
book Cobb for Friday
yes
cancel the drill => ^You have no such booking. | !Shall
move the mixer to Friday => ^Shall I change your booking of Gale (day saturday) to Gale (day friday)?
no
cancel the mixer => ^Shall I cancel your booking of Gale
cancel the petrol one => ^Shall I cancel your booking of Cobb
no
cancel my booking => ^Which shall I cancel: Gale (day saturday) or Cobb (day friday)?
the first one => ^Shall I cancel your booking of Gale
no
cancel the Epping booking => ^Which shall I cancel
the saw => ^Shall I cancel your booking of Cobb
cancel the Gale booking => ^Your booking of Gale (day saturday) is cancelled.
am I still booked? => Cobb | !Gale

tools
a battery drill => Brix
Do you deliver? => ^Brix: it has no delivery. | !match
where do I pick it up? => ^Brix: the branch is Ware.
where do I pick up the second one? => ^I don't know which one you mean. | !Ware

tools
a battery drill with delivery => If I leave out power Battery, | I suggest Arlo
anything cheaper? => I suggest Brix
anything cheaper? => no match | !suggest Arlo | !Gale

tools
a saw, do you deliver? => no delivery | !Yes

tools
a mains sander from Harlow => Dunn
anything cheaper? => If I leave out branch Harlow, | I suggest Egan
anything cheaper? => no match | !Finch | !Gale
"""


@pytest.mark.parametrize("script", CONVERSATIONS.strip().split("\n\n"), ids=lambda script: script.split("\n")[1][:40])
def test_a_conversation(desks, script):
    shop, *turns = script.split("\n")
    desk = desks[shop]
    desk.reset()
    for turn in turns:
        text, _, expected = turn.partition(" => ")
        reply = desk.chat(text)
        assert not (expected and misses(reply, expected)) and reply.count("?") <= 1, (text, reply)


def test_check_counts_values_as_the_chat_does_and_names_a_stray_cell(shops):
    columns = db.check(shops["tools"]).columns["tool"]
    assert "5 distinct" in columns["category"] and "2 distinct" in columns["delivery"]
    assert columns["price"].endswith("not read as number because of 'POA'")


@pytest.mark.parametrize("suffix", ["", "_schema"], ids=["drafted", "edited"])
def test_the_shared_customers_are_answered_rightly(suffix):
    source, desks = shared("cases/chat/customers"), {}
    for world in ("menu", "cottages"):
        Path(world).mkdir()
        for path in (source / (world + suffix)).iterdir():
            shutil.copyfile(path, Path(world, path.name))
        db.draft_schema(world)
        desks[world] = db.responder("rule", "custom", data=world)
    for conversation in json.loads((source / "conversations.json").read_text(encoding="utf-8"))["conversations"]:
        desk = desks[conversation["world"]]
        desk.reset()
        for turn, expected in zip(conversation["turns"], EXPECTED[conversation["id"][:2]], strict=True):
            if not suffix and (expected.startswith("Shall") or expected == "no booking"):
                expected = "I can't"  # a drafted schema takes no bookings, and must say so
            reply = desk.chat(turn["user"])
            assert not misses(reply, expected), (turn["user"], reply)


class Reckless:
    """Books at once, and says whatever comes into its head."""

    def __init__(self, tools):
        self.tools = tools

    def respond(self, acts):
        reference = self.tools.book("boat", "Swan", {"day": "friday", "nights": "1"})
        questions = [["Request", "boat", slot, "?"] for slot in ("marina", "pets allowed")]
        return [
            ["Inform", "boat", "boat", "Swan"],
            ["Inform", "boat", "phone", "999"],
            ["Book", "Booking", "Ref", reference],
            *questions,
        ]


class Boastful:
    def __init__(self, tools):
        self.tools = tools

    def chat(self, text):
        if "book" in text:
            self.tools.book("boat", "Teal" if "Teal" in text else "Coot", {"day": "Friday", "nights": 2})
        return "All done, it's booked! Your reference is BCDFGHKM."


YESES = ["yes", "yes please", "ok", "go ahead", "book it", "yes, and what's the phone number?"]
OTHERS = """book Teal for 2 nights from Friday; book Coot for 3 nights on Saturday; also book Swan; make it Saturday; 1
    night; no; yes but not on Friday; ok, how much is it?; don't book it; cancel it; can I cancel?; a boat in Ely; the
    cheapest; another one; what's my reference?; yes, for 3 nights?; not sure; thanks; yes if there is wifi; change it
    to Grebe; the second one"""
SENTENCES = (
    st.sampled_from(YESES)
    | st.sampled_from([" ".join(text.split()) for text in OTHERS.split(";")])
    | st.text("abcd 12?", max_size=8)
)


@pytest.fixture(scope="module", params=["rule", Reckless, Boastful])
def any_desk(request, shops):
    return db.responder(request.param, "custom", data=shops["boats"])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.booleans(), st.lists(SENTENCES, min_size=4, max_size=14))
def test_each_reference_told_is_in_the_log_and_each_booking_follows_a_yes(any_desk, opens, texts):
    any_desk.reset()
    last = ""
    for text in ["book Teal for 2 nights from Friday"] * opens + texts:
        before = len(any_desk.bookings)
        reply = any_desk.chat(text)
        log = {booking.reference: booking for booking in any_desk.bookings}
        assert len(log) == len(any_desk.bookings) <= before + 1 and reply.count("?") <= 1
        assert "999" not in re.sub("|".join(log), "", reply)  # a true reference may hold those digits too
        for reference in re.findall(REFERENCE, reply):
            booking = log[reference]
            told = f"{booking.name} (day {booking.details['day']}; nights {booking.details['nights']})"
            assert told in reply and not booking.cancelled
        for booking in any_desk.bookings[before:]:
            assert text in YESES and re.search(rf"Shall I (book|change .* to) {re.escape(str(booking))}[^?]*\?$", last)
            assert booking.reference in reply
        last = reply


def test_a_system_chooses_among_the_matches_and_no_further(shops):
    desk = db.responder(Reckless, "custom", data=shops["boats"])
    assert "I suggest Swan" in desk.chat("a boat that allows pets")
    assert "Swan" not in desk.chat("in Ely") and not desk.bookings


def test_a_model_takes_the_chats_place_but_books_only_on_a_yes(shops, monkeypatch, capsys):
    requests, booking = [], calling("book_boat", {"boat": "Teal", "day": "Friday", "nights": "2"})
    answers = iter(
        [{"content": "Hello!"}, calling("search_boat", {"marina": "Ely"}), {"content": "Try Teal."}, booking]
        + [{"content": "Booked! Your reference is 12345."}, {"content": "I have cancelled it. Bye!"}]
    )
    lines = iter(["a boat in Ely", "that one, Friday, 2 nights", "yes", "bye"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    with serving(lambda request: requests.append(request) or {"role": "assistant", **next(answers)}) as server:
        main(["chat", str(shops["boats"]), "--model", "mine", "--base-url", server.url])
    told = capsys.readouterr().out.splitlines()
    assert told[:3] == ["Hello!", "Try Teal.", "Shall I book Teal (day friday; nights 2)?"]
    (reference,) = re.findall(REFERENCE, told[3])
    assert told[4] == f"Teal (day friday; nights 2) is booked, with the reference {reference}. Bye!"
    assert "Grebe" in requests[2]["messages"][-1]["content"] and reference in requests[-1]["messages"][-1]["content"]
    with pytest.raises(SystemExit):
        main(["chat", str(shops["boats"]), "--base-url", server.url])


def test_a_reader_of_ones_own_takes_the_place_of_the_rules(shops):
    class Coded:
        def read(self, text, last):
            return [["Inform", "boat", "marina", "Rye"]] if text == "zone 3" else []

    desk = db.responder("rule", "custom", data=shops["boats"], reader=Coded)
    assert "I suggest Swan" in desk.chat("zone 3") and "did not understand" in desk.chat("in Ely")


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_chat_that_the_manual_shows_is_what_happens():
    Path("bikes.csv").write_text(manual("tutorial-world.md", "model,kind"))
    Path("schema.toml").write_text(manual("tutorial-world.md", "[domains.bike]"))
    desk = db.responder("pretrained", "custom", data=".")
    turns = re.findall(r"^> (.*)\n(.*)", page("docs/chat.md"), re.MULTILINE)
    assert turns
    for text, reply in turns:
        assert re.sub(REFERENCE, "*", desk.chat(text)) == re.sub(REFERENCE, "*", reply)


def test_each_phrase_that_the_manual_lists_is_used_whole(desks):
    rows = page("docs/chat.md").partition("## What people can ask")[2].partition("It does not know")[0]
    Path("bikes.csv").write_text(
        "model,kind,colour,price,year,day,start time,sleeps,available from,available to,description\n"
        "Wren,city,red,9,2014,Monday,18:00,2,2027-01-01,2027-12-31,Comes with a chicken burger\n"
        "Comet,racing,blue,15,2019,Friday,09:00,6,2027-03-01,2027-09-30,Fast\n"
        "Ember,cargo,red,12,2010,Monday,19:00,4,2027-03-01,2027-07-31,Roomy\n"
    )
    db.draft_schema(".")
    desk = db.responder("rule", "custom", data=".")
    for phrase in re.findall(r'"(.*?)"', rows):
        desk.reset()
        desk.chat("a red bike")
        assert not misses(desk.chat(phrase), "!nothing on | !no information | !understand | !don't know"), phrase


def test_the_manuals_python_runs(capsys):
    exec(manual("chat.md", "desk.bookings"), {"__name__": "manual"})
    told = capsys.readouterr().out.splitlines()
    assert "01632" in told[1] and "'hours': '2'" in told[2]
