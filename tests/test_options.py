"""Options that the published methods have, settings that do nothing, and training that does not help."""

import json
import warnings

import pytest
import torch
from conftest import of_family

import dialogbench as db
from dialogbench.runs.checkpoint import state_hash
from dialogbench.runs.loop import Trainer
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import weights_of

TINY = {"progress": False, "device": "cpu", "eval_dialogues": 4, "test_dialogues": 4, "eval_transcripts": 0}
DQN = TINY | {"algo": "dqn", "steps": 640, "eval_every": 640, "num_envs": 32, "learning_starts": 64, "batch_size": 32}
TEAM = TINY | {"algo": "tom2c", "task": "msmtc", "steps": 60, "eval_every": 60, "num_envs": 4, "length": 3}


def learned(**settings):
    return state_hash(weights_of(db.train(**settings), "last")[1])


def learner(**settings):
    return Trainer(make_plan(TINY | settings), None).learner


def test_convlab3_pays_once_and_at_the_end():
    for system, last in (("rule", 80), ("silent", -40)):
        for dialogue in db.evaluate(system, reward="convlab3", dialogues=5).dialogues:
            rewards = [turn["reward"] for turn in dialogue["turns"][1:]]
            assert rewards == [-1] * (len(rewards) - 1) + [last]


@pytest.mark.parametrize("algo", ["dqn", "pg"])
def test_large_rewards_are_scaled_inside_the_learner_and_logged_as_paid(algo):
    settings = TINY | {"algo": algo, "network": "mlp", "num_envs": 16, "steps": 1024, "eval_every": 1024}
    settings |= {"clone_steps": 0} if algo == "pg" else {"learning_starts": 64}
    scaled = db.train(**settings, reward="convlab3")
    assert scaled.settings["reward_unit"] == 40 and min(row.get("reward", 0) for row in scaled.metrics) < -40
    assert max(row.get("value_loss", row.get("loss", 0)) for row in scaled.metrics) < 5


def test_a_run_from_before_a_default_changed_resumes_with_its_own(tmp_path):
    run = db.train(**DQN, network="mlp", reward="evaluator", reward_unit=1, run_dir="old")
    (run.path / "config.json").write_text(json.dumps(run.config | {"given": []}))
    assert db.train(**DQN | {"steps": 700}, reward="evaluator", run_dir="old").settings["reward_unit"] == 1


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (DQN, {"munchausen_clip": -1e-4}),
        (DQN | {"network": "mlp"}, {"munchausen_clip": -1e-4}),
        of_family("teams", TEAM | {"update": "a2c"}, {"epochs": 2}),
        of_family("teams", TEAM, {"mind_epochs": 2}),
        of_family("teams", TEAM | {"curriculum": True}, {"gamma_start": 0.3}),
        of_family("teams", TEAM, {"train_sizes": "4x5,2x3"}),
    ],
)
def test_an_option_changes_what_is_learned(base, change):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert learned(**base, **change) != learned(**base)


def test_gradients_are_clipped_by_value_and_the_rate_has_a_floor():
    dqn = learner(algo="dqn", max_grad_value=0.01, lr=1e-3, lr_floor=2e-4)
    dqn.descend(dqn.optimizer, sum(100 * parameter.sum() for parameter in dqn.q.parameters()), progress=1.0)
    assert all(torch.allclose(parameter.grad, torch.tensor(0.01)) for parameter in dqn.q.parameters())
    assert dqn.optimizer.param_groups[0]["lr"] == pytest.approx(2e-4)
    assert learner(algo="dqfd", lr=1e-3, lr_floor=2e-4, lr_decay=0.5).rate_share(0.5) == pytest.approx(0.2)


def test_the_critic_of_a_pair_can_have_its_own_optimiser():
    pair = learner(algo="madpl", critic_optimizer="rmsprop", critic_weight_decay=0.1)
    kinds = [(type(each).__name__, each.defaults["weight_decay"]) for each in (pair.optimizer, pair.critic_optimizer)]
    assert kinds == [("Adam", 0), ("RMSprop", 0.1)]


def test_a_convlab2_checkpoint_is_the_expert_that_its_run_is(multiwoz):
    world = TINY | {"task": "multiwoz", "data": multiwoz, "protocol": "convlab2", "mask": False}
    teacher = db.train("mle", **world, steps=2000, demonstrations="rule", demonstration_steps=500)
    pupil = world | {"algo": "dqfd", "steps": 0, "pretrain_steps": 512, "demonstration_steps": 256, "candidates": 5}
    checkpoint = db.export_convlab2(teacher, "best_mle.pol.mdl")
    assert learned(**pupil, demonstrations=checkpoint) == learned(**pupil, demonstrations=teacher)
    with pytest.raises(db.DialogbenchError, match="demonstrations: .* another world"):
        db.train("dqfd", demonstrations=checkpoint)


@pytest.mark.family("teams")
def test_a_run_on_several_team_sizes_resumes_exactly():
    settings = TEAM | {"train_sizes": "4x5,2x3", "preset": "variant", "steps": 100, "eval_every": 20}

    stops = [80]

    def stop(row, learner):
        if row["step"] in stops:
            raise KeyboardInterrupt(stops.pop())

    with pytest.raises(KeyboardInterrupt):
        db.train(**settings, run_dir="cut", callbacks=[stop])
    assert (db.load("cut").result, len(db.load("cut").checkpoints)) == (None, 3)
    assert learned(**settings, run_dir="cut", callbacks=[stop]) == learned(**settings)


@pytest.mark.parametrize(
    ("base", "idle"),
    [
        (DQN, {"priority_alpha": 0.1}),
        (DQN, {"duelling": True}),
        (DQN | {"network": "mlp", "munchausen": 0}, {"temperature": 1.0}),
        (DQN | {"reward": "convlab3"}, {"act_cost": 0.5}),
        (TINY | {"algo": "ppo", "steps": 64, "num_envs": 8, "clone_steps": 0}, {"clone_lr": 0.5}),
        of_family("teams", TEAM | {"update": "a2c"}, {"clip": 0.01}),
    ],
)
def test_a_setting_that_is_warned_of_really_does_nothing(base, idle):
    with pytest.warns(UserWarning, match=f"Setting {next(iter(idle))} has no effect here. It needs"):
        changed = learned(**base, **idle)
    assert changed == learned(**base)


def test_evaluations_warn_too():
    with pytest.warns(UserWarning, match="fact_cost has no effect"):
        db.evaluate("rule", dialogues=1, reward="user", fact_cost=1)


def test_a_spoilt_start_is_told_of_in_the_notes_the_page_and_a_comparison_even_for_an_older_run():
    run = db.train(
        "ppo", **TINY | {"eval_dialogues": 20}, init="pretrained", user="standard", lr=1.0, steps=4096, eval_every=2048
    )
    told = ("Training did not improve on its start", "Training ended badly: dev success fell from 1.000 at step 0")
    assert run.result["checkpoint"] == 0 and all(map(str.startswith, run.result["notes"], told))
    (run.path / "result.json").write_text(json.dumps(run.result | {"notes": []}))
    compared = db.compare({"spoilt": [run]})
    for text in (db.show(run)._repr_html_(), repr(compared), str(db.evaluate(run, dialogues=1).summary["notes"])):
        assert all(sentence in text for sentence in told)
