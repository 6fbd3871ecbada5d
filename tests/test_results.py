"""Folders of results: whose they are, that they lose nothing, and that they open by themselves."""

import json
from pathlib import Path

import pytest

import dialogbench as db
from scripts.endpoints import serving


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("name", ["transcripts.jsonl", "result.json", "setup.json", "requests.jsonl", "notes.txt"])
def test_a_folder_that_holds_anything_else_is_left_as_it_is(name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"only": "copy"}')
    with pytest.raises(db.DialogbenchError, match="Choose an"):
        db.evaluate("rule", dialogues=2, out_dir="mine")
    assert contents("mine") == {name: b'{"only": "copy"}'}


@pytest.mark.parametrize(
    "other", [{"agent": "dump"}, {"seed": 1}, {"split": "dev"}, {"noise": 0.1}, {"task": "generated"}, {"mask": False}]
)
def test_a_folder_refuses_another_evaluation(other):
    same = {"agent": "rule", "dialogues": 2, "out_dir": "out"}
    db.evaluate(**same)
    before = contents("out")
    with pytest.raises(db.DialogbenchError, match="holds another evaluation"):
        db.evaluate(**same | other)
    assert contents("out") == before


def test_a_folder_refuses_edited_data_but_not_moved_data(bike_shop):
    db.evaluate("rule", "custom", data=bike_shop, dialogues=2, out_dir="out")
    moved = bike_shop.rename("moved")
    db.evaluate("rule", "custom", data=moved, dialogues=3, out_dir="out")
    table = next(moved.glob("*.csv"))
    table.write_text("".join(table.read_text().splitlines(True)[:-1]))
    with pytest.raises(db.DialogbenchError, match="data_hash"):
        db.evaluate("rule", "custom", data=moved, dialogues=3, out_dir="out")


def test_a_folder_grows_and_is_never_shortened_or_given_to_another():
    with serving(lambda request: {"content": "Goodbye."}) as server:
        for agent, folder in ((db.LLM("m", server.url), "model"), ("rule", "rule")):
            for dialogues in (3, 5):
                db.evaluate(agent, dialogues=dialogues, out_dir=folder)
            before = contents(folder)
            with pytest.warns(UserWarning, match="holds 5 dialogues"):
                assert db.evaluate(agent, dialogues=2, out_dir=folder).summary["dialogues"] == 2
            with pytest.raises(db.DialogbenchError, match="holds another result"):
                db.evaluate("dump", dialogues=6).save(folder)
            assert contents(folder) == before and json.loads(before["result.json"])["dialogues"] == 5


def test_a_refused_call_claims_nothing_and_saving_twice_is_harmless():
    with pytest.raises(db.DialogbenchError, match="split"):
        db.evaluate("rule", split="tset", out_dir="out")
    result = db.evaluate("rule", dialogues=2, out_dir="out")
    for folder in ("out", "copy", "copy"):
        result.save(folder)
    assert db.score("copy").dialogues == result.dialogues


def test_a_file_that_was_cut_between_two_lines_is_named():
    db.evaluate("rule", dialogues=3, out_dir="out")
    path = Path("out/transcripts.jsonl")
    path.write_text("".join(path.read_text().splitlines(True)[:2]))
    for read in (db.score, lambda folder: db.compare({"saved": folder})):
        with pytest.raises(db.DialogbenchError, match="transcripts.jsonl is cut short"):
            read("out")


def test_tries_belong_to_any_task():
    once, twice = (db.evaluate("rule", "tree", dialogues=6, tries=tries).summary for tries in (1, 2))
    assert twice["dialogues"] == 12 and twice["pass^2"] == twice["success"] == once["success"]
    assert twice["fingerprint"] != once["fingerprint"]
