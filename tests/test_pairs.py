"""Two-sided training. The numbered tests are the ways in which MADPL is easily got wrong."""

import numpy as np
import pytest
import torch
from pettingzoo.test import api_test, seed_test
from test_learners import QUICK, final_weights
from toys import SignalsTask

import dialogbench as db
from dialogbench.acts.env.conversation import town
from dialogbench.acts.env.corpus import replay_corpus
from dialogbench.acts.env.pairs import PAIRINGS, PairEnv
from dialogbench.acts.env.protocols import ActSettings
from dialogbench.algos.mlp import log_prob, mlp
from dialogbench.core.registry import TASKS
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import weights_of
from dialogbench.runs.sources import PairCollector

TINY = QUICK | {"critic_lead": 0}
ASKS = {"bike": {"info": {"kind": "city"}, "reqt": ["phone"]}}
BOOKS = {"bike": {"info": {"kind": "city"}, "book": {"day": "friday", "hours": "2"}}}
KIND, PHONE, BYE = "bike-Inform-kind-1", "bike-Request-phone-?", "general-bye-none-none"
DETAILS, TELL, BOOK = ["bike-Inform-day-1", "bike-Inform-hours-1"], "bike-Inform-phone-1", "Booking-Book-Ref-1"
MORE, NAME = "general-reqmore-none-none", "bike-Inform-model-1"


class Table:
    """One dialogue, played by the names of acts."""

    def __init__(self, goal):
        self.env = PairEnv(town(), ActSettings(), [goal], 1, 0)

    def exchange(self, user, system):
        for names, spec in ((user, self.env.user_spec), (system, self.env.spec)):
            assert set(names) <= set(spec.action_names)
        self.env.observe_user()
        self.env.user_moves(np.isin(self.env.user_spec.action_names, user)[None])
        self.ending = self.env.system_moves(np.isin(self.env.spec.action_names, system)[None])
        return self.ending.rewards[0].tolist()

    def seen(self):
        names = np.array(self.env.user_spec.observation_names)[self.env.observe_user()[0][0] > 0]
        return {name for name in names.tolist() if not name.startswith(("user:", "system:", "turn", "topic:"))}


@pytest.fixture
def learner_and_batch():
    plan = make_plan(TINY | {"algo": "madpl"})
    learner = plan.learner(plan.spec, plan.learning, torch.device("cpu"), np.random.default_rng(0))
    sides = [lambda obs, mask, side=side: learner.side(side).explore(obs, mask, 0) for side in ("system", "user")]
    played = PairCollector(plan.task.pair_env(16, 0)).collect(*sides, 1)
    batch = {name: torch.as_tensor(array[0]).float() for name, array in played._asdict().items()}
    return learner, batch | {
        f"next_{name}": torch.as_tensor(getattr(played, name)[1]) for name in ("user_obs", "system_obs")
    }


@pytest.mark.parametrize("side", ["user", "system"])
def test_1_each_action_gets_its_own_credit(learner_and_batch, side):
    learner, batch = learner_and_batch
    advantage = torch.linspace(-1, 1, 16)
    chosen = log_prob(learner.side(side).policy(batch[f"{side}_obs"]), batch[f"{side}_action"], batch[f"{side}_mask"])
    one_by_one = -sum(p * a for p, a in zip(chosen, advantage, strict=True)) / 16
    pooled = -(chosen[:, None] * advantage).mean()
    torch.testing.assert_close(learner._policy_loss(side, batch, advantage)[f"{side}_loss"], one_by_one)
    assert abs(one_by_one - pooled) > 0.01


def test_2_advantages_and_targets_carry_no_gradient(learner_and_batch):
    learner, batch = learner_and_batch
    learner._policy_loss("system", batch, learner._advantages(batch)[:, 1])["system_loss"].backward()
    assert all(parameter.grad is None for parameter in learner.values.parameters())
    assert not learner._returns(batch, learner.values).requires_grad


def test_3_the_system_is_judged_on_the_reply_that_it_has_just_made():
    assert Table(ASKS).exchange([KIND, PHONE], [NAME, TELL]) == [0, 0, 5]
    assert Table(ASKS).exchange([KIND, PHONE], [MORE]) == [0, -1, -1]
    assert Table(ASKS).exchange([PHONE], []) == [-1, -6, -1]
    assert Table(ASKS).exchange([], [MORE]) == [-5, 0, -1]


def test_4_a_user_who_books_can_earn_its_final_reward():
    assert Table(BOOKS).exchange([KIND, *DETAILS, BYE], [NAME, BOOK]) == [20, 20, 20]
    assert Table(BOOKS).exchange([KIND, DETAILS[0], BYE], [MORE]) == [-5, -5, -5]


def test_5_a_phone_number_is_enough_for_the_systems_final_reward():
    assert Table(ASKS).exchange([KIND, PHONE, BYE], [NAME, TELL]) == [20, 20, 20]
    assert Table(ASKS).exchange([KIND, PHONE, BYE], [MORE]) == [20, -5, -5]


def test_under_grounded_the_final_reward_needs_a_name_too():
    name = "bike-Inform-model-1"
    for goal, move, reply in ((ASKS, [KIND, PHONE, BYE], TELL), (BOOKS, [KIND, *DETAILS, BYE], BOOK)):
        assert Table(goal).exchange(move, [reply]) == [20, -5, -5]
        assert Table(goal).exchange(move, [name, reply]) == [20, 20, 20]


def test_6_every_move_is_played_and_is_the_stored_successor():
    rng, moves, seen = np.random.default_rng(0), [], []

    def babble(log):
        def policy(obs, mask):
            log.append((obs, mask & (rng.random(mask.shape) < 0.1)))
            return log[-1][1]

        return policy

    collector = PairCollector(PairEnv(town(), ActSettings(), town().goals("dev"), 8, 0))
    first, second = (collector.collect(babble(seen), babble(moves), 3) for _ in range(2))
    assert len(moves) == 7 and np.array_equal(first.user_action[-1], moves[3][1])
    assert np.array_equal(first.system_obs[-1], seen[3][0]) and np.array_equal(second.system_obs[0], seen[3][0])


def test_7_answers_given_in_different_turns_are_about_one_entity():
    table = Table({"bike": BOOKS["bike"] | {"reqt": ["phone", "price"]}})
    table.exchange([KIND, PHONE], [NAME, TELL])
    table.exchange(["bike-Request-price-?"], ["bike-Inform-price-1"])
    assert table.exchange([*DETAILS, BYE], [NAME, BOOK]) == [20, 20, 20]


def test_8_values_are_checked_against_the_true_goal():
    withheld = Table({"inn": {"info": {"area": "riverside"}, "reqt": ["phone"]}})
    assert (
        withheld.exchange(["inn-Request-phone-?", BYE], ["inn-Inform-name-1", "inn-Inform-phone-1"]) == [-5, 20, -5]
        and not withheld.ending.success[0]
    )
    nothing = Table({"bike": ASKS["bike"] | {"fail_info": {"kind": "flying"}}})
    assert nothing.exchange([KIND, PHONE, BYE], [NAME, TELL])[1:] == [-5, -5]


def test_9_a_domain_is_paid_for_once():
    table = Table(ASKS)
    assert [table.exchange([KIND, PHONE], [NAME, TELL])[2] for _ in range(3)] == [5, -1, -1]
    assert table.exchange([BYE], [])[2] == 20
    assert table.exchange([KIND, PHONE], [NAME, TELL])[2] == 5  # the next dialogue


@pytest.mark.parametrize(("reply", "paid"), [(TELL, 20), (MORE, -5)])
def test_10_the_cap_truncates_and_pays_for_the_dialogue_as_it_stands(reply, paid):
    table = Table(ASKS)
    rewards = [table.exchange([KIND, PHONE], [NAME, reply]) for _ in range(20)]
    assert table.ending.truncated[0] and not table.ending.terminated[0] and rewards[-1] == [20, paid, paid]


def test_11_a_user_who_always_leaves_at_once_cannot_hang_training():
    class Leaver(db.MADPL):
        def explore(self, obs, mask, progress):
            return mask & np.isin(self.spec.action_names, BYE)

    rows = [
        row
        for row in db.train(Leaver, scripted_share=0, **TINY).metrics
        if row["kind"] == "train" and row["phase"] == "train"
    ]
    assert rows and all(row["length"] == 1 for row in rows)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return db.train("madpl", **TINY | {"clone_steps": 40_000, "run_dir": tmp_path_factory.mktemp("pair") / "run"})


def test_12_the_checkpoint_is_chosen_on_dev_success_and_seeding_is_local(pair):
    dev = {row["step"]: row["success"] for row in pair.metrics if row["kind"] == "dev"}
    assert dev[pair.result["checkpoint"]] == max(dev.values()) > 0.3
    assert db.evaluate(pair, split="dev", dialogues=50).summary["success"] == max(dev.values())
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    db.train("madpl", **TINY)
    assert torch.equal(before[0], torch.get_rng_state()) and np.array_equal(before[1], np.random.get_state()[1])


def test_the_goal_state_follows_refusals_and_reveals_domains_in_order():
    table = Table({"bike": ASKS["bike"] | {"fail_info": {"kind": "flying"}}, "ferry": {"info": {}, "reqt": ["fare"]}})
    assert table.seen() == {"unsaid:bike.kind", "unanswered:bike.phone"}
    table.exchange([KIND], ["bike-NoOffer-none-none"])
    assert table.seen() == {"unsaid:bike.kind", "unanswered:bike.phone", "refused:bike", "unanswered:ferry.fare"}
    table.exchange([KIND, PHONE], [NAME, TELL])
    assert table.seen() == {"unanswered:ferry.fare"}


def test_a_cloned_user_leaves_in_its_last_turn_only():
    logs = db.evaluate("rule", user="standard", dialogues=20).dialogues
    _, mask, action, end, *_ = replay_corpus(town(), ActSettings(), logs, "user")
    assert np.array_equal(action[:, town().user_spec.action_names.index(BYE)], end) and not (action & ~mask).any()


@pytest.mark.parametrize("algo", ["madpl", "crl", "iterdpl"])
def test_finds_a_shared_code_in_a_signalling_game(monkeypatch, algo):
    monkeypatch.setitem(TASKS, "signals", SignalsTask)
    monkeypatch.setattr(db.MLE, "network", lambda self, inputs, outputs: mlp(inputs, 16, 1, outputs))
    settings = {"steps": 40_000, "clone_steps": 0, "critic_lead": 0, "critic_hidden": 16, "horizon": 2, "lr": 0.02}
    assert db.train(algo, "signals", progress=False, **settings).result["success"] == 1


@pytest.mark.parametrize(
    ("algo", "changes", "changed"),
    [
        ("madpl", {}, {"policy", "user_policy"}),
        ("madpl", {"learning": "system", "critic": "role"}, {"policy"}),
        ("madpl", {"learning": "user", "critic": "role"}, {"user_policy"}),
        ("madpl", {"critic_lead": 99}, set()),
        ("iterdpl", {"turn_updates": 99}, {"policy"}),
        ("iterdpl", {"turn_updates": 1, "optimizer": "adamax"}, {"policy", "user_policy"}),
        ("crl", {"optimizer": "adamw"}, {"policy", "user_policy"}),
    ],
)
def test_only_the_sides_that_learn_change(pair, algo, changes, changed):
    before, after = weights_of(pair)[1], weights_of(db.train(algo, init=pair, **TINY | changes), "last")[1]
    differ = {name for name in before if any(not torch.equal(before[name][k], after[name][k]) for k in before[name])}
    assert differ == changed | {"values"}


def test_three_pairings_and_the_same_evaluation_as_any_system(pair):
    result, alone = pair.result, db.evaluate(pair, user="mixed", dialogues=50).summary
    assert tuple(result["pairings"]) == PAIRINGS and result["success"] == result["pairings"]["both_learned"]["success"]
    assert len({summary["fingerprint"] for summary in result["pairings"].values()}) == 3
    assert all({"turns", "recall", "f1", "match"} <= summary.keys() for summary in result["pairings"].values())
    assert "pairings" not in alone and result["pairings"]["agenda_user"].items() <= alone.items()
    assert alone["fingerprint"] == db.evaluate("rule", dialogues=50).summary["fingerprint"]
    served = db.evaluate("rule", user=pair, dialogues=50).summary
    assert served["success"] == result["pairings"]["rule_system"]["success"]
    assert "rule system" in db.show(pair)._repr_html_()
    rescored = db.score(pair.path).summary
    assert (rescored["success"], rescored["fingerprint"]) == (result["success"], result["fingerprint"])


def test_a_learned_user_is_the_user_of_another_run(pair):
    run = db.train("ppo", user=pair, **QUICK)
    assert run.result["user"] == run.config["code"]["user"] and run.result["user"].startswith("learned:")
    assert db.evaluate(db.load(run.path), dialogues=50).summary == run.result
    env, system, wins = db.make(num_envs=64, user=pair.path), pair.agent(), []
    for _ in range(25):
        step = env.step(system.act(*env.observe()))
        wins += step.success[step.ended].tolist()
    assert np.mean(wins) == pytest.approx(db.evaluate(pair, split="train", dialogues=300).summary["success"], abs=0.2)


def test_the_sides_start_from_different_runs(pair):
    system = db.train("mle", network="mlp", **QUICK)
    mixed = weights_of(db.train("madpl", init=system, user_init=pair, **TINY | {"critic_lead": 99}), "last")[1]
    for name, source in (("policy", system), ("user_policy", pair)):
        torch.testing.assert_close(mixed[name], weights_of(source)[1][name], rtol=0, atol=0)
    half = db.train("madpl", init=system, **TINY | {"critic_lead": 99})
    assert {"user_cloning_loss"} == {name for row in half.metrics for name in row if "cloning" in name}
    assert not torch.equal(final_weights(half), final_weights(pair))


def test_bad_combinations_are_refused(pair, multiwoz):
    alone = db.train("mle", **QUICK)
    for call, message in [
        (lambda: db.train("madpl", user=pair), "use `user_init`"),
        (lambda: db.train("ppo", user_init=pair), "use `user`"),
        (lambda: db.train("madpl", user_init=alone), "learned no user"),
        (lambda: db.train("madpl", reward="evaluator"), "three rewards of its own"),
        (lambda: db.train("madpl", "multiwoz", data=multiwoz, protocol="convlab2"), "cannot be learned"),
        (lambda: db.make("multiwoz", data=multiwoz, user=pair), "another world"),
        (lambda: db.make(user=alone), "learned no user"),
        (lambda: db.make(user="runs/absent"), "not a run folder"),
        (lambda: db.make(user="fickel"), "Did you mean 'fickle'"),
    ]:
        with pytest.raises(db.DialogbenchError, match=message):
            call()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoo():
    api_test(db.make_pettingzoo(), num_cycles=200)
    seed_test(db.make_pettingzoo, num_cycles=50)


def test_the_stepper_shows_both_sides(pair):
    bench = db.explore(pair.path)
    stepper = bench.panel(0)
    stored = stepper.lines[0][1]
    assert stored.restored and stored.own_replies and stored.dialogue() == pair.dialogues[0]
    bench.choices.split.value = "dev"
    line = stepper.lines[0][1]
    assert line.dialogue()["turns"] == db.evaluate(pair, split="dev", dialogues=1).dialogues[0]["turns"]
    stepper.cursor.value, stepper.details.value, moment = 2, True, line.moments[2]
    assert len(moment.rewards) == len(moment.values) == 3
    shown = [moment.scores[0][0], moment.user_scores[0][0], *(f"{value[0]:+.1f}" for value in moment.values.values())]
    assert all(part in stepper.internals.value for part in shown)
    assert set(line.moments[-1].rewards) <= {20, -5}
    for bench.choices.user.value in ("standard", "user of this run"):
        stepper.page.wanted.value = True
        for stepper.page.side.value in ("usr", "sys"):
            stepper.page.button.click()
    assert not stepper.errors + bench.errors
