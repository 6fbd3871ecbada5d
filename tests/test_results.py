"""Folders of results: whose they are, that they lose nothing, and that they open by themselves."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from conftest import manual

import dialogbench as db
from dialogbench.api.studies.suite import play_world
from dialogbench.core.registry import TASKS
from dialogbench.runs.opening import open_result
from scripts.endpoints import serving
from scripts.write_fixtures import FIXTURES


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


def test_tries_belong_to_any_task(monkeypatch):
    monkeypatch.setitem(TASKS.data, "lamps", None)
    exec(manual("extending.md", "class Lamps"), {"__name__": "mine"})
    answers = itertools.cycle([1, 0])

    def right_every_other_time(obs, mask):
        return (obs.argmax(1) + next(answers)) % 3

    summary = db.evaluate(right_every_other_time, "lamps", dialogues=6, tries=2, out_dir="out").summary
    assert [summary[name] for name in ("dialogues", "success", "pass^1", "pass^2")] == [12, 0.5, 0.5, 0]
    assert repr(db.show("out")).startswith("Success 0.500")


def opens_by_itself(folder, word):
    """In `show` and in every way of asking `explore`."""
    assert word in db.show(folder)._repr_html_()
    for bench in (db.explore(folder), db.explore(transcripts=folder), db.explore(task="town", transcripts=folder)):
        assert word in bench.panel(0).picture.value and not bench.errors + bench.panel(0).errors + bench.panel(1).errors
    return bench.panel(0).picture.value


def test_a_spreadsheet_s_evaluation_opens_by_its_folder_alone_from_anywhere(bike_shop, monkeypatch):
    played = db.evaluate("rule", "custom", data=shutil.copytree(bike_shop, "shop"), dialogues=2, out_dir="evals/a")
    played.save("evals/b")
    monkeypatch.chdir("evals")
    assert "cannot be restored" not in opens_by_itself("a", "Möwe") + opens_by_itself("b", "Möwe")
    assert db.score("a").summary["fingerprint"] == played.summary["fingerprint"]
    Path("../shop").rename("moved")
    bench = db.explore("a")
    assert "Give its new place as `data`" in bench.message.value and not bench.panels
    assert "Möwe" in db.show("a", data="moved")._repr_html_() and not db.explore("a", data="moved").errors


def test_a_cell_of_today_s_or_an_earlier_benchmark_opens_by_its_folder_alone():
    play_world("rule", "0", "small", "generated 1001", {}, "new", "cpu", 1)
    assert "cannot be restored" not in opens_by_itself("new/generated-1001/noise-0.3", "Inform")
    old = FIXTURES / "0.2.0-results/benchmark"
    assert open_result(old / "generated-1001/standard", with_task=True)._task.settings.world_seed == 1001
    assert "version 1" in repr(db.show(old)) and not db.explore(old).errors


def test_opening_a_folder_runs_no_code_that_it_names():
    Path("trap.py").write_text("open('ran', 'w')\nclass User:\n    def respond(self, acts): return []")
    db.evaluate("rule", dialogues=1, out_dir="out")
    setup = json.loads(Path("out/setup.json").read_text())
    setup["settings"]["user"] = "trap.py:User"
    Path("out/setup.json").write_text(json.dumps(setup))
    assert db.show("out") and not db.explore("out").errors and not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:.*is read as")
def test_a_stray_mark_makes_no_new_value(bike_shop):
    clean = db.evaluate("rule", "custom", data=bike_shop, dialogues=3).summary
    table = bike_shop / "bikes.csv"
    table.write_text(table.read_text("utf-8").replace("cargo", "cargo.", 1).replace("red", "red ;", 1), "utf-8")
    assert "'cargo.' is read as 'cargo'" in repr(db.check(bike_shop))
    assert db.evaluate("rule", "custom", data=bike_shop, dialogues=3).summary == clean
