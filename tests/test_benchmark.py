"""The benchmark: its suite, its workers, partial scores, and verifying a folder."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import manual

import dialogbench as db
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.redoing import departure
from dialogbench.acts.task.suites import FULL, OFFLINE, SMALL
from dialogbench.core.files import digest_of_lines
from dialogbench.core.registry import SUITES
from scripts.endpoints import RuleAgent, serving

HERE = {"jobs": 0, "progress": False}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return db.benchmark("rule", "small", out_dir=tmp_path_factory.mktemp("benchmark"), **HERE)


@pytest.fixture
def folder(played, tmp_path):
    return shutil.copytree(played.path, tmp_path / "copy")


@pytest.fixture
def town_alone(monkeypatch):
    monkeypatch.setitem(
        SUITES.data, "small", replace(SMALL, cells=[replace(cell, goals=2) for cell in SMALL.cells[:3]])
    )
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def test_the_suite_is_frozen(played):
    assert played.summary["fingerprint"] == "340f7d33f7710dc2", "the suite has changed, and needs a new version"


def test_the_score_is_the_mean_of_ordinary_evaluations(played):
    alone = db.evaluate("rule", user="standard", noise=0.3, dialogues=10, tries=4).summary
    assert [played.rows[2][name] for name in ("success", "pass^4")] == [alone["success"], alone["pass^4"]]
    summary, (low, high) = played.summary, played.summary["score_ci"]
    assert low < summary["score"] == pytest.approx(sum(row["success"] for row in played.rows) / 6) and high <= 1
    assert summary["pass^4"] < summary["score"] < 1 and summary["dialogues"] == 240
    assert sum(summary["failures"].values()) == round(240 * (1 - summary["score"]))
    assert db.benchmark("dump", "small", **HERE).summary["score"] < summary["score"] - 0.4


def test_workers_play_only_what_is_missing_and_give_the_same_result(played, folder):
    shutil.rmtree(folder / "town/reticent")
    kept = (folder / "town/standard/result.json").stat().st_mtime_ns
    assert db.benchmark("rule", "small", out_dir=folder, jobs=1, progress=False).rows == played.rows
    assert (folder / "town/standard/result.json").stat().st_mtime_ns == kept
    assert "does benchmark" in (folder / "logs/town.log").read_text()
    with pytest.raises(db.DialogbenchError, match="holds another benchmark"):
        db.benchmark("dump", "small", out_dir=folder)


def test_cells_that_a_system_cannot_play_are_named_and_leave_it_without_a_score():
    run = db.train("mle", network="mlp", preset="smoke", noise=0.1, user="terse", progress=False)
    found = db.benchmark(run, "small", **HERE)
    assert found.summary["score"] is found.summary["pass^4"] is None and 0 <= found.summary["partial_score"] <= 1
    assert found.summary["unplayed"] == [cell.name for cell in SMALL.cells[3:]]
    for text in (repr(found), found._repr_html_(), (found.path / "benchmark.md").read_text()):
        assert "has no score" in text and "Not played in generated 1001" in text and "another world" in text
    assert db.verify(found.path).summary == found.summary


def test_a_corpus_that_is_not_given_is_never_downloaded(monkeypatch):
    monkeypatch.setitem(SUITES.data, "full", replace(FULL, cells=[SMALL.cells[0], FULL.cells[-1]]))
    assert db.benchmark("rule", **HERE).rows[1]["unplayed"] == "`data` names no folder for camrest."


def test_plain_python_and_a_language_model_play_and_are_verified(town_alone):
    exec(manual("participants.md", "class MySystem"), own := {"__name__": "mine"})
    with serving(RuleAgent()) as server:
        for system in (own["MySystem"], db.LLM("m", server.url)):
            found = db.benchmark(system, "small", progress=False)
            assert found.rows[0]["success"] == 1 and db.verify(found.path).rows == found.rows


def test_a_fault_in_a_system_stops_the_benchmark(town_alone):
    class Broken:
        def respond(self, acts):
            raise KeyError("oops")

    with pytest.raises(db.DialogbenchError, match=r"(?s)The cell town, standard: .*oops"):
        db.benchmark(Broken, "small", **HERE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"system": "rulle"}, "Did you mean 'rule'"),
        ({"suite": "smal"}, "Did you mean 'small'"),
        ({"data": "a/folder"}, "`data` maps multiwoz"),
        ({"data": {"sgd": "nowhere"}}, "does not exist"),
        ({"system": 3}, "3"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(db.DialogbenchError, match=message):
        db.benchmark(**{"system": "rule"} | arguments)
    assert not list(tmp_path.iterdir())


def test_a_booking_of_one_of_two_equal_rows_is_played_again_as_it_was():
    cell = next(cell for cell in OFFLINE.cells if cell.name == "generated 1001, mixed")
    task, played = cell.task({}), db.evaluate("pretrained", **cell.settings({}), dialogues=300).dialogues
    twins = [
        dialogue
        for dialogue in played
        if any(len(task.game.tables[b["domain"]].rows_holding(b["row"])) > 1 for b in dialogue["bookings"])
    ]
    assert twins
    for dialogue in twins:
        assert departure(Conversation(task.game, task.settings, dialogue["goal"], dialogue["id"]), dialogue) is None


def failure(dialogues):
    return next(dialogue for dialogue in dialogues if not dialogue["success"])


def swap_in_a_success(dialogues):
    wrong, right = failure(dialogues), next(dialogue for dialogue in dialogues if dialogue["success"])
    dialogues[dialogues.index(wrong)] = right | {"id": wrong["id"], "try": wrong.get("try", 0)}


def reuse_another_try(dialogues):
    wrong, right = next(
        (a, b) for a in dialogues for b in dialogues if a["goal"] == b["goal"] and b["success"] > a["success"]
    )
    dialogues[dialogues.index(wrong)] = right | {"id": wrong["id"], "try": wrong.get("try", 0)}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda dialogues: dialogues.remove(failure(dialogues)), "holds 39 of 40 dialogues"),
        (lambda dialogues: failure(dialogues).update(success=True), "another verdict than it earns"),
        (lambda dialogues: dialogues[0]["turns"].pop(), "departs from dialogue 0"),
        (lambda dialogues: dialogues[0]["turns"][0]["usr"].pop(), "departs from dialogue 0 at turn 0"),
        (swap_in_a_success, "another goal|departs"),
        (reuse_another_try, "departs"),
    ],
)
def test_an_edit_fails_verification_even_with_a_new_checksum(folder, edit, message):
    path = folder / "town/noise-0.3/transcripts.jsonl"
    edit(dialogues := [json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(dialogue) + "\n" for dialogue in dialogues))
    with pytest.raises(db.DialogbenchError, match="town, noise 0.3 fails: its transcripts have changed"):
        db.verify(folder)
    record = json.loads((folder / "benchmark.json").read_text())
    record["rows"][2]["checksum"] = digest_of_lines(path.read_bytes())
    (folder / "benchmark.json").write_text(json.dumps(record))
    with pytest.raises(db.DialogbenchError, match=message):
        db.verify(folder)


def test_an_edited_score_or_a_dropped_cell_fails_and_other_line_ends_do_not(played, folder):
    for path in folder.rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert db.verify(folder).summary == played.summary
    record = json.loads((folder / "benchmark.json").read_text())
    record["summary"]["score"] += 0.01
    (folder / "benchmark.json").write_text(json.dumps(record))
    with pytest.raises(db.DialogbenchError, match="its figures are not those of the dialogues"):
        db.verify(folder)
    shutil.rmtree(folder / "town/reticent")
    with pytest.raises(db.DialogbenchError, match="town, reticent fails"):
        db.verify(folder)


def score(system, **more):
    return db.benchmark(system, "small", **HERE, **more).summary["score"]


def test_a_served_model_is_played_anew_and_another_is_refused_its_folder(town_alone):
    with serving(RuleAgent()) as server:
        first = db.benchmark(db.LLM("m", server.url), "small", **HERE)
        server.answer, server.requests = lambda request: {"content": "Goodbye."}, []
        assert score(db.LLM("m", server.url), out_dir=first.path) == first.summary["score"] > 0.5
        for other in (
            db.LLM("n", server.url),
            db.LLM("m", server.url, prompt="Be rude."),
            db.LLM("m", server.url, top_p=1),
        ):
            with pytest.raises(db.DialogbenchError, match="another benchmark: system_hash"):
                score(other, out_dir=first.path)
        assert not server.requests and score(db.LLM("m", server.url)) == 0


def test_code_whose_weights_file_changed_is_played_anew(town_alone):
    Path("mine.py").write_text(
        "import pathlib, dialogbench as db\n"
        "def build(tools): return db.responder(pathlib.Path('weights').read_text(), tools=tools)"
    )
    scores = []
    for weights in ("silent", "rule"):
        Path("weights").write_text(weights)
        scores.append(score("mine.py:build"))
    assert scores[0] == 0 < 0.5 < scores[1]


def test_agents_of_runs_are_told_apart_and_only_the_same_one_is_reused(town_alone):
    quick = {"preset": "smoke", "steps": 64, "network": "slots", "progress": False}
    runs = db.train("dqn", **quick), db.train("ppo", init="pretrained", **quick)
    bad, good, again = (db.benchmark(run.agent(), "small", **HERE) for run in (*runs, runs[1]))
    assert bad.summary["score"] < good.summary["score"] == score(runs[1])
    assert bad.path != good.path == again.path


def test_turns_and_empty_replies_stand_beside_the_score(played, town_alone):
    silent = db.benchmark("silent", "small", **HERE)
    assert (silent.summary["empty_replies"], played.summary["empty_replies"]) == (1, 0)
    assert played.rows[0]["turns"] == pytest.approx(
        db.evaluate("rule", user="standard", dialogues=10, tries=4).summary["turns"]
    )
    assert "100% have an empty reply" in repr(silent) and "empty replies" in silent._repr_html_()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("town/standard/transcripts.jsonl", lambda text: "".join(text.splitlines(True)[:-1])),
        ("town/standard/transcripts.jsonl", lambda text: text[:-20]),
        ("town/standard/transcripts.jsonl", lambda text: '{"id": 0}\n' + text.partition("\n")[2]),
        ("town/standard/result.json", lambda text: "[]"),
        ("setup.json", lambda text: "[]"),
        ("setup.json", lambda text: "{}"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage):
    (folder / name).write_text(damage((folder / name).read_text()))
    with pytest.raises(db.DialogbenchError, match=name):
        db.benchmark("rule", "small", out_dir=folder, **HERE)


def test_another_version_is_shown_as_recorded_and_only_its_checksums_are_checked(folder, monkeypatch):
    monkeypatch.setitem(SUITES.data, "small", replace(SMALL, version=SMALL.version + 1, cells=SMALL.cells[:1]))
    with pytest.warns(UserWarning, match="only the checksums were checked"):
        found = db.verify(folder)
    assert found.summary == json.loads((folder / "benchmark.json").read_text())["summary"] and "checksums" in repr(
        found
    )
    (folder / "town/reticent/transcripts.jsonl").write_text("{}")
    with pytest.raises(db.DialogbenchError, match="town, reticent fails: its transcripts have changed"):
        db.verify(folder)
