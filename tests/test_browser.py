"""Real JupyterLab, in headless Chromium, on loopback.

All tests share one server, one page and one kernel, in a copy of the checkout's layout. Each gets a new workbench.
Set DIALOGBENCH_SCREENSHOTS to a folder to keep pictures of what is shown.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
from conftest import BIKE_SCHEMA, ROOT
from playwright.sync_api import expect, sync_playwright
from test_papermill import parametrised

import dialogbench as db
from dialogbench.core.records import write_records
from scripts.endpoints import serving

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
AS_TRAINED = re.compile(r"this run at step [\d,]+ · user: \w+, no noise")
TINY = {"preset": "smoke", "steps": 2000, "device": "cpu"}
X_SPAN = "plot => plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0]"
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
EXECUTE = f"""async code => {{
    const future = {KERNEL}.requestExecute({{code}}), printed = [];
    future.onIOPub = message => message.content.name === "stdout" && printed.push(message.content.text);
    return [(await future.done).content, printed.join("")];
}}"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Two seeds that were trained from its root, a run of another task, and a folder that is no run."""
    root = tmp_path_factory.mktemp("checkout")
    (root / "nbs/04_runs").mkdir(parents=True)
    for name in ("explore", "04_runs/00_task"):
        shutil.copy(ROOT / f"nbs/{name}.ipynb", root / f"nbs/{name}.ipynb")
    shutil.copytree(ROOT / "tests/fixtures/0.1.0/tree", root / "runs/tree")
    (root / "runs/model").mkdir()
    (root / "runs/model/config.json").write_text('{"model_type": "t5"}')
    with chdir(root):
        for seed in (1, 0):
            db.train("dqn", seed=seed, progress=False, **TINY)
    return root


@pytest.fixture(scope="module")
def lab(checkout):
    """The address of a JupyterLab that serves the checkout, and its token."""
    for name, settings in SETTINGS.items():
        path = checkout / f".jupyter/settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    homes = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_RUNTIME_DIR": "runtime", "JUPYTERLAB_SETTINGS_DIR": "settings"}
    homes |= {"JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    env = os.environ | {name: str(checkout / ".jupyter" / home) for name, home in homes.items()}
    flags = ["--no-browser", "--ip=127.0.0.1", "--allow-root", "--expose-app-in-browser", "--LabApp.news_url=None"]
    flags += [f"--IdentityProvider.token={secrets.token_hex()}", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (log := checkout / "lab.log").open("w") as file:
        server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], env=env, stderr=file, cwd=checkout)
    try:
        while not (found := re.search(r"(http://127.0.0.1:\d+)/lab\?token=.*\n", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield found[1], flags[5].split("=")[1]
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def page(lab):
    """explore.ipynb, after Run All."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, reduced_motion="reduce")
        page.route(lambda url: not url.startswith(lab[0]), lambda route: route.abort())
        page.set_default_timeout(120_000)
        page.goto(f"{lab[0]}/lab/tree/nbs/explore.ipynb?token={lab[1]}")
        page.wait_for_function(f"{KERNEL}?.status === 'idle'")
        command(page, "notebook:run-all-cells")
        yield page
        browser.close()


def command(page, name, arguments=None):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments or {}])


class Bench:
    """The workbench, as a person reaches it."""

    def __init__(self, page):
        self.page, self.all = page, page.locator(".jp-OutputArea-output", has=page.locator(".widget-tab"))
        self.left, self.right = (self.all.locator(".db-chat").nth(n).locator(".db-usr, .db-sys") for n in (0, 1))
        self.rows = self.all.locator(".db-table tbody tr")
        self.verdicts = self.all.locator(".db-stage .db-note > b")

    def execute(self, code):
        reply, printed = self.page.evaluate(EXECUTE, code)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return printed.strip()

    def renew(self):
        """Run the cell that makes it once more."""
        self.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
        command(self.page, "notebook:run-cell")
        self.shows(AS_TRAINED)

    def click(self, *labels):
        for label in labels:
            self.all.get_by_role("button", name=label, exact=True).click()

    def field(self, label):
        return self.all.get_by_label(label, exact=True).locator("visible=true")

    def choose(self, label, option):
        self.field(label).select_option(option)

    def enter(self, field, words):
        field.fill(words)
        field.press("Enter")

    def type(self, words):
        self.enter(self.all.get_by_placeholder("Type"), words)

    def keep_one_act(self):
        crosses = self.all.get_by_role("button", name="Remove")
        expect(crosses.first).to_be_visible()
        for left in range(crosses.count() - 1, 0, -1):
            crosses.first.click()
            expect(crosses).to_have_count(left)

    def height_used(self):
        return self.all.locator(".widget-tab").bounding_box()["height"]

    def tab(self, name):
        self.all.locator(".lm-TabBar-tab", has_text=name).click()

    def shows(self, words):
        expect(self.all.get_by_text(words).locator("visible=true").first).to_be_visible()

    def screenshot(self, name):
        if folder := os.environ.get("DIALOGBENCH_SCREENSHOTS"):
            self.all.screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture
def bench(page):
    bench = Bench(page)
    bench.renew()
    yield bench
    expect(page.get_by_text(re.compile(r"^Error: |Traceback|model not found"))).to_have_count(0)
    assert bench.all.evaluate("node => node.scrollWidth <= node.clientWidth + 1"), "it is too wide for 1,280 pixels"


@pytest.mark.family("tree")
def test_runs_from_the_root_are_listed_and_the_folder_can_be_changed(bench, checkout):
    expect(bench.field("Run").locator("option", has_text="town-dqn")).to_have_count(2)
    expect(bench.field("Runs in")).to_have_value(str(checkout / "runs"))
    bench.screenshot("opening")
    bench.enter(bench.field("Runs in"), str(checkout / "nowhere"))
    bench.shows("Error: There is no folder")  # so the check for errors after each test can fail
    bench.enter(bench.field("Runs in"), str(checkout / "runs/tree"))
    expect(bench.field("Run").locator("option")).to_have_count(2)
    bench.shows("user, who wants")


def test_a_failure_opens_on_its_move_and_the_same_act_fails_again(bench):
    bench.execute("from dialogbench.acts.env import game; game.SAMPLED['dev'] = 100")  # ten times quicker
    bench.choose("Goals", "dev")
    bench.choose("System", "random")
    bench.tab("Failures")
    bench.shows(re.compile(r"random · user: \w+, no noise"))
    bench.click("false statement")
    expect(bench.rows.filter(has_not_text="false statement")).to_have_count(0)
    for _ in range(2):
        bench.all.get_by_role("columnheader", name="No.").click()
        numbers = [int(number) for number in bench.rows.locator("td:first-child").all_inner_texts()]
        assert numbers in (sorted(numbers), sorted(numbers)[::-1]) and len(numbers) > 10
    bench.field("Search").fill("FERRY")
    expect(bench.rows.filter(has_not_text="ferry")).to_have_count(0)
    turn = int(bench.rows.first.locator("td").nth(1).inner_text())
    bench.screenshot("failures")
    bench.rows.first.click()
    expect(bench.left).to_have_count(2 * turn)
    expect(bench.left.last).to_have_class("db-sys db-fault")
    expect(bench.left.last).to_contain_text(re.compile(f"^{turn} System: .*✗ false statement: .+"))
    for words in (f"✗ Failed in turn {turn}: false statement", f"turn {turn}, system", f"move in turn {turn}."):
        bench.shows(words)
    bench.screenshot("fault")
    bench.click("Back")
    expect(bench.left).to_have_count(2 * turn - 1)
    bench.click("Branch here")
    bench.shows("random plays on")
    expect(bench.left.last).to_contain_text("bye(general)")
    expect(bench.right).to_have_text(bench.left.all_text_contents())
    expect(bench.verdicts).to_have_text([re.compile(f"Failed in turn {turn}")] * 2)


def test_all_tabs_share_the_noise(bench):
    bench.execute("from dialogbench.acts.env import game; game.SAMPLED['dev'] = 100")
    failed = sum(
        db.evaluate("rule", split="dev", noise=0.3, user="standard", dialogues=100).summary["failures"].values()
    )
    bench.choose("Goals", "dev")
    bench.choose("System", "rule")
    bench.choose("User", "standard")
    bench.enter(bench.field("Noise"), "0.3")
    bench.shows("MISHEARD")
    bench.tab("Failures")
    bench.shows("rule · user: standard, noise 0.3")
    bench.shows(f"{failed} of 100 dialogues failed")
    assert failed > 20


def test_a_policy_has_scores_at_the_end_and_a_lost_run_is_called_so(bench, checkout):
    bench.click("Details")
    expect(bench.left.last).to_contain_text("bye(general)")
    expect(bench.all.locator(".db-bar")).to_have_count(6)
    bench.screenshot("details")
    run = checkout / "runs" / bench.field("Run").input_value().split()[0]
    moved = run.rename(checkout / "moved")
    try:
        bench.tab("Curves")
        bench.shows("has gone")
    finally:
        moved.rename(run)


@pytest.mark.family("tree")
def test_what_a_person_did_is_kept(bench):
    bench.choose("System", "rule")
    bench.shows("rule · user")
    bench.choose("I play", "the user")
    bench.shows("Your move, as the user, in turn 0")
    bench.keep_one_act()
    bench.choose("Domain", "ferry")
    bench.choose("Slot", "destination")
    expect(bench.all.locator(".db-acts:visible")).to_contain_text(["ferry.destination"])
    bench.enter(bench.field("Value"), "<b>x</b> & $y$")
    bench.shows("destination=<b>x</b> & $y$")
    bench.click("Add act")
    bench.choose("Intent", "Request")
    bench.choose("Slot", "fare")
    assert bench.height_used() < 900 - 130, "the controls are off a screen of 900 pixels"
    bench.all.get_by_role("button", name="Say it").dblclick()
    bench.shows("Your move, as the user, in turn 1")
    bench.click("Rescan")
    bench.execute("pass")  # by which time a second move would have been made
    expect(bench.left).to_have_text([re.compile(r"<b>x</b> & \$y\$.*Request\(ferry.fare\)"), re.compile("System")])
    bench.screenshot("playing")

    bench.choose("Run", "tree")
    bench.shows("user, who wants")
    bench.screenshot("tree")
    bench.choose("System", "rule")
    bench.shows("rule · no noise")
    box = bench.all.get_by_placeholder("Type")
    box.fill("What is the weekly")
    bench.click("Restart")  # the box loses the focus, and that sends nothing
    expect(bench.left).to_have_count(2)
    bench.type("What is the weekly rate for a bike?")
    expect(bench.left).to_have_text([re.compile("System"), re.compile("rate for a bike"), re.compile("For how long")])
    bench.type("three weeks")
    expect(bench.left.last).to_contain_text("90 crowns a week")
    bench.screenshot("tree-typed")
    bench.click("Back", "Rescan")
    expect(bench.left).to_have_text([re.compile("System"), re.compile("rate for a bike"), re.compile("For how long")])


def test_typing_to_a_policy_shows_what_was_understood(bench):
    bench.all.get_by_placeholder("Type").click()
    bench.page.keyboard.type("I need a red cargo bike <script>\nblorp and more")  # without waiting for the reply
    expect(bench.left.first).to_contain_text(re.compile(r"<script>understood: .*Inform\(bike.kind=cargo\) \d+%"))
    expect(bench.left).to_have_count(2)
    bench.shows("You and this run")
    expect(bench.all.get_by_placeholder("Type")).to_have_value("blorp and more")
    bench.choose("User", "terse")
    bench.all.get_by_placeholder("Type").press("Enter")
    expect(bench.left).to_have_count(4)
    expect(bench.all.get_by_placeholder("Type")).to_have_value("")
    bench.screenshot("typed")
    bench.choose("System", "rule")
    bench.shows("rule · user: terse")
    bench.click("Your chat")
    expect(bench.left.first).to_contain_text("<script>")


def test_a_language_model_s_tool_calls_can_be_read(bench, checkout):
    (dialogue,) = db.evaluate("rule", dialogues=1).dialogues
    calls = [{"tool": "search_inn", "arguments": '{"area": "<i>harbour"', "result": '{"error": "not <b>JSON</b>"}'}]
    calls += [{"tool": "search_inn", "arguments": '{"area": "harbour"}', "result": '[{"name": "Otter Lodge"}]'}]
    dialogue["turns"][1] |= {"calls": calls, "sys_text": "Let me *see*, <b>friend</b>."}
    write_records(checkout / "model.jsonl", [dialogue])
    bench.enter(bench.field("Saved result"), str(checkout / "model.jsonl"))
    bench.shows("Saved in model.jsonl")
    expect(bench.left.nth(1).locator("summary")).to_have_text([f"{c['tool']} {c['arguments']}" for c in calls])
    expect(bench.left.nth(1)).to_contain_text("Let me *see*, <b>friend</b>.")
    result = bench.all.get_by_text(calls[0]["result"])
    expect(result).to_be_hidden()
    bench.left.nth(1).locator("summary").first.click()
    expect(result).to_be_visible()
    bench.screenshot("calls")


def test_compare_reuses_runs_and_trains_the_rest_in_a_worker(bench, checkout):
    before = {path: path.stat().st_mtime_ns for path in checkout.glob("runs/town-*/result.json")}
    book = parametrised("compare", arms="dqn", seeds="0,1,2", jobs=1, tries=0, **TINY)
    code = "\n".join(cell.source for cell in book.cells if cell.cell_type == "code")
    bench.execute(f"exec({code!r}, {{}})")
    after = {path: path.stat().st_mtime_ns for path in checkout.glob("runs/town-*/result.json")}
    assert before.items() < after.items() and len(after) == 3
    (log,) = checkout.glob("runs/logs/*")
    assert re.search(r"Process (\d+)", log.read_text())[1] != bench.execute("import os; print(os.getpid())")

    bench.tab("Curves")
    expect(bench.all.locator(".db-key")).to_contain_text(["dqn town (2 seeds)"])
    for number, figure in enumerate(["dev success", "reward", "loss"], 1):
        expect(bench.field(f"Figure {number}")).to_have_value(figure)
    bench.choose("Figure 1", "epsilon")
    bench.click("Rescan")
    expect(bench.all.locator(".db-key")).to_contain_text(["dqn town (3 seeds)"])
    expect(bench.field("Figure 1")).to_have_value("epsilon")
    bench.screenshot("curves")
    with (next(iter(before)).with_name("metrics.jsonl")).open("a") as log:  # the curves follow a log that grows
        log.write('{"kind": "train", "step": 200000, "seconds": 99, "newcomer": 1}\n')
    expect(bench.all.locator("option", has_text="newcomer").first).to_be_attached()


def test_run_all_passes_a_stray_folder_and_no_widgets_pile_up(bench, page):
    bench.shows("is not the configuration of a run")
    expect(page.locator(".jp-RenderedHTML").get_by_text("Dialogue 0")).to_be_attached()  # the last cell's
    count = "import ipywidgets; print(len(ipywidgets.widgets.widget._instances))"
    before = bench.execute(count)
    bench.tab("Failures")
    bench.shows("dialogues failed")
    bench.renew()
    assert bench.execute(count) == before and int(before) < 200
    command(page, "docmanager:save")
    page.reload()
    bench.shows(AS_TRAINED)
    bench.click("Restart", "Forward")
    expect(bench.left).to_have_count(1)


def test_curves_have_hover_zoom_and_single_seeds(bench, page):
    bench.tab("Curves")
    plot = bench.all.locator(".js-plotly-plot").nth(1)
    expect(plot.locator(".scatterlayer .trace")).to_have_count(3)  # the mean, and the edges of its band
    bench.field("Single seeds").check()
    expect(plot.locator(".scatterlayer .js-fill")).to_have_count(0)
    point = plot.locator(".point").first.bounding_box()
    page.mouse.move(point["x"] + 2, point["y"] + 2)
    expect(plot.locator(".hoverlayer")).to_contain_text(re.compile(r"dqn town.*, seed \d"))
    whole, area = plot.evaluate(X_SPAN), plot.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 20, area["y"] + 20)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + 150, steps=3)
    page.mouse.up()
    bench.field("Single seeds").uncheck()
    expect(plot.locator(".scatterlayer .js-fill")).to_have_count(1)
    assert plot.evaluate(X_SPAN) < 0.6 * whole  # the zoom outlasts a redrawing


def test_a_run_that_is_opened_while_it_trains_is_followed_to_its_end(bench, checkout):
    def interrupt(row, learner):
        if row["kind"] == "dev" and 1000 <= row["step"] < 1400 and not Path("interrupted").exists():
            Path("interrupted").touch()
            raise KeyboardInterrupt

    live = TINY | {"run_dir": checkout / "live", "eval_every": 500, "checkpoint_every": 500, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        db.train("dqn", callbacks=[interrupt], **live)
    bench.enter(bench.field("Runs in"), str(checkout / "live"))
    bench.shows(re.compile(r"step [\d,]+ of 2,000"))
    run = db.train("dqn", callbacks=[interrupt], **live)
    bench.shows("This run's test: Success")
    bench.tab("Failures")
    failed = sum(not dialogue["success"] for dialogue in run.dialogues)
    bench.shows(f"this run at step {run.result['checkpoint']:,} ·")
    bench.shows(f"{failed} of {len(run.dialogues)} dialogues failed")
    bench.tab("Dialogue")
    bench.choose("Checkpoint", "last")
    bench.shows(f"this run at step {run.agent(checkpoint='last').step:,} ·")


def test_a_wrong_offer_is_blamed_and_marked_as_the_verdict_has_it(bench):
    played = db.evaluate("rule", user="standard", noise=0.3, dialogues=40, out_dir="noisy").dialogues
    number, failure = next((n, d["failure"]) for n, d in enumerate(played) if "does not fit" in str(d["failure"]))
    bench.enter(bench.field("Saved result"), str(Path("noisy").resolve()))
    bench.tab("Failures")
    bench.rows.filter(has=bench.page.locator("td:first-child", has_text=re.compile(f"^{number}$"))).click()
    expect(bench.left).to_have_count(2 * failure["turn"])
    expect(bench.left.last).to_contain_text(re.compile("✗ .*does not fit"))
    assert any(act[0] in ("Inform", "Recommend") for act in played[number]["turns"][failure["turn"]]["sys"])
    bench.click("End")
    expect(bench.all.locator(".db-chip.db-bad", has_text="offered").first).to_be_visible()
    bench.enter(bench.field("No."), str(next(n for n, dialogue in enumerate(played) if dialogue["success"])))
    expect(bench.verdicts).to_have_text(["✓ Success"])
    expect(bench.all.locator(".db-chip.db-bad")).to_have_count(0)


def test_results_open_by_their_folders_also_after_a_schema_was_edited(bench, checkout, bike_shop):
    with serving(lambda request: {"content": "Try Möwe 1."}) as server:
        book = parametrised("agents", model="m", base_url=server.url, data=bike_shop, dialogues=1, user="impatient")
        code = "\n".join(cell.source for cell in book.cells if cell.cell_type == "code")
        bench.execute(f"exec({code!r}, {{}})")
        (bike_shop / "schema.toml").write_text(BIKE_SCHEMA.replace("[domains.bike", "[domains.cycle"))
        bench.execute(f"exec({code!r}, {{}})")
    bench.enter(bench.field("Saved result"), str(checkout / "runs/agent-2"))
    expect(bench.left.nth(1)).to_contain_text("Try Möwe 1.")
    bench.shows("cycle")

    bench.enter(bench.field("Saved result"), str(ROOT / "tests/fixtures/0.2.0-results/benchmark"))
    bench.all.locator("td > button").first.click()
    bench.shows("Saved in standard")
    bench.screenshot("benchmark")


@pytest.mark.family("teams")
def test_the_pages_of_service_text_and_teams(bench, checkout):
    db.evaluate("oracle", "ferries", dialogues=2, out_dir="ferries")
    bench.enter(bench.field("Saved result"), str(Path("ferries").resolve()))
    bench.shows("Saved in ferries")
    expect(bench.verdicts).to_have_text(["✓ Success"])
    expect(bench.all.locator(".db-call").first).to_be_attached()
    bench.screenshot("service")

    for family in ("text", "teams"):
        shutil.copytree(ROOT / "tests/fixtures/0.2.0" / family, checkout / "others" / family)
    bench.enter(bench.field("Runs in"), str(checkout / "others"))
    bench.choose("Run", "text")
    bench.choose("System", "human")
    expect(bench.verdicts).to_have_text(["✓ Success"])
    bench.click("Restart", "Forward")
    expect(bench.left).to_have_count(2)
    bench.screenshot("text")
    bench.choose("Run", "teams")
    bench.click("Restart", "Forward", "Forward")
    bench.choose("Mind of agent", "1")
    bench.shows("in step 2")
    expect(bench.all.locator(".db-stage svg").first).to_be_visible()
    bench.screenshot("teams")


def test_the_dark_theme(bench, page):
    command(page, "apputils:change-theme", {"theme": "JupyterLab Dark"})
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    bench.choose("System", "rule")
    bench.choose("Beside", "dump")
    expect(bench.verdicts).to_have_text(["✓ Success", re.compile("not to the point")])
    expect(bench.left.first).to_have_css("color", re.compile(r"rgba?\(255, 255, 255"))
    bench.screenshot("beside-dark")
    bench.tab("Curves")
    expect(bench.all.locator(".xtick text").first).to_have_css("fill", "rgb(255, 255, 255)")
    bench.screenshot("curves-dark")
