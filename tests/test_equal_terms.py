"""A user's own learner meets ours on equal terms, and a comparison says where they are not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import of_family

import dialogbench as db
from dialogbench.acts.learning.suite import LEARNING
from dialogbench.api.studies.ranking import ranked
from dialogbench.core.registry import ALGORITHMS, LEARNING_SUITES, TASKS
from dialogbench.runs.checkpoint import state_hash
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import weights_of

TINY = {"steps": 1024, "num_envs": 32, "eval_every": 1024, "eval_dialogues": 4, "test_dialogues": 4, "progress": False}
REWARD = ("reward", "act_cost", "fact_cost", "progress_reward", "domain_reward")
CONDITIONS = [{}, {"noise": 0.3}, {"network": "mlp"}, {"init": "pretrained"}, {"preset": "noisy"}]


def settings_of(algo, **given):
    return {name: value for name, value in make_plan({"algo": algo, **given}).settings.items() if name != "algo"}


def empty_subclass(algo):
    return type("Same", (ALGORITHMS[algo],), {"__module__": "__main__"})


@pytest.mark.parametrize(
    ("algo", "given"),
    [(algo, {}) for algo in TASKS["town"].algorithms]
    + [
        ("gdpl", {"memory": "gru"}),
        of_family("tree", "dqn", {"task": "tree", "encoder": "ngrams", "teacher_weight": 0.1}),
    ],
    ids=str,
)
def test_an_empty_subclass_ends_with_its_parents_weights(algo, given):
    tiny = {name: value for name, value in TINY.items() if name != "num_envs" or algo != "mle"}
    runs = [db.train(kind, preset="smoke", **tiny, **given) for kind in (algo, empty_subclass(algo))]
    assert runs[0].path != runs[1].path and len({state_hash(weights_of(run, "last")[1]) for run in runs}) == 1


@pytest.mark.parametrize("given", CONDITIONS, ids=str)
def test_a_subclass_gets_its_parents_settings_and_all_get_one_reward(given):
    algos = ("dqn", "dqfd", "pg", "ppo", "gdpl")
    resolved = [settings_of(algo, **given) for algo in algos]
    assert resolved == [settings_of(empty_subclass(algo), **given) for algo in algos]
    task = TASKS["town"].Settings()
    assert all(settings[name] == getattr(task, name) for settings in resolved for name in REWARD)


@pytest.mark.parametrize("algo", ["dqn", "dqfd", "mle", "pg", "ppo", "gdpl", "madpl"])
def test_the_defaults_are_the_notebooks_and_a_setting_changes_only_itself(algo):
    usual, declared = settings_of(algo), ALGORITHMS[algo].Settings().model_dump()
    assert declared.items() <= usual.items()
    for name, value in {"hidden": 48, "layers": 3, "actions": "single", "double": True, "memory": "gru"}.items():
        assert name not in declared or settings_of(algo, **{name: value}) == usual | {name: value}


def test_a_harder_task_names_its_preset_and_a_subclasss_own_default_outranks_it():
    class Patient(db.DQN):
        presets = {"bold": {"lr": 0.5}}

        class Settings(db.DQN.Settings):
            gamma: float = 0.5

    plan = make_plan({"algo": Patient, "noise": 0.3, "preset": "bold"})
    assert (plan.presets, plan.learning.gamma, plan.learning.lr) == (["noisy", "bold"], 0.5, 0.5)
    assert plan.learning.steps == db.DQN.presets["noisy"]["steps"]
    assert db.train("dqn", noise=0.3, **TINY).result["presets"] == ["noisy"]


class Quantiles(db.DQN):
    """With squared errors, as the usual Huber loss has near 0."""

    def network(self, inputs, outputs):
        return super().network(inputs, outputs, atoms=4)

    def loss(self, batch):
        errors = self.targets(batch)[:, None, :] - self.chosen(self.q(batch["obs"]), batch)[:, :, None]
        levels = (torch.arange(4, device=self.device)[:, None] + 0.5) / 4
        return (errors.square() * (levels - (errors < 0).float()).abs()).mean()


def test_a_distributional_dqn_learns_on_the_default_network():
    run = db.train(
        Quantiles,
        user="standard",
        lr=0.01,
        gamma=0.8,
        **TINY | {"steps": 25_000, "num_envs": 256, "eval_every": 25_000},
    )
    assert run.settings["network"] == "slots" and db.evaluate(run, dialogues=50).summary["success"] > 0.5


@pytest.mark.parametrize("network", ["slots", "mlp"])
def test_atoms_serve_every_kind_of_target_and_replay(network):
    run = db.train(Quantiles, network=network, double=True, replay="prioritised", learning_starts=64, **TINY)
    assert np.isfinite(run.metrics[-2]["loss"])


@pytest.mark.parametrize("parent", [db.DQN, db.PPO])
def test_a_network_of_ones_own_trains_and_says_why_it_plays_no_other_world(parent):
    class Plain(parent):
        def network(self, inputs, outputs):
            return torch.nn.Linear(inputs, outputs)

    run = db.train(Plain, **TINY)
    with pytest.raises(db.DialogbenchError, match="own `network` reads"):
        db.evaluate(run, "generated", dialogues=2)


def test_a_loss_for_the_flat_network_stops_at_once_with_the_upgrade_step():
    class Old(db.DQN):
        def loss(self, batch):
            chosen = self.q(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
            return (chosen - self.targets(batch)).square().mean()

    with pytest.raises(db.DialogbenchError, match="(?s)Your `loss` failed.*network=mlp.*self.chosen"):
        db.train(Old, progress=False)
    assert db.train(Old, network="mlp", learning_starts=64, **TINY).result


def test_arms_get_one_budget_and_warm_start_and_every_table_names_the_rest(monkeypatch):
    monkeypatch.setitem(db.DQN.presets, "noisy", {"steps": 512})
    monkeypatch.setitem(db.PPO.presets, "noisy", {"steps": 1024, "clone_steps": 256, "demonstration_steps": 64})
    arms = {"dqn": "dqn", "ppo": "ppo", "warm": {"algo": "ppo", "clone_steps": 128}}
    shared = {name: value for name, value in TINY.items() if name != "steps"}
    found = db.compare(arms, [0], noise=0.1, jobs=0, **shared)
    terms = [(runs[0].settings["steps"], runs[0].settings.get("clone_steps")) for runs in found.runs.values()]
    assert terms == [(1024, None), (1024, 0), (1024, 128)]
    tables = (found.path / "tables.tex").read_text().split(r"\begin{table}")[1:]
    assert len(tables) == 3 and all(
        "0 in ppo, 128 in warm" in each and "hidden is 64 in dqn" in each for each in tables
    )


def test_a_suite_trains_every_cell_from_scratch_and_ranks(monkeypatch):
    small = {"steps": 640, "eval_every": 64, "eval_dialogues": 10, "test_dialogues": 10}
    cells = [replace(cell, given={**cell.given, **small}) for cell in LEARNING.cells if cell.condition == "noise 0.3"]
    monkeypatch.setitem(LEARNING_SUITES, "learning", replace(LEARNING, cells=cells))
    arms = {"new": {"algo": "ppo"}, "taught": {"algo": "ppo", "init": "pretrained", "lr": 1e-5}}
    found = db.compare(arms, [0, 1], suite="learning", jobs=0, num_envs=16, horizon=4, progress=False)
    assert [row["arm"] for row in found.rows] == ["taught", "new"] and found.differences[0]["separated"]
    assert [row["steps_to_mark"] for row in found.rows] == [64, np.inf] and found.differences[0]["chance"] == 1
    assert {run.settings["clone_steps"] for run in found.runs["new"]} == {0} and "init" in found.flags[0]
    assert "without multiwoz" in (found.path / "tables.tex").read_text() and "never" in found._repr_html_()
    for arm, complaint in [({"steps": 5}, "decides steps"), ("rule", "give a learner"), ({"lr": [1, 2]}, "no grid")]:
        with pytest.raises(db.DialogbenchError, match=complaint):
            db.compare({"a": arm}, suite="learning")


def test_a_suite_seldom_separates_a_learner_from_itself(monkeypatch):
    monkeypatch.setattr("dialogbench.core.intervals.DRAWS", 200)
    rng, separated = np.random.default_rng(0), []
    for _ in range(200):
        finals = {arm: rng.normal(np.linspace(0.3, 0.8, 6), 0.1, (3, 6)) for arm in "ab"}
        found = ranked(finals, {arm: scores[..., None] for arm, scores in finals.items()}, np.ones(1), 0.5)
        separated.append(found.differences[0]["separated"])
    assert 0 < np.mean(separated) < 0.1
