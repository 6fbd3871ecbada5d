"""Real JupyterLab, in headless Chromium, on loopback.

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
from pathlib import Path

import pytest
from conftest import ROOT
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab that serves the test's folder, and its token."""
    for name, settings in SETTINGS.items():
        path = tmp_path / f".jupyter/settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    homes = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_RUNTIME_DIR": "runtime", "JUPYTERLAB_SETTINGS_DIR": "settings"}
    homes = {name: str(tmp_path / ".jupyter" / home) for name, home in homes.items()}
    flags = ["--no-browser", "--ip=127.0.0.1", "--allow-root", "--expose-app-in-browser", "--LabApp.news_url=None"]
    flags += [f"--IdentityProvider.token={secrets.token_hex()}", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (tmp_path / "lab.log").open("w") as log:
        server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], env=os.environ | homes, stderr=log)
    try:
        while not (found := re.search(r"(http://127.0.0.1:\d+)/lab\?token=.*\n", (tmp_path / "lab.log").read_text())):
            assert server.poll() is None, (tmp_path / "lab.log").read_text()
            time.sleep(0.2)
        yield found[1], flags[5].split("=")[1]
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def page(lab):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
        page.route(lambda url: not url.startswith(lab[0]), lambda route: route.abort())
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def command(page, name, arguments=None):
    page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments or {}])


def screenshot(locator, name):
    if folder := os.environ.get("DIALOGBENCH_SCREENSHOTS"):
        locator.screenshot(path=Path(folder, f"{name}.png"))


def test_the_workbench_in_jupyterlab(lab, page):
    shutil.copy(ROOT / "nbs/explore.ipynb", ".")
    page.goto(f"{lab[0]}/lab/tree/explore.ipynb?reset&token={lab[1]}")
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    for _ in range(2):  # there is no run, so the first time trains one; the second must not double any callback
        command(page, "notebook:clear-all-cell-outputs")
        expect(page.locator(".jp-OutputArea-output")).to_have_count(0)
        command(page, "notebook:run-all-cells")
        expect(page.locator(".jp-RenderedHTML").get_by_text("Dialogue 0")).to_be_attached(timeout=300_000)
    bench = page.locator(".jp-OutputArea-output", has=page.get_by_role("button", name="Rescan"))
    left, right = (bench.locator(".db-chat").nth(side).locator(".db-usr, .db-sys") for side in (0, 1))

    def click(label):
        bench.get_by_role("button", name=label, exact=True).click()

    def choose(label, option):
        bench.get_by_label(label, exact=True).select_option(option)

    def tab(name):
        bench.locator(".lm-TabBar-tab", has_text=name).click()

    def healthy():
        expect(page.get_by_text(re.compile(r"^Error: |Traceback"))).to_have_count(0)

    # Step.
    expect(left).to_have_text([re.compile("0 User: I am looking for")])
    expect(bench.locator(".db-bar")).to_have_count(6)
    for button, bubbles in [("Forward", 2), ("Forward", 3), ("Back", 2)]:
        click(button)
        expect(left).to_have_count(bubbles)
    for _ in range(5):
        click("Forward")
    expect(left).to_have_count(7)
    screenshot(bench, "stepper")

    # Play to the end, beside another system.
    choose("System", "rule")
    expect(left).to_have_count(1)
    choose("Beside", "silent")
    expect(right).to_have_count(1)
    bench.locator(".widget-play:visible button").first.click()
    expect(right.nth(1)).to_contain_text("(silence)")
    bench.locator(".widget-play:visible button").first.click()
    click("End")
    expect(bench.get_by_text("✓ Success")).to_be_visible()
    expect(bench.get_by_text("✗ Failed: loop")).to_be_visible()
    choose("Beside", "nobody")
    choose("System", "this run")

    # Take over, and say something that looks like markup.
    expect(left).to_have_count(1)
    choose("I play", "the system")
    expect(bench.get_by_text("Your move, as the system")).to_be_visible()
    bench.get_by_label("Value").fill("<b>x</b> & $y$")
    click("Say it")
    expect(left).to_have_count(3)
    expect(left.nth(1)).to_contain_text("is <b>x</b> & $y$.")
    choose("I play", "nobody")

    # Branch.
    expect(bench.get_by_text("Change the system's next move")).to_be_visible()
    choose("Domain", "general")
    expect(bench.get_by_label("Intent", exact=True)).to_have_value("reqmore")
    click("Branch here")
    expect(right.nth(3)).to_contain_text("Anything else?")
    expect(left.nth(3)).not_to_contain_text("Anything else?")
    healthy()
    command(page, "apputils:change-theme", {"theme": "JupyterLab Dark"})
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    screenshot(bench, "branch-dark")
    assert bench.evaluate("node => node.scrollWidth <= node.clientWidth + 1"), "it is too wide for 1,280 pixels"

    # Filter failures, and go to one.
    tab("Failures")
    choose("Dialogues", "random, on dev")
    expect(bench.get_by_text(re.compile(r"(\d{3}) of \1 failures match; the first 500"))).to_be_visible()
    choose("Cause", "false no-offer")
    bench.locator(".widget-dropdown:visible", has_text="Domain").locator("select").select_option("ferry")
    listed = bench.locator(".widget-select:visible option")
    expect(listed.filter(has_not_text=re.compile(r"false\sno-offer\s\(ferry"))).to_have_count(0)
    turn = int(re.search(r"turn\s(\d+)", listed.first.inner_text())[1])
    screenshot(bench, "failures-dark")
    click("Show in stepper")
    expect(left).to_have_count(2 * turn + 1)
    expect(bench.get_by_text(f"✗ Failed: false no-offer (ferry, turn {turn})")).to_be_visible()

    # The curves follow a log that this process writes.
    tab("Curves")
    expect(bench.locator("option", has_text="dev success").first).to_be_attached()
    screenshot(bench, "curves-dark")
    with Path("runs/first-run/metrics.jsonl").open("a") as log:
        log.write('{"kind": "train", "step": 200000, "seconds": 99, "newcomer": 1}\n')
    expect(bench.locator("option", has_text="newcomer")).to_be_attached()
    healthy()

    # An error in a callback is shown, so `healthy` can fail.
    tab("Dialogue")
    bench.get_by_label("Transcripts").fill("nowhere.jsonl")
    click("Open")
    expect(page.get_by_text(re.compile(r"^Error: nowhere.jsonl does not exist"))).to_be_visible()
