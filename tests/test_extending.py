"""A family of tasks from outside the package, and learners with a memory."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from conftest import manual

import dialogbench as db
from dialogbench.core.registry import TASKS
from dialogbench.runs.run import weights_of


@pytest.fixture
def lamps(monkeypatch):
    monkeypatch.setattr(TASKS, "data", dict(TASKS.data))
    Path("lamps.py").write_text(manual("extending.md", "class Lamps"))
    return runpy.run_path("lamps.py", run_name="__main__")


def test_the_manuals_task_trains_evaluates_and_plots(lamps):
    run = lamps["run"]
    blind = db.evaluate(lambda obs, mask: mask.argmax(1), "lamps")
    assert db.evaluate(run).summary["success"] == 1 and 0.2 < blind.summary["success"] < 0.5
    assert blind.summary["fingerprint"] == run.result["fingerprint"] != db.evaluate(run, seed=1).summary["fingerprint"]
    assert Path("curves.png").stat().st_size > 5000 and "Success 1.000 on 100 test" in db.show(run)._repr_html_()
    failed = sum(not episode["success"] for episode in blind.dialogues)
    assert db.plot_failures(blind).axes[0].get_title("left") == f"{failed} of 100 dialogues failed"
    bench = db.explore(run)
    assert not bench.errors and "True" in bench.panel(0).picture.value
    rows = db.compare({"dqn": {"task": "lamps", "steps": 2000}, "blind": blind}, [0], progress=False).rows
    assert [row["arm"] for row in rows] == ["dqn", "blind"]
    for lacking in (run.responder, lambda: db.score("lamps.py", "lamps"), lambda: db.make_pettingzoo("lamps")):
        with pytest.raises(db.DialogbenchError, match="Task lamps (cannot|has no)"):
            lacking()


class Clock(db.Learner):
    """Counts each dialogue's turns, in place, and checks the count against the observation's."""

    def setup(self):
        self.turns, self.checked = np.zeros(self.settings.num_envs, int), 0

    def reset(self, ended=None):
        self.turns[slice(None) if ended is None else ended] = 0

    def act(self, obs, mask):
        self.turns += 100  # which would spoil the count, were this the learner in training
        return mask

    def explore(self, obs, mask, progress):
        turn = obs[:, self.spec.observation_names.index("turn")]
        assert np.array_equal(np.round(turn * 255 / 6), self.turns)
        self.turns += 1
        self.checked += int((self.turns == 1).sum())
        return mask & (self.rng.random(mask.shape) < 0.3)

    def update(self, rollout, progress):
        return {}


MEMORY = {"steps": 2000, "num_envs": 16, "horizon": 4, "eval_every": 300, "eval_dialogues": 5, "test_dialogues": 5}


def test_a_learner_is_told_which_dialogues_end_and_evaluation_leaves_its_memory_alone():
    run = db.train(Clock, progress=False, **MEMORY)
    assert weights_of(run, "last")[1]["checked"] > 5 * 16


def test_a_reset_without_its_argument_is_refused():
    class Forgetful(Clock):
        def reset(self):
            pass

    with pytest.raises(db.DialogbenchError, match=r"def reset\(self, ended=None\)"):
        db.train(Forgetful, progress=False, **MEMORY)
