"""An invented clinic, with lists, dates, prices and two sheets, from a workbook to a conversation."""

import datetime
import json
from pathlib import Path

import openpyxl
import pytest

import dialogbench as db

DOCTORS = [
    ["Dr Alder", "skin", "English, Polish", 3, 45, "Y"],
    ["Dr Birch", "heart", "English", 13, 1200, "N"],
    ["Dr Cedar", "skin", "Urdu,english", 21, 80.5, "yes"],
    ["Dr Damson", "heart", "Polish", 9, 60, "no"],
    ["Dr Elm", "eyes", "Urdu, Polish, English", 9, 95, "Y"],
    ["Dr Fir", "eyes", "not available", 28, 30, "N"],
]
TESTS = [["Allergy panel", "blood", "£60"], ["Iron", "blood", "£15.50"], ["Knee scan", "scan", "£1,200"]]
TESTS += [["Chest scan", "scan", "£300"]]


@pytest.fixture
def clinic():
    book = openpyxl.Workbook()
    doctors, tests = book.active, book.create_sheet("Tests")
    doctors.title = "Doctors"
    doctors.append(["Name", "Speciality", "Languages", "Next free", "Fee", "Step-free", "Phone"])
    for row, (*words, day, fee, step_free) in enumerate(DOCTORS, 2):
        doctors.append([*words, datetime.datetime(2026, 4, day, 9, 30), fee, step_free, 1632960000 + row])
        doctors.cell(row, 5).number_format, doctors.cell(row, 7).number_format = '"£"#,##0.00', "00000 000000"
    for row in [["Test", "Kind", "Price"], *TESTS]:
        tests.append(row)
    Path("clinic").mkdir()
    book.save("clinic/clinic.xlsx")
    draft = db.draft_schema("clinic").replace("# book", "confirm = true\nbook", 1)
    Path("clinic/schema.toml").write_text(draft, encoding="utf-8")
    return {"task": "custom", "data": "clinic"}


def test_the_draft_is_read_as_it_was_meant(clinic):
    findings = db.check("clinic")
    assert findings.rows == {"doctor": 6, "test": 4} and findings.sources["test"] == "clinic.xlsx, sheet 'Tests'"
    assert findings.columns["doctor"] == {
        "speciality": "text, 3 distinct, such as 'skin'",
        "languages": "lists of 3 distinct values, such as ['Urdu', 'Polish', 'English']",
        "next free": "date, on or before, from '2026-04-03 09:30' to '2026-04-28 09:30'",
        "fee": "number, at most, from '£30.00' to '£1,200.00'",
        "step-free": "yes or no, 2 distinct, such as 'Y'",
        "name": "text, 6 distinct, such as 'Dr Alder'",
        "phone": "text, 6 distinct, such as '01632 960002'",
    }
    assert "doctor: languages is unknown in 1 of 6 rows (1 'not available')" in findings.warnings


def test_the_rule_system_serves_it(clinic):
    played = db.evaluate("rule", dialogues=200, **clinic)
    wishes = {d["goal"].get("doctor", {"info": {}})["info"].get("languages", "").lower() for d in played.dialogues}
    assert played.summary["success"] == 1 and wishes == {"", "english", "polish", "urdu"}

    info = {"languages": "polish", "next free": "9 April 2026", "fee": "£100", "step-free": True, "speciality": "eyes"}
    goals = [{"doctor": {"info": info, "reqt": ["phone"]}}]
    (dialogue,) = db.evaluate("rule", goals=goals, **clinic).dialogues
    assert ["Inform", "doctor", "phone", "01632 960006"] in [act for turn in dialogue["turns"] for act in turn["sys"]]


@pytest.mark.parametrize("system", ["rule", "random", "dump"])
def test_the_engine_and_the_scorer_agree_on_it(clinic, system):
    from dialogbench.runs.task import build_task

    task = build_task("custom", {"data": "clinic", "noise": 0.2, "user": "mixed"})
    scored = [dialogue["success"] for dialogue in task.evaluate(system, "test", 200, None, 0).dialogues]
    assert task.solved(system, "test", 200, 1)[0].tolist() == scored


def unsolvable(schema, *wishes):
    Path("schema.toml").write_text(schema)
    Path("goals.test.jsonl").write_text("\n".join(json.dumps({"cafe": wish}) for wish in wishes))
    return db.check(".").unsolvable


@pytest.mark.filterwarnings("ignore:t.json, row 2 has nothing")
def test_lists_units_and_unknowns_in_goals():
    cafes = [{"dishes": ["soup", "pie, hot"], "loaf": "1.2 kg"}, {"dishes": [], "loaf": "2 kg"}]
    Path("t.json").write_text(json.dumps(cafes))
    schema = '[domains.cafe]\ntable = "t.json"\nsearch = ["dishes", "loaf"]\nrequest = ["loaf"]\n'
    wishes = [{"dishes": "pie, hot"}, {"dishes": "pie"}, {"dishes": "unknown"}, {"loaf": "1200 g"}, {"loaf": "500 g"}]
    found = unsolvable(schema + 'compare = { loaf = "at most" }', *({"info": w, "reqt": ["loaf"]} for w in wishes))
    assert [why.split(" = ")[1] for why in found] == ["pie", "unknown", "500 g"]


def test_a_list_that_the_schema_does_not_declare_is_pointed_out():
    Path("t.csv").write_text('dishes,phone\n"soup, pie",1\ntart,2\n')
    schema = '[domains.cafe]\ntable = "t.csv"\nsearch = ["dishes"]\nrequest = ["phone"]\n'
    wish = {"info": {"dishes": "soup"}, "reqt": ["phone"]}
    with pytest.warns(UserWarning, match="row 2, column 'dishes': 'soup, pie' is taken for one value"):
        assert unsolvable(schema, wish)
    assert not unsolvable(schema + 'several = { dishes = "," }', wish)


def test_a_goal_that_is_too_long_for_the_turn_cap_is_set_aside():
    columns = [f"c{number}" for number in range(20)]
    Path("t.csv").write_text(",".join(["kind", *columns]) + "\n" + ",".join(["tea"] + ["x"] * 20))
    schema = f'[domains.cafe]\ntable = "t.csv"\nsearch = ["kind"]\nrequest = {columns}'
    found = unsolvable(schema, *({"info": {"kind": "tea"}, "reqt": columns[:count]} for count in (19, 20)))
    assert found == ["test goal 2, cafe: the goal needs more than the 20 replies that a user waits for"]
    summary = db.evaluate("rule", "custom", data=".", user="standard").summary
    assert (summary["success"], summary["goals_set_aside"]) == (1, 1)


def test_thousands_of_names_are_indexed_at_once():
    rows = [f"Cafe {n // 2},{'north' if n % 3 else 'none'},{n if n % 7 else ''}" for n in range(10_500)]
    Path("t.csv").write_text("\n".join(["name,area,phone", *rows]))
    schema = '[domains.cafe]\ntable = "t.csv"\nname = "name"\nsearch = ["name", "area"]\nrequest = ["phone"]'
    Path("schema.toml").write_text(schema)
    goals = [{"cafe": {"info": {"name": name, "area": "north"}, "reqt": ["phone"]}} for name in ("CAFE 3", "Cafe 5002")]
    played = db.evaluate("rule", "custom", data=".", goals=goals, user="standard")
    told = [act[3] for d in played.dialogues for turn in d["turns"] for act in turn["sys"] if act[2] == "phone"]
    assert played.summary["success"] == 1 and told == ["unknown", "10004"]


@pytest.mark.parametrize("system", ["pretrained", "rule"])
def test_a_person_can_chat_with_it(clinic, system):
    desk = db.responder(system, **clinic)
    assert "Dr Elm" in desk.chat("I need an eye doctor who speaks Polish, by 10 April, for no more than £100")
    assert "01632 960006" in desk.chat("how do I ring them?") and "Urdu, Polish" in desk.chat("What languages?")
    assert "friday or saturday" in desk.chat("Book it for Monday")
    assert "reference" not in desk.chat("friday, then") and "reference" in desk.chat("yes")
    assert "£15.50" in desk.chat("How much is the iron test?")
    assert db.evaluate(system, channel="words", user="mixed", dialogues=40, **clinic).summary["success"] >= 0.95
