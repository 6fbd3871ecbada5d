"""What a release stored opens whole in every later one, and is never rewritten by being opened."""

import contextlib
import json
import shutil
import warnings
from pathlib import Path

import pytest

import dialogbench as db
from dialogbench.acts.task.task import ActTask
from dialogbench.core.files import read_json
from dialogbench.core.records import read_records, write_records
from dialogbench.core.registry import ALGORITHMS, TASKS
from dialogbench.runs.checkpoint import load_checkpoint, save_checkpoint, tensors_in
from dialogbench.runs.plan import RunSettings, make_plan
from dialogbench.runs.run import checkpoint_path, weights_of, world_id
from dialogbench.runs.user_code import code_hash
from dialogbench.runs.variants import for_task
from scripts.endpoints import serving
from scripts.write_fixtures import FIXTURES, TINY

RUNS = sorted(path.parent for path in FIXTURES.glob("*/*/config.json") if read_json(path)["settings"]["task"] in TASKS)
RESULTS = FIXTURES / "0.2.0-results"
EVALUATIONS = sorted(path.parent for path in FIXTURES.glob("*-results/*/result.json"))


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


pytestmark = pytest.mark.filterwarnings("ignore:.*begun by other dialogbench code")


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@each(RUNS)
def test_a_stored_run_has_exactly_todays_settings(folder):
    """If this fails, a setting came or went without a step in its owner's `migrations` notebook."""
    settings = db.load(folder, "cpu").settings
    task = TASKS[settings["task"]]
    groups = RunSettings, task.Settings, for_task(ALGORITHMS[settings["algo"]], task).Settings
    assert settings.keys() == {name for group in groups for name in group.model_fields}
    for group in groups:
        group.among(settings)


@each(RUNS)
def test_a_stored_run_opens_whole_and_goes_on(folder):
    run = db.load(shutil.copytree(folder, "run"), "cpu")
    result, metrics, stored = run.result, run.metrics, run.dialogues
    assert result == json.loads((folder / "result.json").read_text()) and db.show(run)._repr_html_()
    assert len(metrics) == len((folder / "metrics.jsonl").read_text().splitlines())
    assert len(stored) == result["dialogues"] and run.agent(checkpoint="last").step == result["steps"]
    again = db.evaluate(run, dialogues=len(stored))
    if again.summary["fingerprint"] == result["fingerprint"]:
        played = next(key for key in ("log", "turns", "goals", "steps") if key in stored[0])
        assert [d[played] for d in again.dialogues] == [d[played] for d in stored]
    else:
        assert "protocol_version" in result, "only the rules of acts and of text have changed"
    given = ("algo", "task", "device", "progress", *run.config["given"])
    command = {name: run.settings[name] for name in given} | {"run_dir": "run"}
    assert db.train(**command).result == result and contents("run") == contents(folder)

    before = dict(tensors_in(weights_of(run, "last")[1]))
    longer = db.train(**command | {"steps": 2 * result["steps"]})
    assert {name for name, value in run.settings.items() if longer.settings[name] != value} <= {"steps", "run_dir"}
    assert longer.result["steps"] > result["steps"] and longer.metrics[: len(metrics)] == metrics
    assert any(not weight.equal(before[name]) for name, weight in tensors_in(weights_of(longer, "last")[1]))
    told = any(f"begun by dialogbench {folder.parent.name}" in note for note in longer.result["notes"])
    assert told == (folder.parent.name != db.__version__)


def test_a_run_whose_transcripts_were_cut_says_so():
    run = db.load(shutil.copytree(FIXTURES / "0.2.0/acts", "run"), "cpu")
    write_records(run.path / "transcripts.jsonl", run.dialogues[:-1])
    with pytest.raises(db.DialogbenchError, match="transcripts.jsonl is cut short"):
        len(run.dialogues)


def test_a_score_under_other_rules_does_not_choose_the_checkpoint():
    run = db.load(shutil.copytree(FIXTURES / "0.2.0/acts", "run"), "cpu")
    last, world = checkpoint_path(run.path, None), world_id("town", run.spec)
    state = load_checkpoint(last, world)
    state["position"]["best"][0][:-1] = [2.0, 2.0]
    save_checkpoint(last, state, world)
    db.train("dqn", run_dir="run", steps=512, progress=False)
    assert load_checkpoint(last, world, "position")["best"][0][0] <= 1


def test_a_changed_default_neither_stops_a_run_nor_changes_it(monkeypatch):
    class Mine(db.DQN):
        class Settings(db.DQN.Settings):
            delta: float = 0.5

    command = TINY | {"run_dir": "run", "num_envs": 4}
    first, before = db.train(Mine, **command), code_hash(Mine)
    monkeypatch.setattr(Mine.Settings.model_fields["gamma"], "default", 0.123)
    assert code_hash(Mine) == before
    monkeypatch.setattr(ActTask, "learner_defaults", classmethod(lambda *_: {"gamma": 0.123}))
    assert make_plan({"algo": Mine}).settings["gamma"] == 0.123
    assert db.train(Mine, **command | {"steps": 512}).settings["gamma"] == first.settings["gamma"] != 0.123
    with pytest.raises(db.DialogbenchError, match="num_envs was 4"):  # what was given must be given again
        db.train(Mine, **TINY | {"run_dir": "run", "steps": 512})
    monkeypatch.setattr(Mine.Settings.model_fields["delta"], "default", 0.6)
    assert code_hash(Mine) != before


@each(EVALUATIONS)
def test_a_stored_evaluation_opens_as_it_was_recorded(folder):
    stored, folder = folder, shutil.copytree(folder, Path(folder.name))
    recorded = json.loads((folder / "result.json").read_text())
    scored = db.score(folder)
    assert len(scored.dialogues) == recorded["dialogues"]
    for figure in ("book_rate", "recall") if "recall" in recorded else ("success",):
        assert scored.summary[figure] == recorded[figure]
    (row,) = db.compare({"stored": folder}, out_dir="report").rows
    assert row["success"] == recorded["success"]
    bench = db.explore([], transcripts=folder)
    assert not [error for panel in (bench, *bench.panels.values()) for error in panel.errors]
    assert contents(folder) == contents(stored)


def test_strict_transcripts_get_their_bookings_with_or_without_a_protocol():
    saved = read_records(RESULTS / "strict-evaluation/transcripts.jsonl", dict)
    write_records(Path("bare.jsonl"), [{key: dialogue[key] for key in ("goal", "turns")} for dialogue in saved])
    with warnings.catch_warnings(action="error"):  # the tables are the same
        named, bare = db.score(RESULTS / "strict-evaluation"), db.score("bare.jsonl")
    assert named.summary["notes"] == ["Dialogues that were played under strict were scored under grounded."]
    for scored in (named, bare):
        assert (scored.summary["protocol"], scored.summary["book_rate"]) == ("grounded", 1)
        booked = [{booking["domain"] for booking in dialogue.get("bookings", ())} for dialogue in scored.dialogues]
        assert any(booked) and booked == [{name for name in d["goal"] if "book" in d["goal"][name]} for d in saved]


@each(sorted(FIXTURES.glob("*-results/journal")))
def test_a_stored_journal_is_neither_paid_for_again_nor_lost(folder):
    """Under the rules that it was played by, a repeat is free. Under others, it is refused."""
    stored, folder = folder, shutil.copytree(folder, Path("journal"))
    with serving(lambda request: {"content": ""}) as server, contextlib.suppress(db.DialogbenchError):
        assert db.evaluate(db.LLM("m", server.url, parallel=1), dialogues=2, out_dir=folder).summary["success"] == 1
    assert not server.requests
    for name in ("requests.jsonl", "transcripts.jsonl"):
        assert (folder / name).read_bytes() == (stored / name).read_bytes()


@each(sorted(FIXTURES.glob("*-results/benchmark")))
def test_a_stored_benchmark_shows_its_recorded_score_and_notices_an_edit(folder):
    stored, folder = folder, shutil.copytree(folder, Path("benchmark"))
    recorded = json.loads((folder / "benchmark.json").read_text())["summary"]
    verified = db.verify(folder)
    assert {name: verified.summary[name] for name in recorded} == recorded and verified._repr_html_()
    assert contents(folder) == contents(stored)
    cell = folder / "town/standard/transcripts.jsonl"
    cell.write_text(cell.read_text().replace('"Inform"', '"Recommend"', 1))
    with pytest.raises(db.DialogbenchError, match="changed"):
        db.verify(folder)
