"""Other people's code: users' own, Gymnasium's, Stable-Baselines3's and the trackers'."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import in_a_child, manual
from gymnasium.utils.env_checker import check_env
from test_learners import QUICK

import dialogbench as db
from dialogbench.runs.run import weights_of
from dialogbench.runs.trackers import TRACKERS
from dialogbench.runs.user_code import code_hash

EXAMPLE = manual("extending.md", "class HuberDQN")


def test_the_documented_example_runs_in_under_forty_lines(capfd):
    Path("mine.py").write_text(EXAMPLE)
    (script := in_a_child(runpy.run_path, "mine.py", run_name="__main__")).join()
    printed = capfd.readouterr().out
    assert script.exitcode == 0
    (run,) = map(db.load, Path("runs").iterdir())
    assert len(EXAMPLE.splitlines()) < 40 and len(printed.splitlines()) == 11
    assert run.settings["delta"] == 0.2 and "largest_q" in run.metrics[-2]
    with pytest.raises(db.DialogbenchError, match="your own HuberDQN"):
        run.agent()
    assert db.evaluate(db.load(run.path, algo="mine.py:HuberDQN")).summary == run.result


@pytest.mark.parametrize(("old", "new"), [("delta=self.settings.delta", "delta=1.0"), ("- 0.02", "- 0.5")])
def test_edited_code_never_reuses_a_result(old, new):
    own = QUICK | {"algo": "mine.py:HuberDQN", "reward": "mine.py:impatient"}
    Path("mine.py").write_text(EXAMPLE)
    first = db.train(**own)
    assert db.train(**own).path == first.path
    Path("mine.py").write_text(EXAMPLE.replace(old, new))
    assert db.train(**own).path != first.path
    with pytest.raises(db.DialogbenchError, match="the hash of"):
        db.train(run_dir=first.path, **own)


def from_a_cell(source):
    namespace = {"__name__": "__main__", "db": db, "torch": torch, "np": np}
    exec(source, namespace)
    return namespace["Mine"]


WIDE = """
class Mine(db.PPO):
    def network(self, inputs, outputs):
        return torch.nn.Sequential(torch.nn.Linear(inputs, 7), torch.nn.Tanh(), torch.nn.Linear(7, outputs))
"""


def test_a_class_from_a_notebook_is_hashed_by_its_code(monkeypatch):
    monkeypatch.setattr("__main__.__file__", runpy.__file__, raising=False)  # as if a library had launched the code
    run = db.train(from_a_cell(WIDE), **QUICK)
    assert weights_of(db.load(run.path))[1]["policy"]["0.bias"].shape == (7,) and db.load(run.path).agent()
    assert db.train(from_a_cell("\n\n" + WIDE), **QUICK).path == run.path
    assert db.train(from_a_cell(WIDE.replace("Tanh", "ReLU")), **QUICK).path != run.path


BANDIT = """
class Mine(db.Learner):
    def setup(self):
        self.net = torch.nn.Linear(self.spec.observations, self.spec.actions).to(self.device)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)

    def act(self, obs, mask):
        return np.where(mask, self.net(self.tensor(obs)).detach().cpu().numpy(), -np.inf).argmax(1)

    def update(self, rollout, progress):
        flat = rollout.flat()
        chosen = self.net(self.tensor(flat.obs)).gather(1, self.tensor(flat.action)[:, None]).squeeze(1)
        loss = (chosen - self.tensor(flat.reward)).square().mean()
        return {"loss": loss, "grad_norm": self.descend(self.optimizer, loss), "answer": 42}
"""


def test_a_learner_from_scratch_with_its_own_reward():
    run = db.train(from_a_cell(BANDIT), reward=lambda obs, action, step: np.ones(len(obs)), **QUICK)
    row = [row for row in run.metrics if row["kind"] == "train"][-1]
    assert row["answer"] == 42 and row["reward"] == row["length"]
    assert run.agent().act(*db.make(num_envs=3).reset()).sum(1).tolist() == [1, 1, 1]


def test_a_policy_answers_outside_the_simulator():
    desk = db.train("mle", steps=30_000, progress=False).responder()
    desk.respond([["Inform", "ferry", "destination", "KELP BAY"], ["Inform", "ferry", "day", "friday"]])
    assert ["Inform", "ferry", "fare", "4 crowns"] in desk.respond([["Request", "ferry", "fare", "?"]])
    with pytest.raises(db.DialogbenchError, match="Did you mean 'fare'"):
        desk.respond([["Request", "ferry", "fair", "?"]])
    desk.reset()
    assert desk.belief == {}


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's sockets may be collected here
@pytest.mark.parametrize("actions", ["single", "multi"])
@pytest.mark.parametrize("name", ["Town-v2", "MultiWOZ-v2", "MultiWOZConvLab2-v1", "Custom-v2"])
def test_gymnasiums_checker(request, name, actions):
    data = {"T": None, "M": "multiwoz", "C": "bike_shop"}[name[0]]
    check_env(
        gymnasium.make(f"dialogbench/{name}", actions=actions, data=data and request.getfixturevalue(data)).unwrapped
    )


def test_the_vector_adapter_matches_the_single_one():
    one, many = gymnasium.make("dialogbench/Town-v2"), gymnasium.make_vec("dialogbench/Town-v2", num_envs=1)
    rng, ends = np.random.default_rng(0), 0
    (obs, info), (batch, _) = one.reset(seed=3), many.reset(seed=3)
    for _ in range(200):
        assert np.array_equal(obs, batch[0]) and np.array_equal(info["action_mask"], many.action_masks()[0])
        action = rng.choice(np.flatnonzero(info["action_mask"]))
        (obs, *rest, info), (batch, *rests, infos) = one.step(action), many.step(np.array([action]))
        assert rest == [array[0] for array in rests]
        if any(rest[1:]):
            assert np.array_equal(obs, infos["final_obs"][0])
            (obs, info), ends = one.reset(), ends + 1
    assert ends > 5


def test_stable_baselines3_beats_the_random_policy(bike_shop):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    shaped = {"data": bike_shop, "progress_reward": 0.5, "fact_cost": 0.02}  # random play hardly ever succeeds
    envs = make_vec_env(lambda: gymnasium.make("dialogbench/Custom-v2", **shaped), n_envs=16, seed=0)
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=3e-3, gamma=0.9, seed=0, device="cpu")
    model.learn(16_384)
    world = {"task": "custom", "data": bike_shop, "user": "standard"}
    learned = db.evaluate(lambda obs, mask: model.predict(obs, deterministic=True)[0], **world).summary
    assert learned["success_ci"][0] > db.evaluate("random", **world).summary["success_ci"][1]


def test_tensorboard_gets_scalars_and_histograms():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = db.train("ppo", track="tensorboard", histograms=True, network="mlp", **QUICK)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert {"train/grad_norm", "train/entropy", "train/kl", "clone/cloning_loss"} <= set(events.Tags()["scalars"])
    assert "policy/0.weight" in events.Tags()["histograms"]
    logged = [(row["step"], pytest.approx(row["success"])) for row in run.metrics if row["kind"] == "dev"]
    assert [(event.step, event.value) for event in events.Scalars("dev/success")] == logged


def test_wandb_offline(monkeypatch, tmp_path, recwarn):
    import wandb

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_PROJECT", "my-thesis")
    own = wandb.init()
    run = db.train(track="wandb", histograms=True, network="mlp", **QUICK)
    assert wandb.run is own
    own.log({"still open": 1})
    wandb.teardown()
    (record,) = run.path.glob("wandb/offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"train/q_mean", b"dev/success", b"q/0.weight", b"my-thesis"))
    assert not [warning for warning in recwarn if "Tracker" in str(warning.message)]


@pytest.mark.parametrize("breaks", ["__init__", "log", "close"])
def test_a_failing_tracker_never_ends_a_run(monkeypatch, breaks):
    def fail(*_):
        raise OSError("the tracker is down")

    methods = dict.fromkeys(["__init__", "log", "close"], lambda *_: None) | {breaks: fail}
    monkeypatch.setitem(TRACKERS, "tensorboard", type("Broken", (), methods))
    with pytest.warns(UserWarning, match="Tracker tensorboard failed"):
        assert db.train(track="tensorboard", **QUICK).result["steps"] == 4096


TABLE = """
class Mine(db.Learner):
    def setup(self):
        self.votes, self.tally = np.zeros((self.spec.observations, self.spec.actions)), {"updates": [0]}

    def act(self, obs, mask):
        return np.where(mask, obs @ self.votes, -np.inf).argmax(1)

    def update(self, rollout, progress):
        self.tally["updates"][0] += 1
        self.votes += self.rng.normal(size=self.votes.shape) / self.tally["updates"][0]
"""


def test_state_outside_modules_is_kept_for_testing_and_for_resuming():
    learner, (obs, mask) = from_a_cell(TABLE), db.make(num_envs=64).reset()
    whole = db.train(learner, run_dir="whole", **QUICK | {"steps": 8000})
    db.train(learner, run_dir="halves", **QUICK)
    halves = db.train(learner, run_dir="halves", **QUICK | {"steps": 8000})
    assert np.array_equal(whole.agent(checkpoint="last").act(obs, mask), halves.agent(checkpoint="last").act(obs, mask))
    best = next(row for row in whole.metrics if row["kind"] == "dev" and row["step"] == whole.result["checkpoint"])
    assert whole.agent()._learner.votes.any()
    assert db.evaluate(whole, split="dev", dialogues=50).summary["turns"] == best["turns"]


def test_values_that_code_depends_on_are_hashed():
    class Scaled:
        def __init__(self, scale):
            self.scale = scale

        def reward(self, obs, action, step):
            return step.reward * self.scale[0]

    scales = [[1], [2], torch.ones(1), -torch.ones(1), np.ones(1) * 3]
    assert len({code_hash(Scaled(scale).reward) for scale in scales * 2}) == len(scales)


def test_an_edited_neighbour_is_read_again():
    Path("mine.py").write_text("def reward(obs, action, step):\n    import pay\n    return step.reward * 0 + pay.WAGE")
    for wage in (1, 2):
        Path("pay.py").write_text(f"WAGE = {wage}")
        row = [row for row in db.train(reward="mine.py:reward", **QUICK).metrics if "reward" in row][-1]
        assert row["reward"] == pytest.approx(wage * row["length"])


def test_a_callbacks_own_notes_do_not_make_it_another_run():
    notes = {}

    def remember(row, learner):
        notes[row["step"]] = row

    assert db.train(callbacks=remember, **QUICK).path == db.train(callbacks=remember, **QUICK).path and notes
    with pytest.raises(db.DialogbenchError, match=r"a function of \(row, learner\)"):
        db.train(callbacks=lambda row: None, **QUICK)
