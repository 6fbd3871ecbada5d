"""The workbench, driven through its widgets' own callbacks."""

import html
import json
import shutil
import warnings
from pathlib import Path

import ipywidgets
import pytest
from conftest import ROOT, manual, of_family
from matplotlib import font_manager
from matplotlib.text import Text
from test_learners import QUICK

import dialogbench as db
from dialogbench.acts.env import game
from dialogbench.acts.views.replay import replayed
from dialogbench.core.records import write_records
from dialogbench.runs.resolving import resolve_agent
from dialogbench.runs.task import build_task
from dialogbench.views import style
from dialogbench.views.curves import draw_curves, figure_names
from dialogbench.views.glossary import explanation
from dialogbench.views.pages import page_of
from scripts.endpoints import RuleAgent, serving

NASTY = "<b>x</b> & $y$"
OWN = {"__name__": "mine"}
exec(manual("participants.md", "class MySystem", "class MyUser"), OWN)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for algo, seed in [("mle", 0), ("dqn", 1), ("dqn", 0)]:
        db.train(algo, seed=seed, run_dir=folder / f"{algo}{seed}", **QUICK)
    return folder


def errors(bench):
    return [error for panel in (bench, *bench.panels.values()) for error in panel.errors]


@pytest.fixture
def bench(runs):
    bench = db.explore(runs)
    yield bench
    assert not errors(bench)
    bench.close()


def each_option(dropdown):
    for option in dropdown.options:
        dropdown.value = option
        yield option


def keep_one_act(composer):
    while len(composer.acts()) > 1:
        composer.remove(0)


def line_of(stepper, which=0):
    return stepper.lines[which][1]


def test_both_tabs_show_the_dialogues_that_evaluation_scored(bench, runs, monkeypatch):
    stepper, scored = bench.panel(0), db.evaluate(runs / "dqn0", split="dev", noise=0.2, user="mixed", dialogues=40)
    monkeypatch.setitem(game.SAMPLED, "dev", 40)
    bench.choices.noise.value, bench.choices.user.value, bench.choices.split.value = 0.2, "mixed", "dev"
    stepper.number.value, stepper.details.value = 7, True
    assert line_of(stepper).dialogue() == scored.dialogues[7]
    scores = line_of(stepper).moments[-1].scores  # at the very end, too
    assert len(scores) == 6 and scores[0][0] in stepper.internals.value
    failures = bench.panel(1)
    assert len(failures.table.rows) == sum(scored.summary["failures"].values())
    title = f"this run at step {scored.summary['checkpoint']:,} · user: mixed, noise 0.2"
    assert all(title in shown.value for shown in (failures.title, stepper.picture))


class Forgetful:
    """A policy whose choice depends on how many turns it has seen."""

    def reset(self):
        self.turns = 0

    def act(self, obs, mask):
        self.turns += 1
        return mask & (mask.cumsum(1) % 7 == self.turns % 7)


def test_a_branch_with_the_recorded_act_gives_the_recorded_dialogue(runs):
    """The task that replays has the standard user and no noise, so all that differs must come from the transcript."""
    task, policy = build_task("town", {}), db.load(runs / "mle0", "cpu").agent()
    users, refused = [*task.game.protocol.profiles, "mixed"], 0
    systems = [
        *task.scripted,
        policy,
        resolve_agent(Forgetful).player(task),
        resolve_agent(OWN["MySystem"]).player(task),
    ]
    for s, system in enumerate(systems):
        for u, user in list(enumerate(users))[s % 3 :: 3]:
            words, split = {"channel": "words"} if (s + u // 3) % 3 == 0 else {}, ("dev", "test")[s % 2]
            played = build_task("town", {"user": user, "noise": (0, 0.3)[(s + u) % 2]} | words)
            saved = json.loads(json.dumps(played.evaluate(system, split, 1 + (s + u) % 3, None, s).dialogues[-1]))
            line, other = replayed(task, system, saved), replayed(task, "silent", saved)
            assert line.restored and line.own_replies and other.restored, (system, user)
            assert other.own_replies == (not any(turn["sys"] for turn in saved["turns"]))
            index = (5 * s + u) % (len(line.moments) - 2)
            assert line.played_on(index, line.acts_of(index + 1)).dialogue() == saved, (system, user, index)
            refused += any(act[0] == "NoBook" for turn in saved["turns"] for act in turn["sys"])
    assert refused


def test_the_composer_starts_from_the_recorded_move_and_every_option_can_be_said(bench):
    stepper = bench.panel(0)
    bench.choices.system.value = "random"
    page, composer = stepper.page, stepper.page.composer
    whole = line_of(stepper).dialogue()
    for stepper.cursor.value in range(1, 8):
        page.wanted.value = True
        assert composer.acts() == line_of(stepper).acts_of(stepper.cursor.value)
        page.button.click()
        assert line_of(stepper, 1).dialogue() == whole and stepper.cursor.value == stepper.cursor.max
    page.wanted.value = True
    for stepper.cursor.value in (1, 2):
        keep_one_act(composer)
        for _ in each_option(composer.domain):
            for _ in each_option(composer.intent):
                for _ in each_option(composer.slot):
                    line_of(stepper).played_on(
                        stepper.cursor.value - 1, composer.acts(), ("sys", "usr")[1 - stepper.cursor.value % 2]
                    )


def test_either_side_can_be_taken_over_from_the_start_and_restarted(bench):
    stepper = bench.panel(0)
    bench.choices.system.value = "rule"
    page, moves = stepper.page, stepper.cursor.max
    for page.wanted.value, stepper.beside.value in [(True, "run dqn1"), (True, "nobody")]:
        assert len(stepper.lines) == 1 + (stepper.beside.value != "nobody")
    for move in (0, 2, moves):
        for side in ("sys", "usr"):
            stepper.load()
            stepper.cursor.value, page.side.value = move, side
            assert line_of(stepper).moments[stepper.cursor.value].next_side == side and stepper.cursor.value == (
                side == "sys"
            )
            page.button.click()
            stepper.restart()
            assert len(line_of(stepper).moments) == 1 + (side == "sys") and page.side.value == side
            page.side.value = ""
            assert line_of(stepper).dialogue()["success"]


def test_the_act_on_show_is_said_with_those_that_were_added(bench):
    stepper = bench.panel(0)
    bench.choices.system.value = "rule"
    page, composer = stepper.page, stepper.page.composer
    stepper.restart()
    page.wanted.value, page.side.value = True, "usr"
    keep_one_act(composer)
    composer.domain.value, composer.slot.value, composer.value.value = "ferry", "destination", "Seal Rock"
    composer.add()
    composer.intent.value, composer.slot.value = "Request", "fare"
    page.button.click()
    assert [act[2] for act in line_of(stepper).acts_of(1)] == ["destination", "fare"]
    assert ["Inform", "ferry", "fare", "8 crowns"] in line_of(stepper).acts_of(
        2
    ) and "8 crowns" in stepper.picture.value
    composer.domain.value, composer.intent.value, composer.slot.value = "inn", "Inform", "people"
    composer.value.value = "900"
    page.button.click()
    assert "can't book with 900" in str(stepper.errors.pop()) and len(line_of(stepper).moments) == 3
    stepper.say("blorp")
    assert "did not understand" in stepper.message.value and len(line_of(stepper).moments) == 3
    stepper.say("Which pier does it leave from?")
    assert ["Request", "ferry", "pier", "?"] in line_of(stepper).acts_of(3) and not stepper.typed


@pytest.mark.parametrize(
    ("system", "cause", "chip"),
    [
        ("silent", "wrong or unnamed entity", "✗ no name given"),
        ("random", "false statement", "✗ false statement"),
        ("dump", "not to the point", "✗ not to the point"),
    ],
)
def test_a_failure_opens_on_its_faulty_move(system, cause, chip):
    played = db.evaluate(system, dialogues=30, seed=3)
    played.save("saved")
    bench = db.explore([], transcripts="saved")
    failures, stepper = bench.panel(1), bench.panel(0)
    failures.chart.use(list(failures.tally.causes).index(cause))
    assert len(failures.table.rows) == played.summary["failures"][cause] > 0
    failures.table.use(number := failures.table.rows[0][0])
    failure, last = (
        played.dialogues[number]["failure"],
        stepper.picture.value.split('<div class="db-sys')[-1],
    )
    assert last.startswith(" db-fault") and f"{failure['turn']} System" in last and html.escape(failure["text"]) in last
    assert '"db-usr' not in last and f"turn {failure['turn']}, system" in stepper.place.value
    assert stepper.page.tools.layout.display is None and stepper.page.button.description == "Branch here"
    stepper.step(99)
    assert chip in stepper.picture.value and not errors(bench)


@pytest.mark.filterwarnings("ignore:1 of .* acts mean nothing")
def test_a_misreading_is_marked_and_acts_of_another_world_are_shown():
    class Deaf:
        def read(self, text, last):
            return []

    played = db.evaluate("rule", dialogues=1, channel="words", reader=Deaf)
    assert "✗ misread: " in db.show(played)._repr_html_() and "MISHEARD as nothing" in db.show(played)._repr_html_()
    (saved,) = db.evaluate("rule", dialogues=1).dialogues
    saved["turns"][1]["sys"].append(["Sing", "opera", "aria", "<la>"])
    write_records(Path("odd.jsonl"), [saved])
    bench = db.explore([], transcripts="odd.jsonl")
    assert "Sing(opera.aria=&lt;la&gt;)" in bench.panel(0).picture.value and not errors(bench)


def test_a_served_model_is_stepped_through_typed_to_and_replayed_without_being_called():
    with serving(RuleAgent()) as server:
        model = db.LLM("m", server.url)
        played, bench = db.evaluate(model, dialogues=1, out_dir="saved"), db.explore([], system=model)
        stepper = bench.panel(0)
        assert "<summary>search_" in stepper.picture.value and "✓ Success" in stepper.picture.value
        stepper.say("I need a cargo bike")
        assert "<summary>search_bike" in stepper.picture.value and not errors(bench)
    saved = db.explore([], transcripts="saved")
    line = line_of(saved.panel(0))
    assert line.restored and line.turns(line.shared) == played.dialogues[0]["turns"] and not errors(saved)
    assert "<summary>search_" in saved.panel(0).picture.value


def test_a_cause_names_a_domain_of_its_reasons():
    failed = [d for d in db.evaluate("rule", split="dev", noise=0.3, dialogues=200).dialogues if d["failure"]]
    assert all(d["failure"]["domain"] in {reason["domain"] for reason in d["reasons"]} for d in failed)
    assert any("while the talk was still about" in d["failure"]["text"] for d in failed)


def test_a_user_that_cannot_be_restored_is_said_to_be_and_has_no_branch():
    saved = db.evaluate("rule", dialogues=1, seed=5, noise=0.3).dialogues[0]
    write_records(Path("old.jsonl"), [{key: part for key, part in saved.items() if key != "seed"}, saved])
    bench = db.explore([], transcripts="old.jsonl")
    stepper = bench.panel(0)
    stepper.page.wanted.value = True
    assert "cannot be restored" in stepper.picture.value and stepper.page.tools.layout.display == "none"
    assert line_of(stepper).dialogue()["turns"] == saved["turns"] and "noise 0.3" in stepper.picture.value
    stepper.number.value = 1
    assert "cannot be restored" not in stepper.picture.value and stepper.page.tools.layout.display is None
    assert not errors(bench)


@pytest.mark.parametrize("family", ["acts", "pairs", of_family("tree", "tree"), of_family("teams", "teams")])
def test_the_first_release_s_runs_open_in_every_tab(family):
    bench = db.explore(shutil.copytree(ROOT / "tests/fixtures/0.1.0" / family, "run"))
    for tab in (2, 1, 0):
        panel = bench.panel(tab)
    assert "db-row" in panel.picture.value and not errors(bench)
    if family in ("tree", "teams"):  # the user of `strict` is gone, so its dialogues are shown as recorded
        assert "cannot be restored" not in panel.picture.value


@pytest.mark.oracle
def test_transcripts_from_another_simulator_open(multiwoz):
    from conftest import shared

    scored = db.score(shared("oracles/multiwoz/dialogues.jsonl.gz"), "multiwoz", data=multiwoz, protocol="convlab2")
    for dialogue in scored.dialogues[:40]:
        line = replayed(scored._task, "rule", dialogue)
        assert line.dialogue()["success"] == dialogue["success"] and line.turns(line.shared) == dialogue["turns"]
        assert line.moments[-1].talk.obs[0].nonzero()[0].tolist() == dialogue["turns"][-1]["state"]


def test_an_error_is_shown_and_the_dialogue_stays(bench):
    before = bench.panel(0).picture.value
    bench.path.use("<nowhere>.jsonl")
    assert "&lt;nowhere&gt;.jsonl does not exist" in bench.message.value and bench.errors.pop()
    assert bench.panel(0).picture.value == before


def test_a_run_is_followed_but_a_person_is_not_interrupted(runs):
    run = db.train(run_dir="live", **QUICK | {"steps": 256})
    bench = db.explore("live")
    stepper, failures = bench.panel(0), bench.panel(1)
    stepper.page.side.value = "usr"
    before = stepper.picture.value
    run = db.train(run_dir="live", **QUICK)
    bench.tick()
    assert bench.panel(0).picture.value == before and f"Success {run.result['success']:.3f}" in bench.status.value
    bench.tabs.selected_index = 1
    assert f"at step {run.result['checkpoint']:,}" in failures.title.value
    assert len(failures.table.rows) == sum(not dialogue["success"] for dialogue in run.dialogues)
    bench.tabs.selected_index = 0
    bench.choices.checkpoint.value = run.checkpoints[0]
    assert f"at step {run.checkpoints[0]:,}" in stepper.picture.value and not errors(bench)


def test_every_figure_of_a_run_is_explained(runs):
    run = db.load(runs / "dqn0")
    names = {*run.result, *figure_names(run.metrics)} - {"dialogues", "split", "notes", "success_by_profile"}
    assert [name for name in sorted(names) if not explanation(name, page_of("town").figures)] == []
    assert 'title="The harmonic mean of precision and recall."' in db.show(run)._repr_html_()


def test_a_run_keeps_its_colour(bench):
    monitor, colours = bench.panel(2), []
    for chosen in (["mle town"], ["dqn town (2 seeds)", "mle town"]):
        monitor.chosen.value = chosen
        drawn = [trace for trace in monitor.chart.panels[0]["traces"] if "name" in trace]
        colours.append({trace["name"]: trace["line"]["color"] for trace in drawn})
    assert colours[0].items() < colours[1].items() and len(set(colours[1].values())) == 2


def test_no_widget_outlives_its_use(runs):
    before = len(ipywidgets.widgets.widget._instances)
    bench, counts = db.explore(runs), []
    for _ in range(2):
        for _, run in bench.choices.run.options[-2:]:
            bench.choices.run.value = run
        bench.panel(2)
        bench.rescan()
        counts.append(len(ipywidgets.widgets.widget._instances) - before)
    bench.close()
    assert counts[0] == counts[1] > 0 and len(ipywidgets.widgets.widget._instances) == before


@pytest.mark.family("teams")
def test_curves_count_a_seed_once_and_keep_tasks_apart(runs):
    shutil.copytree(runs, "all")
    shutil.copytree(runs / "dqn0", "all/twin")
    shutil.copytree(ROOT / "tests/fixtures/0.1.0/teams", "all/teams")
    Path("all/model").mkdir()
    Path("all/model/config.json").write_text('{"model_type": "t5"}')
    with pytest.warns(UserWarning, match="not the configuration of a run"):
        figure = db.plot_curves("all", ["loss"], x="seconds")
    labels = sorted(label.get_text() for label in figure.legends[0].get_texts())
    assert labels[:2] == ["dqn town (2 seeds)", "mle town"] and labels[2].startswith("tom2c")
    drawn = {axes.get_title("left"): (len(axes.lines), len(axes.collections)) for axes in figure.axes}
    assert len(drawn) == 2 and drawn["town: loss"] == (1, 1)


def test_a_legend_leaves_out_what_was_not_set(runs):
    config = json.loads((runs / "dqn0/config.json").read_text())
    config["settings"]["eval_every"] = None
    (shutil.copytree(runs / "dqn0", Path("other")) / "config.json").write_text(json.dumps(config))
    labels = [label.get_text() for label in db.plot_curves([runs / "dqn0", "other"]).legends[0].get_texts()]
    assert labels == ["dqn town eval_every=2000", "dqn town"]


def test_train_and_compare_share_their_runs_unless_a_budget_was_raised():
    tiny = QUICK | {"steps": 256, "eval_dialogues": 2, "test_dialogues": 2}
    first, swept = db.train(seed=0, **tiny), db.compare("dqn", [0, 1], jobs=0, **tiny).runs["dqn"]
    assert [run.path for run in swept] == [first.path, db.train(seed=1, **tiny).path]
    raised = db.train(seed=0, **tiny | {"steps": 512})
    assert raised.path == first.path != db.compare("dqn", [0], jobs=0, **tiny | {"steps": 512}).runs["dqn"][0].path


def test_users_text_stays_text():
    Path("t.csv").write_text(f"name,{NASTY}\n{NASTY},{NASTY}\n")
    Path("schema.toml").write_text(f'[domains."{NASTY}"]\ntable = "t.csv"\nsearch = ["name"]\nrequest = ["{NASTY}"]')
    stepper = db.explore([], "custom", data=".").panel(0)
    stepper.details.value = True
    failed = db.evaluate("silent", "custom", data=".", dialogues=2)
    for shown in (stepper.picture.value, stepper.internals.value, db.show(failed)._repr_html_()):
        assert html.escape(NASTY) in shown and "<b>x" not in shown and "mathjax_ignore" in shown
    curves = draw_curves({NASTY: [[{"kind": "train", "step": 1, "seconds": 1, NASTY: 1.0}]]})
    for figure in (db.plot_failures(failed), curves):
        drawn = [label._preprocess_math(label.get_text()) for label in figure.findobj(Text) if "x<" in label.get_text()]
        assert drawn and set(drawn) == {(NASTY, False)} and figure._repr_png_()


def test_chinese_and_japanese_names_are_drawn_in_a_font_that_has_them(monkeypatch):
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen

    font, pen, names = FontBuilder(1000, isTTF=True), TTGlyphPen(None), [".notdef", "sign"]
    for draw, point in [(pen.moveTo, (0, 0)), (pen.lineTo, (400, 800)), (pen.lineTo, (800, 0))]:
        draw(point)
    pen.closePath()
    font.setupGlyphOrder(names)
    font.setupCharacterMap(dict.fromkeys(map(ord, "旅館すし"), "sign"))
    font.setupGlyf(dict.fromkeys(names, pen.glyph()))
    font.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": style.FALLBACK_FONTS[-1], "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save("triangles.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    font_manager.fontManager.addfont("triangles.ttf")
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks
        db.plot_failures([{"success": False, "failure": {"cause": "すし", "domain": "旅館"}}])._repr_png_()
    with pytest.warns(UserWarning, match="missing from font"):
        db.plot_failures([{"success": False, "failure": {"cause": "駅", "domain": "inn"}}])._repr_png_()


def test_no_runs_an_empty_run_a_half_written_line_and_a_run_that_has_gone(runs):
    nothing = db.explore("nowhere")
    assert "No runs were found" in nothing.status.value and "0 User" in nothing.panel(0).picture.value
    Path("empty").mkdir()
    shutil.copy(runs / "dqn0/config.json", "empty")
    Path("broken").mkdir()
    Path("broken/config.json").write_text("{")
    empty = db.explore(".")
    assert "no checkpoint yet" in empty.status.value and "not valid JSON" in empty.status.value
    assert db.plot_curves("empty").texts[0].get_text() == "Nothing has been logged yet."
    monitor, row = empty.panel(2), json.dumps({"kind": "dev", "step": 5, "seconds": 1, "success": 0.5})
    for written, figure in [(row[:20], "nothing"), (row + "\n" + row[:20], "dev success")]:
        Path("empty/metrics.jsonl").write_text(written)
        monitor.tick()
        assert monitor.figures[0].value == figure
    assert not errors(nothing) + errors(empty)
    run = db.load("empty")
    shutil.rmtree("empty")
    assert "has gone" in db.explore(run).status.value
    with pytest.raises(db.DialogbenchError, match="has gone"):
        db.show(run)
