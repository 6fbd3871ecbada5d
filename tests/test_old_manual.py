"""The examples in the manual of 0.2.0 still run, changed only by the upgrade steps in the changelog."""

import re
import shutil

import gymnasium
import pytest
from conftest import ROOT, of_family
from test_corpora import small_multiwoz, write

import dialogbench as db
from dialogbench.core.registry import TASKS
from scripts.endpoints import serving
from scripts.write_fixtures import FIXTURES

_, *_PARTS = re.split(r"^## (\S+)$", (FIXTURES / "0.2.0-manual/examples.txt").read_text("utf-8"), flags=re.MULTILINE)
PAGES = {
    page: re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for page, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)
}
OWN_PAGES = {"tree.md": "tree", "teams.md": "teams"}

UPGRADE_STEPS: dict[str, str] = {}
"""What an example says, and what it must say now. The changelog has to name both."""

STAND_INS = {
    '"offline"': '"small"',
    'db.benchmark(run, "small")': 'db.benchmark(run, "small", jobs=0)',
    '"pretrained", "small"': '"pretrained", "small", jobs=0',
    "seeds=[0, 1, 2]": "seeds=[0], jobs=0, **TINY",
    "out_dir=found.path": "out_dir=found.path, dialogues=2, tries=1",
    '"rule", "multiwoz"': '"rule", "town", dialogues=4',
    'task="multiwoz"': 'task="town"',
    'num_envs=1024, data="path"': "num_envs=4, data=multiwoz",
    '"path/to/multiwoz"': "multiwoz",
    '"http://127.0.0.1:8080/v1"': "server.url",
}
"""Small budgets, and our own data and server in place of the reader's. Nothing is downloaded."""
TINY = {"preset": "smoke", "steps": 128, "num_envs": 32, "eval_every": 128, "eval_dialogues": 4, "test_dialogues": 4}


def test_each_upgrade_step_is_in_the_changelog():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert [text for step in UPGRADE_STEPS.items() for text in step if text not in changelog] == []
    assert len(PAGES) == 14


@pytest.fixture
def small_budgets(monkeypatch):
    train, evaluate = db.train, db.evaluate

    def train_briefly(algo, task=None, **settings):
        return train(algo, task, **settings | TINY | ({"steps": 0} if settings.get("steps") == 0 else {}))

    def evaluate_briefly(agent, task=None, **settings):
        return evaluate(agent, task, **settings | {"dialogues": 4})

    monkeypatch.setitem(vars(db), "train", train_briefly)
    monkeypatch.setitem(vars(db), "evaluate", evaluate_briefly)
    yield
    TASKS.pop("lamps", None)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [of_family(OWN_PAGES[page], page) if page in OWN_PAGES else page for page in PAGES])
def test_a_page_runs(page, small_budgets, bike_shop):
    """The two examples that tune a language model with TRL take minutes, and test_agents.py runs today's."""
    code = "\n".join(example for example in PAGES[page] if "from trl" not in example)
    for old, new in (UPGRADE_STEPS | STAND_INS).items():
        code = code.replace(old, new)
    shutil.copytree(bike_shop, "my_shop")
    shutil.copytree(FIXTURES / "0.2.0/text", "runs/sl")
    shutil.copytree(FIXTURES / "0.2.0/tree", "runs/my-run")
    names = {"__name__": "__main__", "db": db, "gymnasium": gymnasium, "TINY": TINY, "multiwoz": small_multiwoz()}
    write("predictions.json.gz", {"t1": [{"response": "[train_id]"}]})
    with serving(lambda request: {"content": "Sorry."}) as server:
        exec(code, names | {"server": server})
