"""DQN on tree search: it learns, each setting acts, and a person can talk to the result."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import manual
from tree_graphs import TRIP, write_graph

import dialogbench as db
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import weights_of
from dialogbench.talk import encoders
from dialogbench.tree.data.folder import EXAMPLE
from dialogbench.tree.env.conversation import OFF_SUBJECT
from dialogbench.tree.env.settings import TreeSettings
from dialogbench.tree.learning.rollouts import TreeCollector

TINY = {"num_envs": 64, "batch_size": 8, "hidden": 8, "learning_starts": 0, "updates": 1, "guided_share": 0.2}
RAW = {"state": "raw", "tokens": 3, "history": 2, "num_envs": 4}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    small = {"steps": 30_000, "num_envs": 128, "batch_size": 128, "eval_every": 30_000, "eval_dialogues": 20}
    return db.train("dqn", "tree", run_dir=tmp_path_factory.mktemp("run"), test_dialogues=200, progress=False, **small)


def test_dqn_learns_the_example(trained):
    baseline = db.evaluate("baseline", "tree", dialogues=200).summary
    assert trained.result["fingerprint"] == baseline["fingerprint"]
    assert trained.result["success"] > max(0.8, baseline["success"]) and trained.result["nodes_shown_free"] < 4
    assert db.evaluate(trained.path, dialogues=200).summary["success"] == trained.result["success"]
    assert {"raw_return", "free_share", "goal_reached", "epsilon", "q_mean"} <= trained.metrics[-2].keys()


def learner_after(rounds, device="cpu", **settings):
    plan = make_plan({"task": "tree", **TINY, **settings})
    torch.manual_seed(0)
    with torch.device(device):
        learner = plan.learner(plan.spec, plan.learning, torch.device(device), np.random.default_rng(0))
    collector, logged = TreeCollector(plan.task.env(plan.learning.num_envs, 0)), {}
    for done in range(rounds):
        rollout = collector.collect(lambda obs, mask: collector.env.advice("random"), plan.learning.horizon)
        logged = learner.update(rollout, done / rounds)
    return learner, logged | collector.report()


def outcome(**settings):
    learner, logged = learner_after(3, **settings)
    assert np.isfinite(float(logged["loss"])) and float(logged["grad_norm"]) > 0
    return float(logged["epsilon"]), *(float(parameter.grad.norm()) for parameter in learner.q.parameters())


@pytest.mark.parametrize(
    ("base", "variants"),
    [
        ({}, {"replay": ["prioritised", "lap"], "munchausen": [0], "intent_weight": [1], "q_max": [-1]}),
        ({"replay": "hindsight"}, {"teacher_weight": [0.1]}),
        ({}, {"explorations": [2], "noise": [0.5], "train_noise": [0.2], "duelling": [False], "two_trunks": [False]}),
        ({}, {"activation": ["selu", "tanh"], "dropout": [0.5], "widths": ["9,7/5/6,4"], "state": ["raw"]}),
        ({"updates": 3}, {"weight_norm": [True], "optimizer": ["rmsprop"], "stop": [True], "mask": [False]}),
        ({"actions_in": "action_space", "intent_weight": 1}, {"duelling": [False], "state": ["raw"]}),
        ({"two_trunks": False, "intent_weight": 1}, {"duelling": [False], "intent_hidden": [3]}),
        (RAW, {"pooling": ["first", "max", "none", "gru", "max,history=gru"], "noise": [0.5], "history": [1]}),
        (RAW, {"inputs": ["position", "node,answers", "reply,verdict,cosine"], "tokens": [0], "products": [True]}),
        (RAW, {"attention": ["additive", "dot", "scaled_dot", "cosine", "bilinear", "linear"]}),
        (RAW | {"attention": "bilinear"}, {"attention_activation": ["relu", "selu", "tanh", "sigmoid"]}),
        (RAW | {"attention": "dot"}, {"attention_merge": ["sum", "max", "mean", "concat"], "attend_to": ["node"]}),
    ],
    ids=lambda settings: ",".join(settings),
)
def test_every_setting_changes_what_is_learned(base, variants):
    changes = [{}, *({name: value} for name, values in variants.items() for value in values)]
    outcomes = [outcome(**base | change) for change in changes]
    assert len(set(outcomes)) == len(changes) and outcome(**base) == outcomes[0]


def test_hindsight_stores_successes_and_learns_from_them():
    learner, logged = learner_after(6, replay="hindsight", horizon=10, intent_weight=1, n_step=1, ask_cost=0)
    ring, count = learner.relabelled.ring, len(learner.relabelled)
    assert count > 200 and ring["intent"][:count].all() and learner._sources()[1][1] > 0
    assert (ring["reward"][:count][ring["terminated"][:count]] == 1).all() and not ring["truncated"][:count].any()
    assert len(np.unique(ring["priority"][:count])) > 1 and 0 < logged["hindsight_used"] < 1
    assert not len(learner_after(6, replay="hindsight", horizon=10, guided_share=1)[0].relabelled)


def test_the_intent_head_learns_who_is_free():
    small = {"steps": 6000, "eval_every": 6000, "eval_dialogues": 2, "test_dialogues": 60, "lr": 0.02}
    run = db.train("dqn", "tree", **TINY | small | {"batch_size": 64}, intent_weight=1, progress=False)
    assert run.result["intentprediction_accuracy"] > 0.8


class Stopped(Exception):
    pass


@pytest.mark.parametrize("settings", [{"replay": "hindsight", "horizon": 8}, RAW | {"dropout": 0.2, "horizon": 32}])
def test_a_resumed_run_ends_as_an_unbroken_one(settings):
    steps = 4096 if "replay" in settings else 256
    settings = TINY | settings | {"steps": steps, "eval_every": steps // 2, "eval_dialogues": 2, "test_dialogues": 2}
    settings |= {"noise": 0.2, "progress": False, "max_steps": 20}
    armed = [True]

    def stop(row, learner):
        if row["step"] > steps // 2 and armed and armed.pop():
            raise Stopped

    with pytest.raises(Stopped):
        db.train("dqn", "tree", run_dir="broken", callbacks=[stop], **settings)
    runs = [db.train("dqn", "tree", run_dir=name, callbacks=[stop], **settings) for name in ("broken", "whole")]
    torch.testing.assert_close(*(weights_of(run, "last")[1] for run in runs), rtol=0, atol=0)
    assert runs[0].responder().respond("Do you have helmets?")


def test_a_resumed_run_keeps_its_encoder_though_the_default_is_another(tmp_path):
    assert "mpnet" in TreeSettings(data="graph").encoder != TreeSettings(data="graph", state="raw").encoder
    command = {"data": write_graph(tmp_path, TRIP), "preset": "smoke", "run_dir": "run", "progress": False}
    first = db.train("dqn", "tree", encoder="ngrams", **command).result
    config = Path("run/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"given": []}))  # as if that had been the default
    assert db.train("dqn", "tree", **command).result == first


def test_the_reference_preset_has_its_size_and_never_waits_for_the_host():
    given = {"preset": "reference", "encoder": "ngrams", "replay": "uniform", "pooling": "mean,history=gru"}
    learner, logged = learner_after(1, "meta", **given, attention="additive", num_envs=2)
    assert logged["grad_norm"].device.type == "meta"
    assert 170e6 < sum(parameter.numel() for parameter in learner.q.parameters()) < 200e6


def test_the_reference_preset_takes_real_steps_with_the_papers_texts_and_users():
    small = {"encoder": "ngrams", "widths": "16,16/8/8", "num_envs": 8, "updates": 1, "learning_starts": 64}
    small |= {"steps": 320, "eval_every": 160, "eval_dialogues": 4, "test_dialogues": 4, "batch_size": 16}
    run = db.train("dqn", "tree", preset="reference", progress=False, **small)
    assert (run.settings["texts"], run.settings["guided"]) == ("joint", "per_turn")
    assert any("train" in note for note in run.result["notes"])
    losses = [row["intent_loss"] for row in run.metrics if "intent_loss" in row]
    assert len(set(losses)) > 20 and np.isfinite(losses).all()


@pytest.mark.cuda
def test_it_trains_on_cuda():
    run = db.train("dqn", "tree", preset="smoke", device="cuda", attention="dot", intent_weight=1, num_envs=16)
    assert db.evaluate(db.load(run, "cpu"), dialogues=10).summary["dialogues"] == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "ppo"}, "cannot learn task tree"),
        ({"task": "town", "replay": "hindsight"}, "Unknown replay 'hindsight'"),
        ({"two_trunks": True, "actions_in": "action_space"}, "two_trunks needs"),
        ({"pooling": "maxx"}, "Did you mean 'max'"),
        ({"inputs": "replies"}, "Did you mean 'reply'"),
        ({"widths": "64"}, "three lists"),
        ({"max_steps": 2}, "Raise max_steps"),
        ({"encoder": "./no/such/folder"}, "neither a folder"),
        ({"encoder": "ngrams+"}, "is no model"),
        ({"data": "."}, "holds no train_graph.json"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.train(**{"task": "tree"} | settings)
    assert not list(tmp_path.iterdir())


def test_a_sentence_encoder_by_name_or_folder_embeds_each_text_once(tmp_path, monkeypatch):
    monkeypatch.setenv("DIALOGBENCH_CACHE", str(tmp_path / "cache"))
    texts, named = (
        ["My bicycle was stolen", "A thief took my bike", "Opening hours", ""],
        encoders.Encoder("all-MiniLM-L6-v2"),
    )
    vectors = named(texts)
    assert vectors[0] @ vectors[1] > 0.6 > vectors[0] @ vectors[2] and not vectors[3].any()
    assert named(texts[2:], tokens=6).any(-1).sum(1).tolist() == [4, 0]
    named.parts[0]._model.save(str(tmp_path / "model"), create_model_card=False)
    from_folder = encoders.Encoder(str(tmp_path / "model"))
    np.testing.assert_allclose(from_folder(texts), vectors, atol=1e-5)
    (tmp_path / "model" / "modules.json").write_text("[")
    with pytest.raises(db.DialogbenchError, match="cannot be loaded"):
        encoders.Encoder(str(tmp_path / "model"))(texts)  # a changed folder is another model
    monkeypatch.setattr(encoders, "require", None)
    assert np.array_equal(encoders.Encoder("sentence-transformers/all-MiniLM-L6-v2")(texts), vectors)


def test_a_person_is_led_to_the_answer_in_the_workbench(trained):
    bench = db.explore(trained)
    stepper = bench.panel(0)
    assert bench.choices.system.value == "this run" and "db-asked" in stepper.picture.value
    stepper.say("<script>x</script> What is the weekly rate for a bike?")
    assert "For how long" in stepper.picture.value and "<script>" not in stepper.picture.value
    stepper.say("dunno")
    assert "Please give a length of time" in stepper.picture.value
    stepper.say("three weeks")
    assert "90 crowns a week" in stepper.picture.value and stepper.picture.value.count("db-skipped") > 0

    bench.choices.system.value = "walk"
    stepper.say("equipment")
    for label, reply in [("A helmet", "Helmets are free"), ("Go on", "Is there anything else?")]:
        next(button for button in stepper.suggestions.children if button.description == label).click()
        assert reply in stepper.picture.value.split('class="db-sys')[-1]

    bench.choices.system.value, failures = "random", bench.panel(1)
    number, turn, *_ = bench.panel(1).table.rows[0]
    failures.table.use(number)
    assert "db-sys db-fault" in stepper.picture.value and f">turn {turn}<" in stepper.place.value
    assert not bench.errors + stepper.errors + failures.errors
    assert "<svg" in db.show(trained)._repr_html_()


def test_a_person_s_own_values_decide_the_logic_and_fill_the_text(tmp_path):
    nodes = TRIP | {"forms": ("i", "Use form {{ DAYS }}.", "more")}
    nodes["test"] = ("if", "{{DAYS", {"== DEFAULT}}": "short", "* DAYS == 289 OR DAYS > 500}}": "long"})
    guide = make_plan({"task": "tree", "data": write_graph(tmp_path, nodes), "encoder": "ngrams"}).task.responder(
        "walk"
    )
    assert [guide.respond(words) for words in ("Money", "seventeen")] == ["How long?", "Long trips pay less."]
    assert [guide.respond(words) for words in ("Money", "16.5")] == ["How long?", "You get 33."]
    assert [guide.respond(words) for words in ("Forms", "4")] == ["How long?", "Use form 4."]


def test_the_level_of_noise_reaches_the_network_only_through_the_texts():
    """A node's text gets no noise, so here the level, which is the first number, must change nothing."""
    budget = {"steps": 64, "eval_dialogues": 2, "test_dialogues": 2, "max_steps": 10, "progress": False}
    settings = {"state": "raw", "inputs": "position,node", "train_noise": 1}
    q = db.train("dqn", "tree", **TINY, **budget, **settings).agent()._learner.q
    noisy = torch.as_tensor(db.make("tree", num_envs=4, **settings).observe()[0])
    assert (noisy[:, 0] == 1).all()
    torch.testing.assert_close(q(noisy), q(noisy.index_fill(1, torch.tensor(0), 0)), rtol=0, atol=0)


def test_the_guide_says_when_it_is_unsure_and_takes_no_shrug_for_a_value():
    guide = db.responder("rule", "tree")
    assert "not sure" in guide.respond("Can I bring my dog?") and not guide.transcript["steps"]
    chosen = guide.options[1]
    assert "not sure" not in guide.respond("2") and guide.transcript["opening"] == chosen
    guide.reset()
    asking = guide.respond("What is the fee for a one-way trip?")
    assert guide.respond("I haven't decided").endswith(asking) and "not in my list" in guide.respond("Atlantis")
    assert "Mill Quay for a fee of 4 crowns" in guide.respond("the quay")
    guide.respond("trouble")
    assert "(1) A flat tyre" in guide.respond("it is raining") and "Helmets" in guide.respond("Do you have helmets?")


def test_the_manuals_conversation_is_what_happens():
    guide = db.responder("rule", "tree")
    turns = re.findall(r"""guide.respond\("(.*)"\)  # '(.*)'""", manual("tree.md", "guide.respond"))
    assert turns and [guide.respond(text) for text, _ in turns] == [reply for _, reply in turns]


def test_a_system_that_talks_in_acts_is_refused():
    class Silent:
        def respond(self, acts):
            return []

    with pytest.raises(db.DialogbenchError, match="task tree is played in arrays"):
        db.evaluate(Silent, "tree", encoder="ngrams")


def test_a_sentence_encoder_runs_on_the_chosen_device(monkeypatch, tmp_path):
    devices = []

    def model(name, device=None, **_):
        devices.append(device)
        vector = torch.tensor(np.random.default_rng(0).random(8))
        return SimpleNamespace(encode=lambda texts, **_: [vector] * len(texts))

    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=model))
    monkeypatch.setattr("dialogbench.talk.encoders.cache_folder", lambda: tmp_path)
    monkeypatch.setattr("dialogbench.runs.plan.find_device", torch.device)
    for name, device in (("first-model", "cpu"), ("second-model", "cuda:1")):
        make_plan({"task": "tree", "encoder": name, "device": device})
    assert devices == ["cpu", "cuda:1"]


def test_off_as_yaml_hands_it_over():
    assert make_plan({"task": "tree", "encoder": "ngrams", "auto_skip": False}).settings["auto_skip"] == "off"


def test_a_graph_of_one_s_own_is_explored_with_a_sentence_encoder():
    bench = db.explore([], "tree", data=shutil.copytree(EXAMPLE, "graph"), encoder="all-MiniLM-L6-v2+ngrams+yesno")
    stepper = bench.panel(0)
    assert "db-label" in stepper.picture.value
    stepper.say("Who composed the Moonlight Sonata?")
    assert OFF_SUBJECT in stepper.picture.value
    stepper.say("Somebody has pinched my bicycle")  # which shares hardly a word with the graph
    assert "Report the theft" in stepper.picture.value and "Moonlight" in stepper.picture.value
    assert not bench.errors + stepper.errors
