"""The worlds of `msmtc` and `cn`: recorded cases, known scores, and the batched and PettingZoo interfaces."""

import gzip
import json
from functools import cache

import numpy as np
import pytest
from conftest import shared
from pettingzoo.test import parallel_api_test, parallel_seed_test

import dialogbench as db
from dialogbench.teams.env import navigation, sensors
from dialogbench.teams.env.env import compiled

both = pytest.mark.parametrize("task", ["msmtc", "cn"])


@cache
def cases(task, kind):
    with gzip.open(shared(f"oracles/coverage/{task}.json.gz")) as file:
        return [{name: np.array(value, float) for name, value in case.items()} for case in json.load(file)[kind]]


def close(ours, theirs, tolerance):
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def same_angles(ours, theirs):
    close((np.asarray(ours) - theirs + 180) % 360 - 180, 0, 1e-3)


def put(things, **fields):
    for name, values in fields.items():
        if name in ("xy", "vxy"):
            things[name[:-1]], things[name[:-2] + "y"] = values.T
        else:
            things[name] = values


@cache
def world(task, n, m):
    return db.make(task, agents=n, targets=m, talk_range=1600, train_length=1000)


def seen(env):
    return {name: part[0] for name, part in env.spec.parts(env.observe()[0]).items()}


def staged(case):
    env = world("msmtc", *case["goals"].shape)
    put(env.scene["sensors"][0], xy=case["sensor_xy"], heading=case["heading"])
    put(env.scene["obstacles"][0], xy=case["obstacle_xy"], radius=case["obstacle_radius"])
    put(env.scene["targets"][0], xy=case["target_xy"])
    return env, env.scene["sensors"][0], case["goals"] > 0


@pytest.mark.oracle
def test_frozen_sensor_worlds():
    assert len(cases("msmtc", "frames")) == 140
    for case in cases("msmtc", "frames"):
        (env, team, goals), places = staged(case), case["target_xy"]
        parts = seen(env)
        bearing, distance, covered = (
            [[rule(sensor, *place) for place in places] for sensor in team]
            for rule in (sensors.bearing, sensors.apart, sensors.covers)
        )
        same_angles(bearing, case["bearing"])
        close(distance, case["distance"], 1e-3)
        close(parts["rows"], case["obs"], 1e-5)
        close(parts["pose"], case["pose"], 1e-5)
        close(sensors.score(team, goals, places), (case["reward"], case["coverage"]), 1e-5)
        close([sensors.turn(*each, places, np.nan) for each in zip(team, goals, strict=True)], case["turn"], 0)
        for ours, name in ((covered, "covered"), (parts["sees"], "observed"), (parts["links"], "range_mask")):
            assert np.array_equal(ours, case[name])


@pytest.mark.oracle
def test_whole_sensor_steps():
    assert len(cases("msmtc", "steps")) == 52
    for case in cases("msmtc", "steps"):
        env, team, goals = staged(case)
        turns, scores = np.where(goals.any(1), np.nan, case["turns"])[None], np.empty((1, 10, 2))
        compiled(sensors.execute)(env.scene["sensors"], goals[None], case["target_path"][None], turns, scores)
        put(env.scene["targets"][0], xy=case["target_path"][-1])
        assert np.array_equal(turns[0], case["turns"])
        close(scores[0].T, (case["tick_reward"], case["tick_coverage"]), 1e-5)
        close(scores[0, :, 0].mean(), case["reward"], 1e-5)
        same_angles(team["heading"], case["next_heading"])
        close(seen(env)["rows"], case["next_obs"], 1e-5)


def placed(case):
    env = world("cn", len(case["pos"]), len(case["landmarks"]))
    put(env.scene["discs"][0], xy=case["pos"], vxy=case["vel"])
    env.scene["landmarks"][0] = case["landmarks"]
    return env, env.scene["discs"][0]


def arrived(discs, case):
    close([discs[name] for name in ("x", "y", "vx", "vy")], np.hstack([case["next_pos"], case["next_vel"]]).T, 1e-6)


@pytest.mark.oracle
def test_navigation_ticks():
    assert len(cases("cn", "ticks")) == 100
    for case in cases("cn", "ticks"):
        env, discs = placed(case)
        discs["push"] = case["action"]
        navigation.advance(discs)
        arrived(discs, case)
        close(navigation.payoff(discs, case["landmarks"]), case["reward"], 1e-6)
        close(env.observe()[0].reshape(len(discs), -1)[:, : case["next_obs"].shape[1]], case["next_obs"], 1e-6)


@pytest.mark.oracle
def test_whole_navigation_steps():
    assert len(cases("cn", "steps")) == 45
    for case in cases("cn", "steps"):
        (env, discs), goals = placed(case), case["goals"].astype(np.int64)[None]
        pushes, rewards = np.empty((1, 10, len(discs)), np.int64), np.empty((1, 10))
        compiled(navigation.drive)(*env.scene.values(), goals, pushes, rewards)
        assert np.array_equal(pushes[0], case["actions"])
        close(rewards[0], case["tick_reward"], 1e-6)
        placed(case)[0].step(goals)
        arrived(discs, case)
        close(env.figures["reward"], case["reward"], 1e-6)


def test_ties():
    east = np.array([(0, 0, 0)], sensors.SENSOR)[0]
    assert sensors.covers(east, 800, 0) and not sensors.covers(east, 800.001, 0) and not sensors.covers(east, 9, 9)
    for y, hidden in ((0, False), (69.9, True), (70, False)):
        assert sensors.observes(east, np.array([(300, y, 70)], sensors.OBSTACLE), 800, 0) != hidden
    assert [navigation.steer(*offset) for offset in ((0.05, 0), (-0.2, 0.2), (0.2, -0.2))] == [2, 4, 3]


@pytest.mark.parametrize(
    ("task", "policy", "known"),
    [
        ("msmtc", "random", {"reward": (0.393, 0.016), "coverage": (0.444, 0.014)}),
        ("msmtc", "observed", {"reward": (0.662, 0.008), "coverage": (0.662, 0.008)}),
        ("msmtc", "rule", {"reward": (0.711, 0.008), "coverage": (0.713, 0.008)}),
        ("cn", "random", {"reward": (-2.511, 0.031)}),
        ("cn", "rule", {"reward": (-3.30, 0.15)}),
        ("cn", "central", {"reward": (-0.445, 0.006)}),
    ],
)
def test_scripted_teams_score_as_in_the_reference_environment(task, policy, known):
    played = db.evaluate(policy, task, dialogues=150).dialogues
    for name, (mean, error) in known.items():
        ours = np.array([episode[name] for episode in played])
        assert abs(ours.mean() - mean) < 3 * np.hypot(error, ours.std(ddof=1) / len(ours) ** 0.5)


@pytest.mark.parametrize(("agents", "targets"), [(5, 3), (3, 5)])
def test_the_matching_serves_all_it_can(agents, targets):
    goals = db.make("cn", num_envs=20, agents=agents, targets=targets).advice("central").reshape(20, agents, targets)
    assert (goals.sum(2) == 1).all() and (goals.any(1).sum(1) == 3).all()


def test_wanderers_drift_and_travellers_keep_to_the_arena():
    env = db.make("msmtc", num_envs=64, train_length=100)
    before = env.scene["targets"].copy()
    for _ in range(20):
        env.step("rule")
    after, wanders = env.scene["targets"], before["wanders"]
    assert 0.22 < wanders.mean() < 0.38 and abs((after["x"] - before["x"])[wanders].mean() / 220 + 0.5) < 0.12
    assert np.abs(after["x"][~wanders]).max() < 1300 and np.abs(after["x"] - before["x"])[~wanders].mean() > 300


@both
def test_an_episode_depends_on_its_number_and_not_on_the_batch_or_the_policy(task):
    def third(size, policy, **settings):
        env = db.make(task, num_envs=size, train_length=3, **settings)
        while 3 not in env.episodes:
            env.step(policy)
        env.step(policy)
        place = env.episodes.tolist().index(3)
        targets = env.scene["targets"]["x"] if task == "msmtc" else env.scene["landmarks"]
        return targets[place].tolist(), env.spec.parts(env.observe()[0])["dice"][place].tolist()

    assert third(1, "rule") == third(2, "random") == third(5, "central")
    assert third(5, "rule", seed=1) != third(5, "rule") != third(5, "rule", split="dev")


@both
def test_the_step_limit_truncates(task):
    env, twin = (db.make(task, num_envs=2, train_length=length) for length in (2, 3))
    steps, later = [env.step("rule") for _ in range(2)], [twin.step("rule") for _ in range(2)]
    assert not steps[0].ended.any() and steps[1].truncated.all() and not steps[1].terminated.any()
    assert np.array_equal(steps[1].final_obs, later[1].obs) and env.spec.parts(steps[1].obs)["first"].all()


def test_masks_and_lost_messages():
    masked, free = (db.make("msmtc", num_envs=50, mask=mask) for mask in (True, False))
    obs, mask = masked.observe()
    assert np.array_equal(mask, masked.spec.parts(obs)["sees"].reshape(50, -1)) and free.observe()[1].all()
    assert np.array_equal(masked.step(np.ones_like(mask)).obs, free.step("observed").obs)
    lossy = db.make("cn", num_envs=50, message_loss=0.75)
    assert 0.2 < lossy.spec.parts(lossy.observe()[0])["links"].sum() / (50 * 42) < 0.3


@pytest.mark.parametrize(
    ("task", "actions", "told"),
    [
        ("msmtc", np.zeros((1, 4), int), r"bits of shape \(1, 20\)"),
        ("msmtc", np.full((1, 20), 0.5), "must be bits"),
        ("msmtc", "nearest", "Valid choices: rule"),
        ("cn", np.full((1, 7), 7), "exactly one landmark, from 0 to 6"),
        ("cn", np.ones((1, 49), bool), "exactly one landmark"),
        ("cn", None, "or indices"),
    ],
)
def test_bad_actions_are_refused_and_change_nothing(task, actions, told):
    env = db.make(task)
    with pytest.raises(db.DialogbenchError, match=told):
        env.step(actions)
    assert np.array_equal(env.observe()[0], db.make(task).observe()[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("task", "settings"),
    [("msmtc", {}), ("msmtc", {"agents": 10, "targets": 1, "mask": True}), ("cn", {}), ("cn", {"targets": 1})],
)
def test_pettingzoo(task, settings):
    def make():
        return db.make_pettingzoo(task, train_length=5, **settings)

    parallel_api_test(make(), num_cycles=12)
    parallel_seed_test(make, num_cycles=12)
    env, batch = make(), db.make(task, num_envs=2, seed=7, **settings)
    for episode, seed in enumerate((7, None)):
        obs, _ = env.reset(seed=seed)
        assert np.array_equal(np.concatenate(list(obs.values())), batch.observe()[0][episode])
    assert obs["agent_1"] in env.observation_space("agent_1") and len(env.observation_names) == len(obs["agent_1"])
    with pytest.raises(db.DialogbenchError, match="agent_0 needs an action"):
        env.step({})


def test_the_sensor_frame_turns_offsets_and_has_its_own_fingerprint():
    world, own = (db.make("msmtc", num_envs=3, frame=frame) for frame in ("world", "sensor"))
    before, after = (env.spec.parts(env.observe()[0])["pose"] @ [1, 1j, 0, 0] for env in (world, own))
    np.testing.assert_allclose(
        after * np.exp(1j * np.radians(own.scene["sensors"]["heading"]))[..., None], before, 1e-5
    )
    results = [db.evaluate("rule", "msmtc", dialogues=2, frame=frame).summary for frame in ("world", "sensor")]
    assert results[0]["coverage"] == results[1]["coverage"] and results[0]["fingerprint"] != results[1]["fingerprint"]
