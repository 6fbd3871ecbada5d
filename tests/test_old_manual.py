"""The examples in the manual of 0.2.0 still run, changed only by the upgrade steps in the changelog."""

import re
import shutil

import gymnasium
import pytest
from conftest import ROOT, blocks
from examples import as_a_reader, as_cases

import dialogbench as db
from scripts.write_fixtures import FIXTURES

_, *_PARTS = re.split(r"^## (\S+)$", (FIXTURES / "0.2.0-manual/examples.txt").read_text("utf-8"), flags=re.MULTILINE)
PAGES = {
    page: [code for _, language, code in blocks(text) if language == "python"]
    for page, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)
}

UPGRADE_STEPS: dict[str, str] = {}
"""What an example says, and what it must say now. The changelog has to name both."""

STAND_INS = {
    '"offline"': '"small"',
    '"rule", "multiwoz"': '"rule", "town", dialogues=4',
    'task="multiwoz"': 'task="town"',
    'num_envs=1024, data="path"': 'num_envs=4, data="path/to/multiwoz"',
}
"""Smaller worlds, so that nothing is downloaded."""


def test_each_upgrade_step_is_in_the_changelog():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert [text for step in UPGRADE_STEPS.items() for text in step if text not in changelog] == []
    assert len(PAGES) == 14


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", as_cases(PAGES))
def test_a_page_runs(page, bike_shop):
    """The two examples that tune a language model with TRL take minutes, and test_model_training.py runs today's."""
    code = "\n".join(example for example in PAGES[page] if "from trl" not in example)
    for old, new in (UPGRADE_STEPS | STAND_INS).items():
        code = code.replace(old, new)
    shutil.copytree(bike_shop, "my_shop")
    shutil.copytree(FIXTURES / "0.2.0/text", "runs/sl")
    shutil.copytree(FIXTURES / "0.2.0/tree", "runs/my-run")
    with as_a_reader() as with_stand_ins:
        exec(with_stand_ins(code), {"__name__": "__main__", "db": db, "gymnasium": gymnasium})
