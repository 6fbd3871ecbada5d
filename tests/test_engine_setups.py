"""The compiled engine in other people's set-ups: its cache, plain Python, saved states and Gymnasium."""

import errno
import itertools
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from conftest import of_family
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics

import dialogbench as db
from dialogbench.core import compiling


def add_one(numbers):
    numbers[0] += 1


def test_the_compile_cache_is_only_ever_a_gain_in_time(monkeypatch, tmp_path):
    def was_cached(source="one"):
        entry, numbers = compiling.cached(add_one, source), np.zeros(1)
        entry(numbers)
        assert numbers[0] == 1
        return bool(entry.stats.cache_hits)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(compiling, "cache_folder", lambda: tmp_path)
    assert [was_cached(), was_cached()] == [False, True]
    (kept,) = tmp_path.rglob("*.bin")
    kept.write_bytes(kept.read_bytes()[:100])
    assert [was_cached(), was_cached()] == [False, True]

    with monkeypatch.context() as patched:
        patched.setattr("numba.core.codegen.CPUCodegen.magic_tuple", lambda _: ("another", "processor"))
        assert not was_cached() and len(list(tmp_path.rglob("*.bin"))) == 2
    monkeypatch.setattr(compiling, "write_atomically", full)
    assert was_cached()
    with pytest.warns(UserWarning, match="No space left.*DIALOGBENCH_CACHE"):
        assert not was_cached("changed")


PLAY = """
from dialogbench.acts.env.conversation import town
from dialogbench.acts.env.protocols import ActSettings
from dialogbench.acts.env.recording import play_goals
game, settings = town(), ActSettings(noise=0.2, user="mixed")
played = [play_goals(game, settings, system, game.goals("dev", 8), 8, 2**32 - 1, 8)[1] for system in ("rule", "random")]
"""


def test_the_engine_plays_the_same_as_plain_python():
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PLAY + "print(ascii(played))"]
    plain, compiled = subprocess.check_output(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, text=True), {}
    exec(PLAY, compiled)
    assert plain.strip() == ascii(compiled["played"])


def test_a_first_chat_does_not_wait_for_the_compiler(tmp_path):
    chat = "import dialogbench as db; print(db.responder('rule').chat('a cheap inn in the old town'))"
    env = os.environ | {"DIALOGBENCH_CACHE": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", chat], env=env, text=True)
    assert said.strip() == db.responder("rule").chat("a cheap inn in the old town") and not any(tmp_path.rglob("*.bin"))


def refuse_each_others_states(envs):
    for env, other in itertools.permutations(envs, 2):
        with pytest.raises(db.DialogbenchError, match="another world"):
            env.load_state_dict(other.state_dict())
    for env in envs:
        env.load_state_dict(env.state_dict())


@pytest.mark.family("tree")
def test_a_graph_takes_no_state_of_another_split():
    refuse_each_others_states([db.make("tree", encoder="ngrams", num_envs=2, split=s) for s in ("train", "test")])


@pytest.mark.family("teams")
def test_a_team_takes_no_state_of_another_size_or_family():
    envs = [db.make("msmtc", num_envs=2, agents=agents) for agents in (3, 4)]
    refuse_each_others_states(envs)
    with pytest.raises(db.DialogbenchError, match="another world"):
        envs[0].load_state_dict(db.make(num_envs=2).state_dict())


def test_no_environment_takes_the_state_of_another(bike_shop):
    envs = [db.make(num_envs=2), db.make(num_envs=3), db.make("custom", data=bike_shop, num_envs=2)]
    refuse_each_others_states(envs)
    changed = envs[0].state_dict()
    changed["states"][:64] = 255
    with pytest.raises(db.DialogbenchError, match="damaged"):
        envs[0].load_state_dict(changed)


def first_turns(seed=None, **options):
    return gymnasium.make_vec("dialogbench/Town-v2", num_envs=8, seed=seed, **options).reset()[0]


@pytest.mark.parametrize("options", [{}, {"autoreset_mode": "NextStep"}])
def test_a_seed_is_followed_and_none_is_chance(options):
    assert np.array_equal(first_turns(3, **options), first_turns(3, **options))
    assert not np.array_equal(first_turns(3, **options), first_turns(4, **options))
    assert not np.array_equal(first_turns(**options), first_turns(**options))


def test_unseeded_single_environments_differ():
    assert len(np.unique(first_turns(vectorization_mode="sync"), axis=0)) > 1


@pytest.mark.parametrize(("name", "settings"), [("Town-v2", {}), of_family("tree", "Tree-v1", {"encoder": "ngrams"})])
def test_only_the_masked_episodes_are_reset(name, settings):
    envs, chosen = gymnasium.make_vec(f"dialogbench/{name}", num_envs=8, **settings), np.arange(8) % 2 == 0
    envs.reset(seed=0)
    before, episodes = envs.step(envs.action_masks().argmax(1))[0].copy(), envs._env.episodes
    after, _ = envs.reset(options={"reset_mask": chosen})
    assert np.array_equal(after[~chosen], before[~chosen]) and np.array_equal(envs._env.episodes != episodes, chosen)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_standard_wrappers(mode):
    envs = gymnasium.make_vec("dialogbench/Town-v2", num_envs=2, autoreset_mode=mode)
    silence = np.full(2, envs.action_names.index("general-reqmore-none-none"))
    wrapped = RecordEpisodeStatistics(NormalizeObservation(envs) if mode == "NextStep" else envs)
    wrapped.reset(seed=0)
    for _ in range(41):
        wrapped.step(silence)
    assert list(wrapped.length_queue) == [20] * 4 and envs.action_masks().shape == (2, len(envs.action_names))
