"""Every example in the README and the manual runs, and what they say of links and defaults is true."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from conftest import ROOT, blocks, manual
from examples import as_a_reader, as_cases
from test_papermill import without_a_kernel

import dialogbench as db
from dialogbench.api.command import _parser, main
from dialogbench.runs.plan import make_plan
from scripts import settings_page

PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MAKEFILE = (ROOT / "Makefile").read_text("utf-8")

RUN_ELSEWHERE = {
    ("agents.md", "class Mine"): "test_gate.py",
    ("agents.md", "db.gate("): "test_gate.py",
    ("chat.md", "desk.bookings"): "test_chat.py",
    ("extending.md", "class HuberDQN"): "test_interfaces.py",
    ("extending.md", "class Lamps"): "test_extending.py",
    ("fine-tuning.md", "SFTTrainer"): "test_model_training.py",
    ("fine-tuning.md", "GRPOTrainer"): "test_model_training.py",
    ("participants.md", "user=MyUser"): "test_participants.py",
    ("words.md", "class MyReader"): "test_words.py",
}
"""Examples whose results another test asserts, by their page and a mark."""


def has_the_extras(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    return set(re.fullmatch(r"\.\[(.*)\]", words[2])[1].split(",")) <= extras.keys()


def dask_has_the_flags(words):
    from distributed.cli import dask_scheduler, dask_worker

    command = {"scheduler": dask_scheduler, "worker": dask_worker}[words[1]].main
    return {word for word in words if word.startswith("--")} <= {flag for each in command.params for flag in each.opts}


CANNOT_RUN = {
    # These install gigabytes. test_release.py installs the package, and CI runs `make test`.
    "python3 -m venv": lambda words: words[3:] == [".venv", "&&", ".", ".venv/bin/activate"],
    "pip install": has_the_extras,
    "make": lambda words: f"\n{words[1]}:" in MAKEFILE,
    # These serve until they are stopped. test_sweeps.py has a cluster, and test_gate.py a client for MCP.
    "dask": dask_has_the_flags,
    "dialogbench serve": lambda words: _parser().parse_args(words[1:]),
}
"""How each such command begins, and what is checked in its place."""


def parameters(flags):
    assert set(flags[::3]) <= {"-p"}
    return dict(zip(flags[1::3], flags[2::3], strict=True))


def run_command(line):
    words = shlex.split(line, comments=True)
    if checks := [check for start, check in CANNOT_RUN.items() if line.startswith(f"{start} ")]:
        assert checks[0](words), line
    elif words[0] == "papermill":
        assert words[2] == "out.ipynb"
        without_a_kernel(re.fullmatch(r"nbs/(\w+)\.ipynb", words[1])[1], **parameters(words[3:]))
    elif words[0] == "dialogbench":
        try:
            main(words[1:])
        except SystemExit as stop:
            assert stop.code == int("--min" in words), line  # our model fails any gate
    else:
        pytest.fail(f"Run this command, or list it in CANNOT_RUN: {line}")


def save(name, code):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(code, "utf-8")


@pytest.fixture
def tutorial_files():
    for name, _, code in blocks(PAGES["tutorial-world.md"]):
        if name:
            save(name, code)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", as_cases(page for page, text in PAGES.items() if "```" in text))
def test_a_page_can_be_followed(page, tutorial_files, monkeypatch):
    """From top to bottom, in a folder that holds only the files that the tutorial has its reader save."""
    typed = iter(["a large red city bike", "bye"] * 2)
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    elsewhere, names = [manual(*key) for key in RUN_ELSEWHERE if key[0] == page], {"__name__": "__main__"}
    with as_a_reader() as with_stand_ins:
        for name, language, code in blocks(PAGES[page]):
            assert language in ("python", "sh", "text", "json", "toml", "csv")
            if name:
                save(name, code)
            if language == "python" and code not in elsewhere:
                exec(compile(with_stand_ins(code), page, "exec"), names)
            elif language == "sh":
                for line in with_stand_ins(code).splitlines():
                    run_command(line)


def test_the_examples_of_files_are_read(tutorial_files):
    with Path("my_shop/schema.toml").open("a", encoding="utf-8") as schema:
        schema.write(manual("words.md", "synonyms ="))
    assert "2 matches (paint red)" in db.responder("rule", "custom", data="my_shop").chat("a crimson bicycle")
    goal = json.loads(manual("formats.md", '{"bike": {"info": {"kind": "cargo"}'))
    assert db.evaluate("rule", "custom", data="my_shop", goals=[goal], user="standard").summary["success"] == 1
    dialogue = json.loads(manual("formats.md", '"turns"')) | json.loads("{" + manual("formats.md", '"bookings"') + "}")
    Path("logs.jsonl").write_text(json.dumps(dialogue))
    assert db.score("logs.jsonl", "custom", data="my_shop").summary["success"] == 1


def test_the_tutorials_service_is_short_and_can_be_solved(tutorial_files):
    assert len(Path("library.py").read_text("utf-8").splitlines()) < 60
    assert db.evaluate("oracle", "service", data="library.py:library", dialogues=20).summary["success"] == 1


def test_an_example_that_is_left_to_another_test_is_in_it():
    for (page, mark), test in RUN_ELSEWHERE.items():
        assert f'manual("{page}", "{mark}")' in (ROOT / "tests" / test).read_text("utf-8"), (page, mark)


@pytest.mark.family("tree", "teams")
def test_each_paper_s_command_makes_a_plan(multiwoz):
    (published,) = re.findall(r"so\sadd\s`(-p .*?)`", PAGES["README.md"])
    places = {"GRAPH": ROOT / "dialogbench/data/bike_hire", "MULTIWOZ": multiwoz}
    commands = re.findall(r"\| `(-p algo .*?)`", PAGES["README.md"])
    assert len(commands) >= 10
    for flags in commands:
        given = parameters(shlex.split(flags if "-p task" in flags else f"{flags} {published}"))
        given |= {"data": places.get(given.get("data"), multiwoz if given["task"] == "multiwoz" else None)}
        make_plan(given | ({"encoder": "ngrams"} if given["task"] == "tree" else {}))


def anchors(text):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.family("tree", "teams")
def test_every_link_and_make_target_exists():
    broken = []
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        text = path.read_text("utf-8")
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = path.parent / (file or path.name)
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                broken.append(f"{path.name}: {file}#{anchor}")
        broken += [f"make {name}" for name in re.findall(r"`make ([a-z-]+)`", text) if name not in MAKEFILE]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", PAGES["README.md"], re.MULTILINE)
    assert sorted([*listed, "README.md"]) == sorted(PAGES)


@pytest.mark.family("tree", "teams")
def test_the_settings_page_is_current():
    assert PAGES["settings.md"] == settings_page.page() + "\n", "run: make docs"


def test_the_settings_page_gives_the_defaults_that_run():
    text = PAGES["settings.md"]
    header, *rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    assert {"dqn", "ppo"} <= set(header) and {"`steps`", "`lr`"} <= {row[0] for row in rows}
    for column, algo in enumerate(header[1:-1], 1):
        shown = {row[0].strip("`"): row[column] for row in rows}
        shown["eval_dialogues"] = re.search(r"- `eval_dialogues=(\d+)`", text)[1]
        real = make_plan({"algo": algo}).settings
        assert shown == {name: str(real[name]) for name in shown}, algo
