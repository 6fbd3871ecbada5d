"""The workbench, driven through its widgets' own callbacks."""

import html
import json
import shutil
from pathlib import Path

import pytest
from matplotlib.text import Text
from test_learners import QUICK

import dialogbench as db
from dialogbench.views.acts.timeline import replayed
from dialogbench.views.curves import draw_curves

NASTY = "<b>x</b> & $y$"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for algo, seed in [("mle", 0), ("dqn", 1), ("dqn", 0)]:
        db.train(algo, seed=seed, run_dir=folder / f"{algo}{seed}", **QUICK)
    return folder


@pytest.fixture
def bench(runs):
    bench = db.explore(runs)
    yield bench
    assert not [error for panel in (bench, *bench.panels.values()) for error in panel.errors]


def said(stepper):
    return [turn[side] for turn in stepper.line.moments[-1].turns for side in ("sys", "usr")]


def test_the_stepper_shows_the_dialogue_that_evaluation_scored(bench, runs):
    stepper, scored = bench.panel(0), db.evaluate(runs / "dqn0", split="dev", dialogues=8, noise=0.2, user="mixed")
    stepper.noise.value, stepper.user.value, stepper.goal.value = 0.2, "mixed", 7
    assert list(stepper.line.moments[-1].turns) == scored.dialogues[7]["turns"]
    assert len(stepper.line.moments[1].scores) == 6 and stepper.line.moments[1].scores[0][0] in stepper.left.value


def each_option(dropdown):
    for option in dropdown.options:
        dropdown.value = option
        yield option


def test_every_setting_of_every_control_works_at_every_move(bench):
    stepper = bench.panel(0)
    stepper.system.value = "rule"
    for beside in stepper.beside.options:
        stepper.beside.value = beside
    for move in range(len(stepper.line.moments)):
        for side in ("sys", "usr", ""):
            stepper.restart()
            stepper.cursor.value, stepper.side.value = move, side
            if side:
                assert stepper.line.moments[stepper.cursor.value].next_side == side and not stepper.line.ended
                stepper.say_button.click()
    for move in (0, 1):
        stepper.cursor.value, composer = move, stepper.composer
        for _ in each_option(composer.domain):
            for _ in each_option(composer.intent):
                for _ in each_option(composer.slot):
                    stepper.line.cut(move).move(composer.acts())


def test_talking_to_the_policy(bench):
    stepper, composer = bench.panel(0), bench.panel(0).composer
    stepper.system.value, stepper.side.value = "rule", "usr"
    composer.domain.value, composer.slot.value, composer.value.value = "ferry", "destination", "Seal Rock"
    composer.add()
    composer.intent.value, composer.slot.value = "Request", "fare"
    composer.add()
    stepper.say_button.click()
    assert (
        said(stepper)[2] == [["Inform", "ferry", "fare", "8 crowns"]] and "The fare is 8 crowns." in stepper.left.value
    )


def test_a_branch_leaves_the_original_alone(bench):
    stepper = bench.panel(0)
    stepper.system.value = "rule"
    before = said(stepper)
    stepper.cursor.value, stepper.composer.domain.value = 3, "general"
    stepper.branch_button.click()
    assert said(stepper) == before and stepper.other.ended and "Anything else?" in stepper.right.value
    assert stepper.other.moments[3] is stepper.line.moments[3]


def test_failures_lead_to_their_turn(bench):
    failures, run = bench.panel(1), bench.runs[bench.choice.value]
    cause, count = max(run.result["failures"].items(), key=lambda pair: pair[1])
    failures.cause.value = cause
    assert len(failures.listing.options) == count > 0
    failures.open()
    dialogue, stepper = run.dialogues[failures.listing.value], bench.panel(0)
    shown = stepper.line.moments[stepper.cursor.value].turns
    assert list(shown) == dialogue["turns"][: dialogue["failure"]["turn"] + 1] and stepper.line.simulated


@pytest.mark.oracle
def test_transcripts_from_another_simulator_open(multiwoz):
    from conftest import shared

    scored = db.score(shared("oracles/multiwoz/dialogues.jsonl.gz"), "multiwoz", data=multiwoz, protocol="convlab2")
    for dialogue in scored.dialogues[:60]:
        line = replayed("saved", "rule", scored._task.game, scored._task.settings, dialogue)
        assert line.dialogue(-1)["success"] == dialogue["success"] and list(line.moments[-1].turns) == dialogue["turns"]
        assert line.moments[-1].talk.obs[0].nonzero()[0].tolist() == dialogue["turns"][-1]["state"]


def test_an_error_is_shown_and_the_dialogue_stays(runs):
    stepper = db.explore(runs).panel(0)
    before, stepper.path.value = stepper.left.value, "<nowhere>.jsonl"
    stepper.box.children[-1].children[1].click()
    assert "&lt;nowhere&gt;.jsonl does not exist" in stepper.message.value and stepper.left.value == before


def test_seeds_share_a_line_and_a_band(runs):
    figure = db.plot_curves(sorted(runs.iterdir()), ["dev success"], x="seconds")
    assert [label.get_text() for label in figure.legends[0].get_texts()] == ["dqn town (2 seeds)", "mle town"]
    assert (len(figure.axes[0].lines), len(figure.axes[0].collections)) == (2, 1)


def test_users_text_stays_text():
    Path("t.csv").write_text(f"name,{NASTY}\n{NASTY},{NASTY}\n")
    Path("schema.toml").write_text(f'[domains."{NASTY}"]\ntable = "t.csv"\nsearch = ["name"]\nrequest = ["{NASTY}"]')
    stepper = db.explore([], "custom", data=".").panel(0)
    stepper.step(99)
    failed = db.evaluate("silent", "custom", data=".", dialogues=2)
    for shown in (stepper.left.value, db.show(failed)._repr_html_()):
        assert html.escape(NASTY) in shown and "<b>x" not in shown and "mathjax_ignore" in shown
    curves = draw_curves({NASTY: [[{"kind": "train", "step": 1, "seconds": 1, NASTY: 1.0}]]})
    for figure in (db.plot_failures(failed), curves):
        drawn = [label._preprocess_math(label.get_text()) for label in figure.findobj(Text) if "x<" in label.get_text()]
        assert drawn and set(drawn) == {(NASTY, False)} and figure._repr_png_()


def test_no_runs_an_empty_run_and_a_half_written_line(runs):
    nothing = db.explore("nowhere")
    assert "No runs were found" in nothing.status.value and "I am looking for" in nothing.panel(0).left.value
    Path("empty").mkdir()
    shutil.copy(runs / "dqn0/config.json", "empty")
    Path("broken").mkdir()
    Path("broken/config.json").write_text("{")
    empty = db.explore(".")
    assert "no checkpoint yet" in empty.status.value and "not valid JSON" in empty.status.value
    assert db.plot_curves("empty").texts[0].get_text() == "Nothing has been logged yet."
    monitor, row = empty.panel(2), json.dumps({"kind": "dev", "step": 5, "seconds": 1, "success": 0.5})
    for written, figures in [(row[:20], ()), (row + "\n" + row[:20], ("dev success",))]:
        Path("empty/metrics.jsonl").write_text(written)
        monitor.tick()
        assert monitor.figures.value == figures
    for bench in (nothing, empty):
        assert not [error for panel in (bench, *map(bench.panel, range(3))) for error in panel.errors]
