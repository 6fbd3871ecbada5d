"""The simulator, against rewards and figures worked out by hand."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from tree_graphs import TRIP, write_graph

import dialogbench as db
from dialogbench.runs.task import build_task
from dialogbench.tree.env.recording import play_episodes

R = 40
FREE, GUIDED = 0, 1


@pytest.fixture(scope="module")
def trip(tmp_path_factory):
    return {"data": write_graph(tmp_path_factory.mktemp("trip"), TRIP), "encoder": "ngrams", "goal_reward": R}


def play(where, episode, moves, **settings):
    """`moves` are `a` for ask, `x` for stop, and an edge's number from 1. The last is repeated."""
    task, left = build_task("tree", where | settings), list(moves)

    def policy(obs, mask):
        move = left.pop(0) if len(left) > 1 else left[0]
        return np.array([task.spec.action_names.index({"a": "ask", "x": "stop"}.get(move, f"skip {move}"))])

    return task.play(policy, "test", range(episode, episode + 1))[0]


@pytest.mark.parametrize(
    ("user", "moves", "settings", "rewards", "ending"),
    [
        (FREE, "1a1a", {}, [-1, -1, 14, R], "goal"),
        (FREE, "1aa1a", {"arrival_reward": 5}, [-1, -1, -2, 4, R], "goal"),
        (FREE, "11", {}, [-1, -1 - R], "unset variable"),
        (FREE, "a", {}, [-1, -1, -1, -R], "patience"),
        (FREE, "a", {"patience": 1}, [-1, -R], "patience"),
        (FREE, "221a2a", {}, [-1, -4, -1, -3, -1, -3], "dead end"),
        (FREE, "211", {"max_steps": 4}, [-1, -1, -1, -1], "step cap"),
        (FREE, "x", {"stop": True}, [-R], "stopped"),
        (FREE, "1a1x", {"stop": True}, [-1, -1, 14, R / 2], "stopped"),
        (FREE, "1a1a11111x", {"stop": True, "stop_at_goal": False}, [-1, -1, 14, R, *[-1] * 5, R / 2], "stopped"),
        (FREE, "a", {"auto_skip": "oracle"}, [-2, 13, R], "goal"),
        (FREE, "a", {"auto_skip": "similarity"}, [-2, 13, R], "goal"),
        (GUIDED, "1a1a", {}, [4, 2, 19, R], "goal"),
        (GUIDED, "a1aa1a", {}, [-2, 4, 2, -3, 19, R], "goal"),
        (GUIDED, "2a111a1a", {}, [4 - R / 4, 2, 1, -2 - R / 4, -4, 2, 19, R], "goal"),
        (GUIDED, "121", {}, [4, -2 - R / 4, -2 - R], "unset variable"),
        (GUIDED, "x", {"stop": True, "guided": "per_turn"}, [-50], "stopped"),
    ],
)
def test_rewards_and_endings(trip, user, moves, settings, rewards, ending):
    dialogue = play(trip, user, moves, **settings)
    assert ([step["reward"] for step in dialogue["steps"]], dialogue["ending"]) == (rewards, ending)


def test_a_per_turn_user_wants_a_new_neighbour_after_each_move(trip):
    task = build_task("tree", trip | {"guided": "per_turn"})
    led = task.evaluate("oracle", "test", 40, None, 0)
    assert led.summary["guided"] == "per_turn" and led.summary["goal_reached"] is None
    assert led.summary["success"] == led.summary["goal_reached_guided"] == led.summary["goal_asked_guided"] == 1
    forms = next(d for d in led.dialogues if d["opening"] == "Papers")
    assert [step["reward"] for step in forms["steps"]] == [3, 2, 3, 2, 3, 2]
    hasty = play(trip, forms["episode"], "212a", guided="per_turn")  # Forms and Papers lead to the same node
    assert [step["reward"] for step in hasty["steps"]] == [3, -2, -2, 2] and hasty["success"]
    astray = play(trip, forms["episode"], "1a1a1a2a", guided="per_turn")
    assert astray["steps"][0]["reward"] == -4 and astray["failure"]["cause"] == "wrong turn"


def test_only_the_step_cap_is_a_truncation_and_rewards_are_scaled(trip):
    env = db.make("tree", num_envs=2, guided_share=0, max_steps=4, ask_cost=3, **trip)
    steps = [env.step(np.array(actions)) for actions in ([1, 2], [0, 1], [1, 1], [0, 2])]
    assert (steps[-1].terminated.tolist(), steps[-1].truncated.tolist()) == ([True, False], [False, True])
    assert steps[-1].success.tolist() == [1, 0] and steps[1].reward == pytest.approx([-4 / R, -1 / R])
    raw = db.make("tree", guided_share=1, normalise=False, **trip)
    assert raw.step(np.array([1])).reward == 4 and not raw.intents().any()


def test_the_mask_forbids_missing_edges_and_stop_on_a_variable(trip):
    masked, unmasked = (
        db.make("tree", stop=True, mask=mask, **trip).step(np.array([2])).mask for mask in (True, False)
    )
    assert masked.tolist() == [[False, True, True, False, False]] and unmasked.all()
    with pytest.raises(db.DialogbenchError, match="indices from 0 to 3"):
        db.make("tree", **trip).step(np.array([4]))


@pytest.mark.parametrize("state", ["similarity", "raw"])
def test_an_observation_does_not_depend_on_what_the_user_wants(state):
    seen = []
    for scramble in (False, True):
        env = db.make("tree", num_envs=32, state=state)
        talks = env._talks
        for _ in range(3):
            env.step("walk")
        if scramble:
            talks.d["goal"], talks.d["user"], talks.d["case"] = talks.d["goal"][::-1], 1 - talks.d["user"], 0
            talks.talks.marks["answer"], talks.talks.marks["on_path"], talks.talks.slots["own"] = 0, False, 0
        talks.observe(np.arange(32))
        seen.append(env.observe()[0])
    assert np.array_equal(*seen)


def test_noise_is_set_apart_for_training_and_evaluation():
    def first(split, **settings):
        return db.make("tree", num_envs=64, split=split, **settings).observe()[0]

    assert np.array_equal(first("train", noise=0.5, train_noise=0), first("train"))
    assert np.array_equal(first("dev", train_noise=0.5), first("dev"))
    assert not np.array_equal(first("train", train_noise=0.5), first("train"))
    raw = {"state": "raw", "inputs": "node,opening"}
    clean, noisy = (first("dev", noise=noise, **raw)[:, -1024:].reshape(-1, 2, 512) for noise in (0, 0.25))
    said = clean[:, 1] != 0
    assert np.array_equal(clean[:, 0], noisy[:, 0])
    assert (noisy[:, 1][said] / clean[:, 1][said]).std() == pytest.approx(0.25, abs=0.02)
    left_to_the_network = first("train", noise=0.25, **raw)
    assert (left_to_the_network[:, 0] == 0.25).all()
    assert np.array_equal(left_to_the_network[:, 1:], first("train", **raw)[:, 1:])


def test_an_evaluation_on_the_training_text_leaves_no_noise_for_the_network_to_draw():
    """The network's draws are not seeded by the dialogue, so such an evaluation would not repeat."""

    def first(noise):
        seen, task = [], build_task("tree", {"state": "raw", "inputs": "node,opening", "noise": noise})
        task.play(lambda obs, mask: seen.append(obs) or mask.argmax(1), "train", range(4))
        return seen[0]

    noisy = first(0.25)
    assert not noisy[:, 0].any() and not np.array_equal(noisy, first(0)) and np.array_equal(noisy, first(0.25))


def test_a_dialogue_is_the_same_alone_and_in_a_batch():
    task = build_task("tree", {"noise": 0.3})
    together = play_episodes(task.game, task.settings, "test", "random", range(12), 5)
    assert together[7:8] == play_episodes(task.game, task.settings, "test", "random", range(7, 8), 5)
    assert together != play_episodes(task.game, task.settings, "test", "random", range(12), 6)


def test_users_paraphrase_unless_told_not_to():
    said = [
        {d["opening"] for d in db.evaluate("oracle", "tree", dialogues=80, paraphrases=on).dialogues[1::2]}
        for on in (True, False)
    ]
    assert "Prices" in said[1] and len(said[1]) <= 5 < len(said[0])


def test_the_baseline_answers_a_free_user_in_one_turn_and_intents_are_voted():
    result = db.evaluate("baseline", "tree", dialogues=200)
    guessed = [d["steps"][0]["free"] for d in result.dialogues]
    assert all(len(d["steps"]) == 1 for d, free in zip(result.dialogues, guessed, strict=True) if free)
    summary, hits = result.summary, sum(guessed[::2])
    assert summary["intentprediction_recall"] == hits / 100 and summary["faq_dialog_ratio"] == 0.5
    assert summary["intentprediction_precision"] == hits / sum(guessed)
    assert summary["success"] == pytest.approx((summary["success_free"] + summary["success_guided"]) / 2)
    assert db.evaluate("oracle", "tree", dialogues=2).summary["intentprediction_f1"] is None


@pytest.mark.filterwarnings("ignore:.*Box observation space")
def test_gymnasium_accepts_it():
    check_env(gymnasium.make("dialogbench/Tree-v1").unwrapped, skip_render_check=True)
