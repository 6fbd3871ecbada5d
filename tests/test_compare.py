"""Comparisons and cross-play: the figures, the report, and what is refused."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_learners import QUICK

import dialogbench as db
from dialogbench.core.intervals import Bootstrap

FORMULA, MARKUP = '=HYPERLINK("x");@a', "_<b>50%|$\\frac{$ [c](d)\n& *e*"
ARMS = {FORMULA: {"algo": "mle", "lr": [1e-9, 0.01]}, MARKUP: {"algo": db.MLE, "steps": 2000, "mask": False}}
SHARED = QUICK | {"hidden": 32, "demonstration_steps": 1000, "jobs": 0}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return db.compare(ARMS, [0, 1], runs_dir=tmp_path_factory.mktemp("runs"), threshold=0.1, **SHARED)


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    """Drawing is slow, and `swept` has done it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def outcomes(runs):
    return np.array([[dialogue["success"] for dialogue in run.dialogues] for run in runs], float)


def test_the_rows_are_those_of_the_runs_chosen_on_dev(swept):
    assert [(row["settings"], row["chosen"]) for row in swept.grid] == [("lr=1e-09", False), ("lr=0.01", True)]
    first, second = swept.runs.values()
    best = [max(row["success"] for row in run.metrics if row["kind"] == "dev") for run in first]
    assert swept.grid[1]["dev_success"] == pytest.approx(np.mean(best)) and first[0].settings["lr"] == 0.01
    for row, runs in zip(swept.rows, (first, second), strict=True):
        assert [run.settings["seed"] for run in runs] == [0, 1] and row["steps"] == runs[0].result["steps"]
        assert row["success_low"] <= row["success"] == pytest.approx(outcomes(runs).mean()) and row["seeds"] == 2
    (gap,) = swept.differences
    assert gap["difference"] == pytest.approx(outcomes(first).mean() - outcomes(second).mean())
    assert 0 < gap["difference_low"] < gap["difference"] < gap["difference_high"] and gap["chance"] == 1
    arrivals = [next(r["step"] for r in run.metrics if r["kind"] == "dev" and r["success"] >= 0.1) for run in first]
    assert (swept.rows[0]["reached"], swept.rows[0]["steps_to_threshold"]) == (2, np.mean(arrivals))
    assert (swept.rows[1]["reached"], swept.rows[1]["steps_to_threshold"]) == (0, None)


def test_test_scores_never_choose(swept):
    shutil.copytree(swept.path.parent, "runs")
    for run in map(db.load, Path("runs").glob("town-*")):
        perfect = run.settings["lr"] == 1e-9
        (run.path / "result.json").write_text(json.dumps(run.result | {"success": float(perfect)}))
        lines = [json.dumps(dialogue | {"success": perfect}) for dialogue in run.dialogues]
        (run.path / "transcripts.jsonl").write_text("\n".join(lines))
    again = db.compare(ARMS, [0, 1], **SHARED)
    assert again.grid == swept.grid and again.rows[0]["success"] == 0


def test_unequal_terms_are_flagged(swept):
    assert {flag.split(" is ")[0] for flag in swept.flags[:-1]} == {
        "The arms differ in mask: mask",
        "The arms differ in budget: steps",
        "The arms differ in budget: grid points",
    }
    assert "fewer than three seeds" in swept.flags[-1]
    paid = {"usual": {}, "cheap": {"act_cost": 0}, "own": {"reward": lambda obs, action, step: step.reward}}
    flags = db.compare(paid, [0], algo="mle", **SHARED | {"steps": 256}).flags
    assert [flag.split(": ")[0] for flag in flags[:-1]] == ["The arms differ in reward"] * 2


def test_names_stay_text(swept):
    files = {path.name for path in swept.path.iterdir()}
    report, latex = ((swept.path / name).read_text() for name in ("report.md", "tables.tex"))
    assert set(re.findall(r"!\[[\w ]+\]\((.*)\)", report)) == {f"{name}.png" for name in swept.figures} < files
    assert r"| \_&lt;b&gt;50%\|\$\\frac{\$ \[c\](d) &amp; \*e\* | 2 |" in report and "<b>" not in report
    assert r"\_\textless{}b\textgreater{}50\%\textbar{}\$\textbackslash{}frac\{\$ {[}c{]}(d) \& {*}e{*} & 2 &" in latex
    assert "<b>50" not in swept._repr_html_() and "differ in mask" in report and "differ in mask" in latex
    for name in ("scores", "differences", "grid", "curves"):
        with (swept.path / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            assert next(csv.DictReader(file))["arm"] == "'=HYPERLINK(\"x\");'@a"


def test_finished_folders_give_the_same_rows(swept):
    named = {name: [str(run.path) for run in runs] for name, runs in swept.runs.items()}
    assert db.compare(named, threshold=0.1).rows == swept.rows
    shutil.copytree(swept.path.parent, "found")
    (next(Path("found").glob("*seed1*-2000steps")) / "result.json").unlink()
    older = next(Path("found").glob("*seed0*-4000steps")) / "config.json"
    older.write_text(older.read_text().replace('"weight_decay": 0.0,', ""))  # as if that setting came later
    found = db.compare("found")
    assert sorted(row["seeds"] for row in found.rows) == [1, 2, 2] and "left out" in found.flags[0]
    assert all(row["arm"].startswith("mle ") and "lr=" in row["arm"] for row in found.rows)


def test_fingerprints_are_never_mixed(swept):
    with pytest.raises(db.DialogbenchError, match="noise is 0.0 in one and 0.2 in the other"):
        db.compare({"clear": {}, "noisy": {"noise": 0.2}}, **QUICK)
    with pytest.raises(db.DialogbenchError, match="its own partner"):
        db.compare("dqn,madpl", **QUICK)
    assert not Path("runs").exists()
    db.evaluate("rule", dialogues=50, noise=0.2).save("rule")
    arms = {"learned": swept.runs[FORMULA], "rule": "rule"}
    with pytest.raises(db.DialogbenchError, match="different fingerprints"):
        db.compare(arms)
    alike = db.compare(arms, test_on='{"noise": 0.2}', metric="concise_success")
    played = [db.evaluate(run, noise=0.2, dialogues=50).summary["concise_success"] for run in arms["learned"]]
    assert alike.rows[0]["concise_success"] == pytest.approx(np.mean(played)) and alike.rows[1]["seeds"] == 0


@pytest.mark.parametrize(
    ("arms", "settings", "message"),
    [
        ({"a": {}, "b": {"lr": [0.1, -1]}}, {}, "Arm 'b': Setting lr is -1"),
        ({"a": {"lr": []}}, {}, "has 0 points"),
        ({"a": {"seed": 3}}, {}, "Use `seeds`"),
        ("dqn", {"seeds": [1, 1]}, "different numbers"),
        ("dqn", {"jobs": -1}, "jobs is -1"),
        ("dqn", {"test_on": {"noyse": 1}}, "test_on: .*Did you mean 'noise'"),
        ("no/such/folder", {}, "no run folder at or under"),
        ('{"a": {"lr": 1}', {}, "arms is not valid JSON"),
        ({}, {}, "nothing to compare"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arms, settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.compare(arms, **settings)
    assert not list(Path().iterdir())


def test_runs_that_are_not_one_arm_are_refused(swept):
    first, second = swept.runs.values()
    shutil.copytree(first[0].path, "copy")
    for arms, settings, message in [
        ({"a": [first[0], second[1]]}, {}, "its runs differ in"),
        ({"a": [first[0], "copy"]}, {}, "the same seed"),
        ({"a": first}, {"noise": 0.1}, "use `test_on`"),
        ({"a": first}, {"metric": "sucess"}, "Did you mean 'success'"),
        ({"a": first}, {"out_dir": "copy"}, "is a run folder"),
    ]:
        with pytest.raises(db.DialogbenchError, match=message):
            db.compare(arms, **settings)


def test_intervals_cover_the_truth(monkeypatch):
    """Seeds and goals both matter in these made-up arms, whose true difference is 0."""
    monkeypatch.setattr("dialogbench.core.intervals.DRAWS", 200)
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        goals = rng.normal(size=30)
        arms = {name: goals + 0.3 * rng.normal(size=(10, 1)) + 0.1 * rng.normal(size=(10, 30)) for name in "ab"}
        drawn = Bootstrap(arms, range(30))
        covered.append([low < 0 < high for _, low, high in (drawn.score("a"), drawn.difference("a", "b"))])
    assert all(0.88 < share < 0.99 for share in np.mean(covered, 0))


def test_crossplay_agrees_with_evaluate(swept):
    pair = [db.train("madpl", seed=seed, hidden=16, **QUICK | {"steps": 256}) for seed in (0, 1)]
    systems = {FORMULA: swept.runs[FORMULA], "pair": pair, "rule": "rule"}
    played = db.crossplay(systems, tries=2, dialogues=40, out_dir="cross")
    cells = {(row["system"], row["user"]): row for row in played.rows}
    assert len(cells) == 3 * 10 and {path.suffix for path in Path("cross").iterdir()} == {".md", ".csv", ".tex"}
    for user, settings in {
        "fickle": [{"user": "fickle"}] * 2,
        "noise 0.3": [{"user": "standard", "noise": 0.3}] * 2,
        "user of pair": [{"user": pair[1]}, {"user": pair[0]}],
    }.items():
        for name, agents in {FORMULA: systems[FORMULA], "rule": ["rule"] * 2}.items():
            tries = [
                outcomes([db.evaluate(agent, dialogues=40, seed=seed, **own) for seed in (0, 1)])
                for agent, own in zip(agents, settings, strict=True)
            ]
            assert cells[name, user]["success"] == pytest.approx(np.mean(tries))
            assert cells[name, user]["pass_k"] == pytest.approx(np.min(tries, 1).mean())
    assert 0 < cells["rule", "noise 0.3"]["pass_k"] < cells["rule", "noise 0.3"]["success"]


def test_crossplay_refuses_two_worlds(swept, bike_shop):
    other = db.train("mle", "custom", data=bike_shop, **QUICK | {"steps": 256})
    with pytest.raises(db.DialogbenchError, match="differ in world"):
        db.crossplay({"town": swept.runs[FORMULA], "shop": other})
    with pytest.raises(db.DialogbenchError, match="User 'trese'.*Did you mean 'terse'"):
        db.crossplay("rule", "trese")
