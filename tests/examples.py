"""What a reader of the manual has at hand, in small: data, a model's server, and time to train."""

from contextlib import contextmanager
from dataclasses import replace
from functools import wraps

import pytest
from conftest import of_family
from test_corpora import small_multiwoz, write

import dialogbench as db
from dialogbench.acts.learning.suite import LEARNING
from dialogbench.core.registry import LEARNING_SUITES, TASKS
from scripts.endpoints import serving

TINY = {"steps": 128, "num_envs": 32, "eval_every": 128, "eval_dialogues": 4, "test_dialogues": 4}
TINY_TEXT = {"steps": 16, "num_envs": 2, "eval_dialogues": 1, "test_dialogues": 1, "max_exchanges": 2}
TINIER = {"text_sl": TINY_TEXT | {"user_steps": 16, "scorer_steps": 0}, "text_rl": TINY_TEXT}


def as_cases(pages):
    """A family's page is left out if the family has been deleted."""
    return [of_family(page.removesuffix(".md"), page) if page in ("tree.md", "teams.md") else page for page in pages]


def small_budgets(patch):
    """Each public function does what it is asked to, but briefly, and in this process."""
    train, evaluate, compare, benchmark, crossplay = db.train, db.evaluate, db.compare, db.benchmark, db.crossplay

    def train_briefly(algo, task=None, preset=None, **settings):
        budget = TINY | TINIER.get(algo, {}) | ({"steps": 0} if settings.get("steps") == 0 else {})
        return train(algo, task, preset=f"{preset},smoke" if preset else "smoke", **settings | budget)

    @wraps(evaluate)
    def evaluate_briefly(agent, task=None, **settings):
        return evaluate(agent, task, **settings | {"dialogues": 4})

    def compare_briefly(arms, seeds=None, **settings):
        budget = {} if "suite" in settings else TINY | {"preset": "smoke"}
        return compare(arms, [0], **settings | budget | {"jobs": 0, "scheduler": None})

    def crossplay_briefly(systems, users=None, **settings):
        return crossplay(systems, users or ["standard"], **settings | {"dialogues": 2, "tries": 1})

    cell = replace(LEARNING.cells[0], given=LEARNING.cells[0].given | TINY)
    patch.setitem(LEARNING_SUITES, "learning", replace(LEARNING, cells=[cell]))
    patch.setitem(vars(db), "train", train_briefly)
    patch.setitem(vars(db), "evaluate", evaluate_briefly)
    patch.setitem(vars(db), "compare", compare_briefly)
    patch.setitem(vars(db), "crossplay", crossplay_briefly)
    patch.setitem(vars(db), "benchmark", lambda *given, **settings: benchmark(*given, **settings | {"jobs": 0}))
    patch.setattr("dialogbench.api.gate.evaluate", evaluate_briefly)


@contextmanager
def as_a_reader():
    """Gives a function that puts our server and our data into an example. A download would fail."""
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(lambda request: {"role": "assistant", "content": "Sorry."}) as server,
    ):
        small_budgets(patch)
        patch.setattr(TASKS, "data", dict(TASKS.data))  # an example may register a task
        patch.setattr("dialogbench.tables.download._fetch_one", lambda url, *_: pytest.fail(f"It downloads {url}."))
        patch.setenv("OPENAI_BASE_URL", server.url)
        patch.setenv("OPENAI_API_KEY", "none")
        multiwoz = str(small_multiwoz())
        write("predictions.json.gz", {"t1": [{"response": "[train_id]"}]})
        yield lambda code: code.replace("http://127.0.0.1:8080/v1", server.url).replace("path/to/multiwoz", multiwoz)
