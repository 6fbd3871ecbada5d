"""The slot network: one policy for every world, `pretrained`, mixtures, memory and logs."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, shared

import dialogbench as db
from dialogbench.acts.data.generated import generate_world
from dialogbench.acts.data.world import Domain, World
from dialogbench.acts.engine.turn import AGENDA
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.env import Dialogues
from dialogbench.acts.env.game import Game
from dialogbench.acts.env.protocols import GROUNDED, ActSettings
from dialogbench.acts.learning.pretrained import pretrained_logits
from dialogbench.runs.agent import Agent
from dialogbench.runs.demonstrations import demonstrate
from dialogbench.runs.loop import Trainer
from dialogbench.runs.plan import make_plan
from dialogbench.runs.sources import collector_for
from dialogbench.runs.stopwatch import time_spent
from dialogbench.runs.task import build_task

TINY = {"steps": 512, "num_envs": 32, "eval_every": 512, "eval_dialogues": 20, "test_dialogues": 20, "progress": False}


def learner_for(**settings):
    return Trainer(make_plan(settings), Path()).learner


@pytest.fixture(scope="module")
def agent():
    return Agent(learner_for(algo="ppo", init="pretrained"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return db.train("ppo", init="pretrained", run_dir=tmp_path_factory.mktemp("run"), **TINY)


@pytest.mark.parametrize("task", ["town", "multiwoz", "sgd"])
def test_the_compact_observation_is_the_flat_one_and_more(task):
    game = build_task(task, {"data": shared(f"data/{task}")} if task != "town" else {}).game
    dialogues, compact = Dialogues(game, ActSettings(noise=0.2), game.goals("dev", 32), 32, 0, False), game.compact
    batch = dialogues.begin()
    for _ in range(6):
        (obs, mask), topics = dialogues.look(), compact.topics(batch.obs)
        assert np.array_equal(obs * ~compact.worked_out, compact.observed(batch.obs, topics))
        assert np.array_equal(mask, compact.allowed(batch.masks[batch.mask_rows], topics)) and obs.any(0).sum() > 30
        batch = dialogues.play(dialogues.choose("rule"), AGENDA)
    assert [[slot.name for slot in domain.slots] for domain in game.spec.layout] == [
        [slot.name for slot in sorted(d.slots, key=lambda slot: (not slot.search, slot.book))]
        for d in game.world.domains
    ]


def disguised(world, rng):
    """The same world under other names and in another order, and the new name of each old one."""
    old = sorted({name for domain in world.domains for name in (domain.name, *domain.by_name)})
    new = dict(zip(old, (f"x{number}" for number in rng.sample(range(1000), len(old))), strict=True))

    def domain(d):
        slots = [replace(slot, name=new[slot.name], label=new[slot.name]) for slot in d.slots]
        columns = {new[name]: cells for name, cells in d.columns.items()}
        shuffled = tuple(rng.sample(slots, len(slots)))
        return Domain(new[d.name], new[d.name], shuffled, columns, new.get(d.entity, ""), confirms=d.confirms)

    return World("custom", tuple(map(domain, rng.sample(world.domains, len(world.domains))))), new


@pytest.mark.parametrize("seed", [11, 12, 13])
def test_names_and_order_leave_every_score_as_it_was(agent, seed):
    """A dialogue is played in one world, and repeated word for word in its disguise."""
    world = generate_world(seed)
    world = replace(world, domains=tuple(domain for domain in world.domains if domain.size < 1000))
    other, new = disguised(world, random.Random(seed))
    game, disguise, compared = Game(world, GROUNDED), Game(other, GROUNDED), 0

    def renamed(parts):
        return [new.get(part, part) for part in parts]

    for goal in game.goals("dev", 6):
        first, second = Conversation(game, ActSettings(), goal), Conversation(disguise, ActSettings(), {})
        while (said := first.user_moves()) and not first.ended:
            second.user_moves([[*renamed(act[:3]), act[3]] for act in said])
            ours = {"-".join(renamed(name.split("-"))): score[0] for name, score in first.scores(agent).items()}
            theirs = second.scores(agent)
            np.testing.assert_allclose([theirs[name][0] for name in ours], list(ours.values()), atol=1e-5)
            compared += np.isfinite(list(ours.values())).sum()
            reply = first.system_moves(agent)
            if any(act[0] == "NoBook" for act in reply):  # the disguise has no goal, and so refuses no booking
                break
            second.system_moves(agent)
    assert compared > 300


def test_the_shipped_weights_play_the_same_in_numpy_and_in_torch(agent):
    obs = build_task("town", {"noise": 0.3}).compact_env(64, seed=0).observe()[0]
    expected = agent._learner.policy(torch.tensor(obs)).detach()
    np.testing.assert_allclose(pretrained_logits(obs), expected, atol=1e-4)


def test_pretrained_stands_wherever_rule_does(bike_shop):
    assert db.evaluate("pretrained", "custom", data=bike_shop, dialogues=100).summary["success"] >= 0.98
    reply = db.responder("pretrained", "custom", data=bike_shop).respond([["Inform", "bike", "kind", "cargo"]])
    env = db.make(num_envs=8)
    assert reply and env.advice("pretrained").any(1).all() and env.step("pretrained").obs.shape[0] == 8
    assert make_plan({"algo": "mle", "demonstrations": "pretrained"}).learning.demonstrations == "pretrained"


@pytest.mark.parametrize("task", ["multiwoz", "sgd"])
def test_pretrained_plays_worlds_that_it_never_saw(task):
    assert build_task(task, {"data": shared(f"data/{task}")}).solved("pretrained", "dev", 300, 1).mean() >= 0.98


def test_a_slot_run_plays_and_starts_runs_in_any_world(run, bike_shop):
    assert db.evaluate(run, "custom", data=bike_shop, dialogues=50).summary["success"] > 0.9
    heir = db.train("dqn", "custom", data=bike_shop, init=run, **TINY)
    assert heir.settings["network"] == "slots" and heir.metrics[0]["success"] > 0.9
    assert db.load(heir.path).spec.layout == build_task("custom", {"data": bike_shop}).spec.layout


def test_a_flat_run_is_refused_with_the_slots_that_differ(bike_shop):
    stored, flat = ROOT / "tests/fixtures/0.1.0/acts", db.train("dqn", network="mlp", **TINY)
    for run in (flat, db.load(shutil.copytree(stored, "stored"))):
        with pytest.raises(db.DialogbenchError, match=r"Only the run has the slots diner\.food"):
            db.evaluate(run, "custom", data=bike_shop)
    with pytest.raises(db.DialogbenchError, match=r"init: .* Only the run has the slots diner\.food"):
        make_plan({"task": "custom", "data": bike_shop, "init": flat})


def test_which_network_a_run_has(run, multiwoz):
    def network(**settings):
        return make_plan(settings).settings["network"]

    assert {network(algo=algo) for algo in ("dqn", "dqfd", "mle", "pg", "ppo", "gdpl")} == {"slots"}
    published = {"task": "multiwoz", "data": multiwoz, "protocol": "convlab2"}
    assert (network(**published), network(**published, network="slots")) == ("mlp", "slots")
    assert network(init=ROOT / "tests/fixtures/0.1.0/acts") == network(preset="flat") == "mlp"
    assert make_plan({"algo": "madpl", "init": run}).learning.demonstrations == str(run.path)  # it clones instead


def test_rewards_callbacks_and_agents_keep_the_flat_arrays(run):
    env, shapes = db.make(num_envs=32), set()
    obs, mask = env.reset()

    def reward(obs, action, step):
        shapes.update([(obs.shape, action.shape), (step.obs.shape, step.mask.shape)])
        return step.reward

    def callback(row, learner):
        shapes.add(((32, learner.spec.observations), learner.act(obs, mask).shape))

    db.train("dqn", reward=reward, callbacks=[callback], **TINY)
    assert shapes == {(obs.shape, mask.shape)} and list(run.agent().scores(obs, mask)) == list(env.action_names)
    act = run.agent().act
    assert db.evaluate(lambda obs, mask: act(obs, mask), dialogues=100).summary["success"] >= 0.95


def test_a_mixture_plays_every_combination_and_tests_on_the_task(bike_shop):
    mixture = {"train_worlds": [bike_shop, "generated:7"], "train_users": "terse,reticent", "train_noise": [0, 0.3]}
    parts = [part._dialogues for part in build_task("town", mixture).compact_env(24, seed=0).parts]
    assert len({(part.game.world.name, part.settings.user, part.settings.noise) for part in parts}) == 12
    with pytest.raises(db.DialogbenchError, match="use network slots"):
        make_plan(mixture | {"network": "mlp"})
    with pytest.raises(db.DialogbenchError, match="train_noise: .*less than or equal to 1"):
        make_plan({"train_noise": "0,3"})


@pytest.mark.parametrize("network", ["slots", "mlp"])
def test_a_memory_is_trained_on_the_sequences_that_it_played(network):
    plan = make_plan({"algo": "ppo", "memory": "gru", "network": network, "horizon": 12, "clone_steps": 0})
    learner = Trainer(plan, Path()).learner
    torch.nn.init.normal_(learner.gru.out.weight)
    collector = collector_for(plan.task, learner, 8, 0, None, [learner])
    for _ in range(3):  # the later rollouts begin in the middle of dialogues
        rollout = collector.collect(lambda obs, mask: learner.explore(obs, mask, 0.0), 12)
        played, replayed = torch.cat([turn[1] for turn in learner._played]), learner._to_batch(rollout)
        torch.testing.assert_close(learner._heads(replayed)[0], played, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(learner.policy(replayed["obs"]), played, atol=1e-3)
        learner.update(rollout, 0.0)
    assert learner.gru.cell.weight_hh.grad.any()


@pytest.mark.parametrize("network", ["slots", "mlp"])
def test_logs_give_back_the_observations_and_rewards_that_were_played(network):
    seen = []

    evaluation = db.evaluate("rule", user="standard", noise=0.3, dialogues=40, split="train")
    evaluation.save("logs")
    plan = make_plan({"algo": "dqfd", "network": network, "demonstrations": "logs/transcripts.jsonl"})
    learner = Trainer(plan, Path()).learner
    shown = demonstrate(plan.task, learner, plan.learning.demonstrations, 0, seed=0)
    rewards = [turn["reward"] for dialogue in evaluation.dialogues for turn in dialogue["turns"][1:]]
    assert shown.rewarded and shown.rollout.reward[:, 0].tolist() == pytest.approx(rewards)
    talk = Conversation(plan.task.game, ActSettings(user="standard", noise=0.3), evaluation.dialogues[0]["goal"])
    talk.user_moves()
    while not talk.ended:
        seen.append(talk.look()[0][0] if network == "slots" else talk.obs[0])
        talk.reply("rule")
    assert np.array_equal(shown.rollout.obs[: len(seen), 0], seen)


def test_dqfd_learns_from_a_log_alone(monkeypatch):
    db.evaluate("rule", user="standard", dialogues=150, split="dev").save("logs")
    monkeypatch.setattr("dialogbench.runs.sources.Collector._step", None)
    settings = TINY | {"steps": 0, "pretrain_steps": 25_000, "eval_every": 25_000, "test_dialogues": 50}
    run = db.train("dqfd", demonstrations="logs", user="standard", **settings)
    assert run.result["success"] > 0.9 and {row["phase"] for row in run.metrics} == {"pretrain"}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"reward": "high"}, "dialogue 1, turn 1: `reward` is 'high'"), ({"confidence": [7]}, "a number from 0 to 1")],
)
def test_a_bad_log_is_named(change, complaint):
    (dialogue,) = db.evaluate("rule", dialogues=1).dialogues
    dialogue["turns"][1] |= change
    Path("log.jsonl").write_text(json.dumps(dialogue))
    with pytest.raises(db.DialogbenchError, match=f"log.jsonl: .*{complaint}"):
        db.train("dqfd", demonstrations="log.jsonl", **TINY)


def test_a_run_shows_where_its_time_went(run):
    spent = time_spent(run.metrics)
    assert min(spent[name] for name in ("simulating", "acting", "learning", "evaluating", "saving")) > 0
    assert sum(spent.values()) <= run.metrics[-1]["seconds"] + 0.01 and "simulating" in db.show(run)._repr_html_()


def test_scoring_a_scripted_system_does_not_import_torch():
    code = "import sys, dialogbench as db; [db.evaluate(s, dialogues=2) for s in ('rule', 'pretrained')]"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; print('torch' in sys.modules)"]).strip() == b"False"


def test_the_domain_reward_is_paid_for_each_domain_that_went_well():
    def paid(**settings):
        played = db.evaluate("rule", noise=0.3, dialogues=60, **settings).dialogues
        return played, np.array([sum(turn["reward"] for turn in dialogue["turns"]) for dialogue in played])

    (played, plain), (_, raised) = paid(domain_reward=0), paid(domain_reward=1)
    won, domains = np.array([d["success"] for d in played]), np.array([len(d["goal"]) for d in played])
    np.testing.assert_allclose((raised - plain)[won], domains[won], atol=1e-4)
    assert 0 < (raised - plain)[~won].mean() < domains[~won].mean() - 0.8
