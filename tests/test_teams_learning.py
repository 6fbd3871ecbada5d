"""ToM2C: the network, its three updates, and whole runs from training to the workbench."""

from functools import partial

import numpy as np
import pytest
import torch
from test_learners import OneDevice

import dialogbench as db
from dialogbench.runs.checkpoint import state_hash
from dialogbench.runs.loop import Trainer
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import weights_of
from dialogbench.runs.sources import Collector
from dialogbench.teams.learning.network import unpack

both = pytest.mark.parametrize("task", ["msmtc", "cn"])
TINY = {"agents": 3, "targets": 3, "num_envs": 8, "horizon": 4, "train_length": 3, "length": 4}
QUICK = TINY | {"steps": 128, "eval_every": 64, "eval_dialogues": 4, "test_dialogues": 6, "progress": False}


def started(task, device="cpu", **settings):
    """A learner, and a function that plays one rollout."""
    plan = make_plan({"algo": "tom2c", "task": task} | TINY | settings)
    torch.manual_seed(0)
    learner = plan.learner(plan.spec, plan.learning, torch.device(device), np.random.default_rng(0))
    learner.start_from(learner.weights())
    collector = Collector(plan.task.env(plan.learning.num_envs, 0))
    return learner, partial(collector.collect, partial(learner.explore, progress=0), plan.learning.horizon)


def moved(learner, action):
    """The parts of the network that `action` changes."""
    before = {name: part.clone() for name, part in learner.network.state_dict().items()}
    action()
    return {name.split(".")[0] for name, now in learner.network.state_dict().items() if not now.equal(before[name])}


@pytest.mark.parametrize(("task", "whole", "sender"), [("msmtc", 1_303_512, 1_247_330), ("cn", 620_257, 555_074)])
def test_the_paper_s_sizes(task, whole, sender):
    """In `cn` the reference also has a GRU that nothing reads."""
    network = started(task, preset="paper", agents=7)[0].network
    sizes = [sum(parameter.numel() for parameter in part.parameters()) for part in (network, network.sender)]
    assert sizes == [whole - 6400 * (task == "cn"), sender]


def test_the_sender_equals_its_plain_definition():
    sender, x = started("cn")[0].network.sender, torch.randn(20, 3, 3)

    def layer(linear, *parts):
        return torch.nn.Linear.forward(linear, torch.cat(parts)).relu()

    def block(number, *parts):
        return layer(sender.rounds[number].second, layer(sender.rounds[number].first, *parts))

    for i, graph in enumerate(x.movedim(0, -1)):
        n0, e0 = [layer(sender.node, a) for a in graph], [[layer(sender.edge, a, b) for b in graph] for a in graph]
        e1 = [[block(0, n0[a], n0[b], e0[a][b]) for b in range(3)] for a in range(3)]
        n1 = [block(1, n0[a], n0[a], sum(e1[a])) for a in range(3)]
        last = torch.stack([layer(sender.last, block(2, n1[i], n1[j], e1[i][j]), e0[i][j]) for j in range(3)])
        torch.testing.assert_close(sender(x)[i], torch.nn.Linear.forward(sender.speak, last).diff()[:, 0])


@both
@pytest.mark.parametrize("update", ["ppo", "a2c"])
def test_a_replay_reproduces_the_rollout(task, update):
    """The second rollout starts in mid-episode, and an episode ends inside it."""
    learner, play = started(task, update=update, batch_size=8, message_loss=0.2)
    learner.update(play(), 0)
    rollout, data, net = play(), learner._recorded(), learner.network
    assert 0 < data["edges"].sum() < data["links"].sum() and data["mate_state"][..., 0, :].any()

    def log_prob(logits, goals):
        if task == "cn":
            return (logits.log_softmax(1) * goals).sum(1, keepdim=True)
        return torch.distributions.Bernoulli(logits=logits).log_prob(goals)

    for batch in learner._batches(data):
        torch.testing.assert_close(log_prob(learner._replay(batch).logits, batch["goals"]), batch["log_prob"])
    parts = unpack(learner.spec, torch.tensor(rollout.obs))  # and from the observations alone, guesses included
    percept, mates = net.perceive(parts, data["own_state"][..., 0, :])[0], data["mate_state"][..., 0, :]
    decision = net.decide(parts, percept, *net.guess(parts, percept, net.follow(parts, mates)[0]))
    goals = torch.tensor(rollout.action).view(4, 8, 3, 3).permute(2, 3, 0, 1).float()
    torch.testing.assert_close((log_prob(decision.logits, goals), decision.edges), (data["log_prob"], data["edges"]))


@both
@pytest.mark.parametrize(
    ("settings", "told"), [({"edges": "all"}, True), ({"edges": "none"}, False), ({"talk_range": 0}, False)]
)
def test_only_messages_carry_what_another_agent_senses(task, settings, told):
    learner, play = started(task, **settings)
    obs, mask = (array[0] for array in play()[:2])
    other = obs.copy()
    for part in ("rows", "sees"):
        learner.spec.parts(other)[part][:, 0] = learner.spec.parts(obs)[part][:, 1]
    first, second = (np.array(list(learner.scores(each, mask).values())) for each in (obs, other))
    assert not np.array_equal(first[:3], second[:3]) and np.array_equal(first[3:], second[3:]) != told


@both
def test_each_update_trains_its_own_weights(task):
    policy = {"encoder", "sender", "view", "actor", "critic"} | ({"remember"} if task == "msmtc" else set())
    learner, play = started(task, mind_every=2, update="a2c", horizon=3)
    assert moved(learner, lambda: learner.update(play(), 0)) == policy
    assert moved(learner, lambda: learner.update(play(), 0)) == policy | {"mind"}
    learner, play = started(task, stage="reduce")
    assert moved(learner, lambda: learner._reduce(play(), 0)) == {"sender"}


def test_every_setting_changes_what_is_learned():
    def outcome(**settings):
        learner, play = started("msmtc", **{"batch_size": 16, "horizon": 3} | settings)
        learner.phases()[0].update(play(), 0.5)
        return state_hash(learner.weights())

    changes = {"prior_weight": 1, "amsgrad": True, "adam_eps": 1e-3, "standardise": "world", "curriculum": True}
    changes |= {"update": "a2c", "epochs": 2, "clip": 1e-4, "mind_share": 1, "mind_grad_norm": 1e-9, "mask": True}
    changes |= {"residual": False, "scaled": False, "critic": "agents", "edges": "random", "mind": False}
    reductions = {"influence": "all", "edge_share": "none", "decay_every": 1, "lr": 0.1}
    outcomes = [outcome(), outcome(stage="reduce"), *(outcome(**{name: value}) for name, value in changes.items())]
    outcomes += [outcome(stage="reduce", **{name: value}) for name, value in reductions.items()]
    assert len(set(outcomes)) == len(outcomes) and outcome() == outcomes[0]


def test_the_step_limit_is_bootstrapped():
    learner, play = started("msmtc", standardise="off", gae_lambda=0, horizon=3)
    rollout, data = play(), learner._recorded()
    value = learner._think(rollout.next_obs[2], rollout.next_mask[2], learner.exploring)[0]["value"][0]
    assert rollout.truncated[2].all() and value.abs().min() > 0
    torch.testing.assert_close(
        learner._advantages(rollout, data, 0.5)["target"][2], torch.tensor(rollout.reward[2]) + value / 2
    )


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_a_gradient_that_is_not_finite_is_skipped_and_counted(optimizer):
    learner, play = started("msmtc", optimizer=optimizer)
    hook = learner.network.actor.weight.register_hook(lambda gradient: gradient * torch.inf)
    assert moved(learner, lambda: learner.update(play(), 0)) == {"mind"}
    hook.remove()
    logged = {}
    assert "actor" in moved(learner, lambda: logged.update(learner.update(play(), 0)))
    assert logged["skipped_updates"] == 1 and np.isfinite([float(value) for value in logged.values()]).all()
    assert logged["edge_divergence"] > 0


def test_masks_hold_while_exploring():
    learner, play = started("msmtc", agents=7, mask=True, talk_range=1600)
    rollout = play()
    links, edges = (torch.cat([step[name] for step in learner.trace]) for name in ("links", "edges"))
    assert rollout.action.any() and not (rollout.action & ~rollout.mask).any()
    assert links.mean() < 0.6 and (edges <= links).all() and learner.update(rollout, 0)["skipped_updates"] == 0


def test_the_curriculum_reaches_the_environment():
    settings = QUICK | {"steps": 160, "num_envs": 1, "horizon": 20, "eval_every": 160}
    rows = [row for row in db.train("tom2c", "msmtc", curriculum=True, **settings).metrics if row["kind"] == "train"]
    assert (rows[0]["gamma"], rows[0]["length"]) == (0.1, 20) and rows[-1]["gamma"] > 0.9
    # The limit is 40 from a fifth of the budget and 60 from a third, so the third episode outgrows the first of these.
    assert [row["length"] for row in rows if "length" in row][:3] == [20, 20, 60]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = QUICK | {"steps": 8000, "eval_every": 8000, "num_envs": 64, "train_length": 4, "test_dialogues": 100}
    return db.train("tom2c", "cn", run_dir=tmp_path_factory.mktemp("run"), **settings | {"mind_share": 1})


def test_a_team_learns_and_its_result_can_be_had_again(trained):
    result, chance = trained.result, db.evaluate("random", "cn", agents=3, targets=3, length=4, dialogues=100).summary
    assert result["fingerprint"] == chance["fingerprint"] and result["reward_ci"][0] > chance["reward_ci"][1]
    assert result["goal_accuracy"] > result["goal_majority"] + 0.2 and result["bandwidth"] == pytest.approx(
        3 * result["edges"]
    )
    assert result["observation_accuracy"] > result["observation_majority"] == pytest.approx(2 / 3)
    assert np.mean([episode["reward"] for episode in trained.dialogues]) == pytest.approx(result["reward"])
    assert db.evaluate(trained, dialogues=3).dialogues == trained.dialogues[:3]
    assert (
        db.evaluate(trained.agent().act, "cn", agents=3, targets=3, length=4, dialogues=100).summary["reward"]
        == result["reward"]
    )
    assert db.evaluate(trained, dialogues=3, message_loss=1).summary["edges"] == 0


def test_reduction_keeps_its_share_of_the_edges_and_its_last_checkpoint(trained):
    settings = QUICK | {"num_envs": 64, "steps": 512, "eval_every": 256, "test_dialogues": 100}
    reduced = db.train("tom2c", "cn", init=trained, preset="reduce", edge_share=0.25, **settings)
    assert 1 < reduced.result["edges"] < 2 < trained.result["edges"] and reduced.result["checkpoint"] == 512
    with pytest.raises(db.DialogbenchError, match="Give such a run as `init`"):
        db.train("tom2c", "cn", preset="reduce")


def test_only_sensors_move_to_other_team_sizes(trained):
    run = db.train("tom2c", "msmtc", edges="all", sender_width=3, **QUICK)
    assert db.evaluate(run, agents=5, targets=2, dialogues=2).summary["edges"] == 20
    assert db.train("tom2c", "msmtc", init=run, **QUICK | {"agents": 2}).result["edges"] == 2
    with pytest.raises(db.DialogbenchError, match="another world"):
        db.evaluate(trained, agents=4)


@pytest.mark.parametrize("stage", ["train", "reduce"])
def test_a_crash_changes_nothing(trained, monkeypatch, stage):
    own = {"task": "cn", "init": trained} if stage == "reduce" else {"task": "msmtc", "mind_every": 2, "horizon": 2}
    train, log = partial(db.train, "tom2c", stage=stage, **QUICK | own), Trainer._log

    def crashing(self, *arguments):
        log(self, *arguments)
        if self.position.step == 96:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Trainer, "_log", crashing)
        train(run_dir="broken")
    whole, resumed = train(run_dir="whole"), train(run_dir="broken")
    assert state_hash(weights_of(whole, "last")[1]) == state_hash(weights_of(resumed, "last")[1])
    assert whole.dialogues == resumed.dialogues


def test_the_workbench_shows_what_was_played(trained):
    bench = db.explore(trained)
    stepper, episode = bench.panel(0), trained.dialogues[2]
    stepper.number.value, stepper.page.focus.value = 2, 1
    stepper.step(1)
    picture, guess = stepper.picture.value, stepper.lines[0][1][1]["guesses"][1, 2, 0]
    assert picture.count('"db-message"') == episode["messages"][1].count("1") and picture.count('"db-goal"') == 3
    assert f">{guess:.2f}<" in picture and f"{episode['reward']:.3f} over the episode" in picture
    assert f"{episode['reward']:.3f} over the episode" in db.show(trained)._repr_html_()
    bench.choices.system.value = "central"
    assert "makes no guesses" in stepper.picture.value and stepper.cursor.value == 1
    sensing = db.explore([], "msmtc", length=2).panel(0)
    assert sensing.picture.value.count('"db-view"') == 4
    assert not any(panel.errors for panel in (bench, stepper, sensing))


@pytest.mark.parametrize(("task", "settings"), [("msmtc", {}), ("cn", {"update": "a2c"}), ("cn", {"stage": "reduce"})])
def test_every_tensor_is_on_the_device(monkeypatch, task, settings):
    """A meta tensor has no values, so `.cpu()` gives zeros and `.item()` raises."""
    rollout = started(task, horizon=1)[1]()
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))
    learner = started(task, "meta", **settings)[0]
    with OneDevice():
        learner.explore(rollout.obs[0], rollout.mask[0], 0)
        assert learner.phases()[0].update(rollout, 0)["grad_norm"].device.type == "meta"


@pytest.mark.cuda
@both
def test_it_trains_on_cuda_and_goes_on_on_the_cpu(task):
    run = db.train("tom2c", task, device="cuda", run_dir="run", **QUICK)
    obs, mask = db.make(task, num_envs=8, agents=3, targets=3).observe()
    on_gpu, on_cpu = ([*db.load("run", device).agent().scores(obs, mask).values()] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)
    assert db.train("tom2c", task, device="cuda", init=run, stage="reduce", **QUICK).result["checkpoint"] == 128
    assert db.train("tom2c", task, device="cpu", run_dir="run", **QUICK | {"steps": 192}).result["steps"] == 192
    learner, play = started(task, "cuda")
    learner.network.actor.weight.register_hook(lambda gradient: gradient * torch.inf)
    assert moved(learner, lambda: learner.update(play(), 0)) == {"mind"} and learner.skipped == 1


def test_geometry_brings_the_sensor_frame():
    assert make_plan({"algo": "tom2c", "task": "msmtc", "geometry": True}).task.settings.frame == "sensor"
    with pytest.raises(db.DialogbenchError, match="needs frame sensor"):
        make_plan({"algo": "tom2c", "task": "msmtc", "geometry": True, "frame": "world"})
