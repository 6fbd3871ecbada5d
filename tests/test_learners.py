"""What must hold for every learner of dialogue acts, run over the table of algorithms."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from devices import OneDevice
from toys import BEST, Doors, DoorsTask

import dialogbench as db
from dialogbench.acts.env.goals import solvable
from dialogbench.algos.mlp import mlp
from dialogbench.algos.networks import Networks
from dialogbench.core.registry import ALGORITHMS, TASKS
from dialogbench.runs.demonstrations import demonstrate
from dialogbench.runs.loop import Trainer
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import read_log, trained_task, weights_of
from dialogbench.runs.sources import Collector, PairCollector, collector_for
from dialogbench.runs.stopwatch import Stopwatch, clock_of

VARIANTS = [(name, {"critic_lead": 0} if ALGORITHMS[name].two_sided else {}) for name in TASKS["town"].algorithms] + [
    ("dqn", {"actions": "composite", "duelling": True, "replay": "prioritised", "munchausen": 0}),
    ("dqn", {"replay": "lap", "double": True, "n_step": 1}),
    ("dqn", {"munchausen": 0, "double": True, "layers": 2}),
    ("dqfd", {"replay": "prioritised", "munchausen": 0.9, "lr_decay": 0.99}),
    ("pg", {"baseline": "none"}),
    ("gdpl", {"estimator": "clipped", "optimizer": "rmsprop"}),
    ("madpl", {"critic_lead": 0, "scripted_share": 0.5, "optimizer": "rmsprop"}),
]


def over(variants):
    return pytest.mark.parametrize(("algo", "changes"), variants, ids=lambda v: "-".join(v) if type(v) is dict else v)


FLAT = [(algo, changes if ALGORITHMS[algo].two_sided else changes | {"network": "mlp"}) for algo, changes in VARIANTS]
MIXED = {"train_worlds": "generated:1", "train_noise": "0,0.3", "horizon": 4}
SLOTS = [(name, {"network": "slots"}) for name in ("mle", "pg", "gdpl")] + [
    ("dqn", {"network": "slots", "replay": "prioritised", "double": True}),
    ("dqfd", {"network": "slots", "n_step": 3, "actions": "single"}),
    ("ppo", {"network": "slots", "memory": "gru", **MIXED}),
    ("ppo", {"network": "mlp", "memory": "gru", "train_users": "terse,fickle"}),
]
every_learner = over(FLAT + SLOTS)
QUICK = {"preset": "smoke", "progress": False, "device": "cpu"}


def final_weights(run):
    return torch.cat([tensor.ravel() for net in weights_of(run, "last")[1].values() for tensor in net.values()])


def learning_log(run):
    return [{k: v for k, v in row.items() if "second" not in k} for row in run.metrics]


@pytest.fixture
def doors(monkeypatch):
    monkeypatch.setitem(TASKS, "doors", DoorsTask)


@over([variant for variant in VARIANTS if not ALGORITHMS[variant[0]].two_sided])
def test_finds_the_toy_optimum(doors, monkeypatch, algo, changes):
    """The policy-gradient learners start from scratch, so that they cannot simply copy it.

    They start from fair coins: the usual 3% for each act suits hundreds of acts, and would hardly ever reach a door.
    """
    monkeypatch.setattr(Networks, "policy", lambda self, inputs, outputs: mlp(inputs, 32, 2, outputs))
    settings = {"steps": 16_000, "num_envs": 32, "hidden": 32, "lr": 5e-3} | changes | {"actions": None}
    fields = ALGORITHMS[algo].Settings.model_fields
    settings |= {
        name: value
        for name, value in {
            "clone_steps": 0,
            "entropy_weight": 0.1,
            "pretrain_steps": 5000,
            "demonstration_steps": 2000,
        }.items()
        if name in fields
    }
    run = db.train(algo, "doors", progress=False, **settings | ({"horizon": 8} if algo == "pg" else {}))
    obs, mask = np.eye(4, dtype=np.float32), Doors(4).observe()[1]
    assert np.array_equal(run.agent(checkpoint="last").act(obs, mask), BEST)
    if algo == "dqn":
        values = np.stack(list(run.agent(checkpoint="last").scores(obs, mask).values()), 1)
        np.testing.assert_allclose(values[2:, :3].max(1), 1, atol=0.03)
        if not run.settings["munchausen"]:  # whose bonus lowers the values of the other choices
            np.testing.assert_allclose(values[2:, :3], [[0, 1, 0.1], [1, 0, 0.1]], atol=0.03)


class Crash(Exception):
    pass


@every_learner
def test_same_seed_same_run_even_if_it_crashes(monkeypatch, algo, changes):
    """Small networks and a small replay, which therefore wraps round."""
    small = {"hidden": 24, "critic_hidden": 16, "estimator_hidden": 16, "replay_size": 3000, "demonstration_steps": 640}
    settings = QUICK | changes | {"steps": 9000, "eval_every": 4000, "eval_dialogues": 20, "test_dialogues": 20}
    settings |= {name: value for name, value in small.items() if name in ALGORITHMS[algo].Settings.model_fields}
    if changes.get("network") == "slots":
        settings |= {"num_envs": 256, "batch_size": 256}
    whole = db.train(algo, run_dir="whole", **settings)
    log, rows = Trainer._log, []

    def crashing(self, *arguments):
        log(self, *arguments)
        rows.append(self.position.step)
        if len(rows) == 3 or (rows[-1] > 4500 and max(rows[:-1]) <= 4500):
            raise Crash

    monkeypatch.setattr(Trainer, "_log", crashing)

    def crashed(run_dir, seed=0):
        with pytest.raises(Crash):
            db.train(algo, run_dir=run_dir, seed=seed, **settings)
        return final_weights(db.load(run_dir))

    other_seed = crashed("other", seed=1)
    rows.clear()
    assert not torch.equal(other_seed, crashed("broken"))
    crashed("broken")
    resumed = db.train(algo, run_dir="broken", **settings)
    assert torch.equal(final_weights(whole), final_weights(resumed))
    assert learning_log(whole) == learning_log(resumed) and whole.dialogues == resumed.dialogues


def train_on_meta(monkeypatch, algo, changes):
    """One update of each phase. A meta tensor has no values, so `.cpu()` gives zeros and `.item()` raises."""
    plan = make_plan(QUICK | changes | {"algo": algo, "batch_size": 512})
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))
    learner = plan.learner(plan.spec, plan.learning, torch.device("meta"), np.random.default_rng(0))
    shown = demonstrate(plan.task, learner, "rule", 1024, seed=0)
    if learner.wanted_demonstrations():
        learner.teach(shown)
    batches = {"rollouts": shown.rollout, "demonstrations": shown.rollout.flat(), "replay": None}
    if learner.two_sided:
        batches["rollouts"] = PairCollector(plan.task.pair_env(64, 0)).collect(*[lambda obs, mask: mask] * 2, 4)
    with OneDevice() as mode:
        learner.explore(shown.rollout.obs[0], shown.rollout.mask[0], 0.5)
        learner.reset(shown.rollout.terminated[0])
        for phase in learner.phases():
            mode.seen.clear()
            assert phase.update(batches[phase.source], 0.5)["grad_norm"].device.type == "meta"
            assert any("backward" in name for name in mode.seen) and any("addcdiv" in name for name in mode.seen)


@every_learner
def test_every_tensor_is_on_the_device(monkeypatch, algo, changes):
    train_on_meta(monkeypatch, algo, changes)


@pytest.mark.parametrize("changes", [{}, {"replay": "prioritised"}, {"network": "mlp"}], ids=str)
def test_a_gradient_step_of_dqn_takes_at_most_two_copies(monkeypatch, changes):
    """With the defaults that counts acting too. Otherwise, an update takes two, and one more to read its errors."""
    plan, read = make_plan(QUICK | changes | {"learning_starts": 0}), []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: read.append(1) or torch.zeros(tensor.shape))
    learner = plan.learner(plan.spec, plan.learning, torch.device("meta"), np.random.default_rng(0))
    collector = collector_for(plan.task, learner, 64, 0, None, [])
    learner.update(collector.collect(lambda obs, mask: learner.explore(obs, mask, 0.0), 1), 0.0)
    read.clear()
    with OneDevice() as mode:
        for _ in range(5):
            learner.update(collector.collect(lambda obs, mask: learner.explore(obs, mask, 0.0), 1), 0.0)
    copies, acting = mode.copies + len(read), 2 * 5 if changes else 0
    assert 5 < copies - acting <= 2 * 5 * plan.learning.updates


def test_auto_leaves_small_networks_on_the_cpu(monkeypatch):
    monkeypatch.setattr("dialogbench.runs.plan.find_device", lambda name: torch.device("cuda"))
    wanted = [{}, {"hidden": 512}, {"device": "cuda"}]
    assert [make_plan(settings).device.type for settings in wanted] == ["cpu", "cuda", "cuda"]


def test_the_stopwatch_waits_for_a_gpu(monkeypatch):
    """The work is still queued when `learning` returns, and takes an hour."""
    queued, now = [], [0.0]
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: now.append(now[-1] + (queued.pop() if queued else 0)))
    monkeypatch.setattr("dialogbench.runs.stopwatch.time", SimpleNamespace(perf_counter=lambda: now[-1]))
    watch = Stopwatch(clock_of(torch.device("cuda")))
    watch.timed("learning", queued.append)(3600)
    assert watch.spent["learning"] == 3600


def test_a_planted_cpu_tensor_is_caught(monkeypatch):
    class Careless(db.DQN):
        def _td_loss(self, errors, weights):
            return super()._td_loss(errors, torch.ones(len(errors)))

    with pytest.raises(RuntimeError, match="mixed devices"):
        train_on_meta(monkeypatch, Careless, {})


@pytest.mark.cuda
@every_learner
def test_trains_on_cuda_and_goes_on_on_the_cpu(algo, changes):
    settings = QUICK | changes | {"run_dir": "run"}
    run = db.train(algo, **settings | {"device": "cuda:0"})
    obs, mask = db.make(num_envs=64).reset()
    on_gpu, on_cpu = (db.load(run.path, device).agent().scores(obs, mask) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(np.array([*on_gpu.values()]), np.array([*on_cpu.values()]), atol=1e-3)
    assert db.train(algo, **settings | {"steps": 8000}).result["steps"] >= 8000


def test_truncation_bootstraps_from_the_final_observation():
    plan = make_plan(QUICK | {"network": "mlp", "user": "standard"})
    learner = plan.learner(plan.spec, plan.learning, torch.device("cpu"), np.random.default_rng(0))
    reqmore = plan.spec.action_names.index("general-reqmore-none-none")
    rollout = Collector(plan.task.env(1, 0)).collect(lambda obs, mask: learner.choices.action(np.array([reqmore])), 21)
    learner._store(rollout)
    last = learner._fields(learner.replay, np.array([19]))
    assert rollout.truncated[19, 0] and last["discount"] == pytest.approx(plan.learning.gamma)
    turn = learner.replay.observations(torch.tensor(last["far_obs"]))[0, plan.spec.observation_names.index("turn")]
    assert turn == pytest.approx(120 / 255)  # twenty turns in, not a new dialogue


def test_the_replay_outlives_episodes_and_holds_the_choice_that_was_made():
    plan = make_plan(QUICK | {"actions": "composite", "network": "mlp"})
    learner = plan.learner(plan.spec, plan.learning, torch.device("cpu"), np.random.default_rng(0))
    collector = Collector(plan.task.env(64, 0))
    rollout = collector.collect(lambda obs, mask: learner.explore(obs, mask, 0.0), 40)
    learner.update(rollout, 0.0)
    stored = learner.replay.take("action", np.arange(len(learner.replay)))
    assert rollout.terminated.any() and np.array_equal(learner.choices.action(stored), rollout.flat().action)
    assert stored.max() >= plan.spec.actions and len({*plan.spec.composites}) == len(plan.spec.composites)


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_evaluation_never_explores(algo):
    agent, (obs, mask) = db.train(algo, **QUICK).agent(), db.make(num_envs=256).reset()
    assert np.array_equal(agent.act(obs, mask), agent.act(obs, mask)) and not (agent.act(obs, mask) & ~mask).any()


def test_an_unsure_expert_offers_its_best_five_or_three():
    plan = make_plan(QUICK | {"algo": "dqfd", "candidates": 5, "network": "mlp"})
    learner = plan.learner(plan.spec, plan.learning, torch.device("cpu"), np.random.default_rng(0))
    scores = np.zeros((2, plan.spec.actions))
    scores[:, :5] = [[0.9, 0.89, 0.88, 0.87, 0.86], [0.9, 0.8, 0.7, 0.6, 0.5]]
    action, candidates = learner.imitate(scores > 0.895, scores, np.ones(scores.shape, bool))
    assert candidates.sum(1).tolist() == [5, 3] and (action & candidates).sum(1).tolist() == [1, 1]


def test_demonstrations_and_init_can_come_from_a_run():
    teacher = db.train("mle", **QUICK | {"steps": 20_000, "hidden": 48, "network": "mlp"})
    assert db.train("dqfd", demonstrations=teacher, candidates=5, network="mlp", **QUICK).config["code"][
        "demonstrations"
    ]
    tuned = db.train("ppo", init=teacher.path, **QUICK)
    assert tuned.settings["hidden"] == 48 and {row["phase"] for row in tuned.metrics} == {"train"}
    assert tuned.metrics[0]["step"] == 0 and tuned.metrics[0]["success"] == max(
        row["success"] for row in teacher.metrics if row["kind"] == "dev"
    )
    with pytest.raises(db.DialogbenchError, match=r"init: .*its networks are \['policy'\]"):
        db.train("dqn", init=teacher.path, **QUICK)


@pytest.mark.parametrize("algo", ["mle", "dqfd"])
def test_learning_from_the_corpus_selects_on_the_other_tenth(multiwoz, algo):
    """The goals of the dev transcripts are those that the checkpoint was chosen on."""
    run = db.train(algo, "multiwoz", data=multiwoz, demonstrations="corpus", **QUICK)
    assert any("nine tenths of dev" in note and "the other tenth" in note for note in run.result["notes"])
    heir = db.train("ppo" if algo == "mle" else "dqn", "multiwoz", data=multiwoz, init=run, **QUICK)
    assert heir.result["notes"][-3:] == run.result["notes"][-3:]
    world = trained_task(run).game.world
    assert len(world.corpus()) == 899 and len(world.held_out) == 100
    first = solvable(trained_task(run).game.tables, world.held_out)[:3]
    for each in (run, heir):
        assert [dialogue["goal"] for dialogue in read_log(each.path / "dev_transcripts.jsonl")[:3]] == first
    assert first != list(trained_task(run).game.goals("dev", 3))
