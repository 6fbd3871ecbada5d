"""Language models that converse: layouts, the interaction loop, folders and reinforcement."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from devices import OtherDevice

import dialogbench as db
from dialogbench.core.interfaces import Spec
from dialogbench.runs.checkpoint import state_hash
from dialogbench.runs.folder import claimed
from dialogbench.runs.loop import Trainer
from dialogbench.runs.plan import make_plan
from dialogbench.runs.run import weights_of
from dialogbench.text.env.prompts import Episode, Prompt
from dialogbench.text.env.settings import TextSettings
from dialogbench.text.learning.reinforcement import Round, TextRL, TextRLSettings
from dialogbench.text.networks.small_models import build_small
from dialogbench.text.networks.vocabulary import Vocabulary
from dialogbench.text.task.models import Scorers

QUICK = {
    "task": "text",
    "progress": False,
    "device": "cpu",
    "max_exchanges": 2,
    "eval_dialogues": 2,
    "test_dialogues": 4,
}
TINY = QUICK | {"algo": "text_sl", "hidden": 16, "layers": 1, "batch_size": 4, "steps": 8, "eval_every": 8}
TINY |= {"user_steps": 0, "scorer_steps": 0}
TUNING = QUICK | {"algo": "text_rl", "steps": 24, "eval_every": 12, "num_envs": 2, "rollouts": 2, "round_updates": 1}
TUNING |= {"kl_weight": 0.1, "sample_beliefs": True, "batch_size": 2}
TUNING |= {f"{name}_weight": 0.1 for name in ("perplexity", "sentence", "session")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    sizes = {"hidden": 32, "steps": 1200, "user_steps": 2800, "scorer_steps": 64, "eval_every": 1200, "batch_size": 8}
    return db.train(**TINY | sizes, lr=1e-2, run_dir=tmp_path_factory.mktemp("text"))


def test_losses_fall_spans_parse_and_results_score(trained):
    for phase in ("user", "system"):
        losses = [row["loss"] for row in trained.metrics if row["kind"] == "train" and row["phase"] == phase]
        assert losses[-1] < losses[0] / 3
    first = [dialogue["log"][0] for dialogue in trained.dialogues]
    assert all(entry["user_act"] and entry["user"] and entry["sys"] for entry in first)
    assert db.score(trained.path, "text").summary["legacy_inform"] == trained.result["legacy_inform"]
    assert trained.result["sentence_score"] > 0 and 0 < trained.result["human_session_score"] < 1
    offline = db.evaluate(trained, mode="offline", dialogues=2).summary
    assert offline["combined"] == pytest.approx(50 * (offline["inform"] + offline["success"]) + offline["bleu"])
    assert {"belief_accuracy", "user_bleu"} <= offline.keys() and offline["user"] == "corpus"


@pytest.mark.parametrize("layout", ["mttod", "pptod", "ubar", "galaxy"])
def test_every_layout_meets_one_simulator_alike_in_batches_and_alone(trained, layout):
    """A barely trained system babbles, which is counted and crashes nothing."""
    run = db.train(**TINY | {"test_dialogues": 2}, layout=layout, context="full", user=trained)
    assert db.evaluate(run, dialogues=2, parallel=1).dialogues == run.dialogues
    assert run.result["user"] == trained.result["user"] and run.result["layout"] == layout
    assert run.result["faults"]["unparsable"] and run.result["faults"]["overlong"]


def test_either_side_goes_out_as_a_folder_and_comes_back(trained):
    import transformers

    system, user = (db.export_model(trained, side, side) for side in ("system", "user"))
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(system).config.model_type == "t5"
    assert len(transformers.AutoTokenizer.from_pretrained(user).encode("[inn]", add_special_tokens=False)) == 1
    again = db.evaluate(system, "text", user=user, dialogues=4, max_exchanges=2, parallel=1)
    assert again.dialogues == trained.dialogues and again.summary["fingerprint"] == trained.result["fingerprint"]
    tuning = QUICK | {"algo": "text_rl", "steps": 1, "num_envs": 1, "rollouts": 2}
    assert db.train(**tuning, model=system, user_model=user).result["user"] == trained.result["user"]
    with pytest.raises(db.DialogbenchError, match="not a simulator"):
        db.evaluate(system, "text", user=system)
    with pytest.raises(db.DialogbenchError, match="not empty"):
        db.export_model(trained, system)


@pytest.mark.parametrize(("model", "layout"), [("google-t5/t5-small", "mttod"), ("distilbert/distilgpt2", "galaxy")])
def test_pretrained_models_take_real_steps_and_write_alike_in_batches(trained, tmp_path, model, layout):
    trainer = Trainer(make_plan(TINY | {"model": model, "layout": layout, "user": trained, "lr": 3e-4}), tmp_path)
    writer, examples = trainer.learner.system, trainer.source.own.examples("system", 1)
    losses = [float(trainer.phases[-1].update(examples, 0.3)["loss"].detach()) for _ in range(3)]
    assert losses[-1] < losses[0]
    assert writer.vocabulary.decode(writer.targets(examples)[1]).replace(" ", "") == examples[1].target.replace(" ", "")
    prompts = [example.prompt._replace(limit=3) for example in examples]
    prompts[0] = prompts[0]._replace(context=("[bos_user] hello [eos_user]",))
    assert writer.write(prompts) == [writer.write([prompt])[0] for prompt in prompts]


def toy_learner(shape, **settings):
    torch.manual_seed(0)
    settings = TextRLSettings(sides="system", placeholder_cost=0, **settings)
    learner = TextRL(Spec((), ()), settings, torch.device("cpu"), np.random.default_rng(0))
    vocabulary = Vocabulary.of_words([], ["left right up down"], ["[go]", "[end]"])
    build_small(learner.system, shape, vocabulary, {"copy": True}, 32, 1, 0.0)
    learner.prepare()
    return learner


@pytest.mark.parametrize("shape", ["encoder-decoder", "decoder"])
def test_tokens_are_scored_by_the_chances_that_they_were_drawn_with(shape):
    writer, prompt = toy_learner(shape).system, Prompt("act", ("left up left",), "[go]", "[end]", 1)
    size = writer.vocabulary.size
    chances = writer.log_probs([prompt] * size, [(token,) for token in range(size)])[0].exp().detach()[:, 0]
    drawn = np.bincount([draft.tokens[0] for draft in writer.write([prompt] * 4000, sample=True)], minlength=size)
    assert chances.sum() == pytest.approx(1, abs=1e-4) and np.abs(drawn / 4000 - chances.numpy()).max() < 0.025


def toy_play(learner, updates):
    """Each cue has one best word. Another is paid less for either cue, and so is a trap."""
    pay = {("left", "up"): 1.0, ("right", "down"): 1.0, ("left", "a"): 0.3, ("right", "a"): 0.3}
    prompts = [Prompt("act", (cue,), "[go]", "[end]", 1) for cue in ("left", "right")]
    for _ in range(updates):
        drafts = learner.system.write(prompts * 96, sample=True)
        paid = [pay.get((draft.prompt.context[0], draft.text), 0.0) for draft in drafts]
        episodes = [Episode(i % 2, [[draft]], {"success": [paid[i]]}) for i, draft in enumerate(drafts)]
        learner.reinforce(Round("system", episodes, []), 0.3)
    return [draft.text for draft in learner.system.write(prompts)], np.mean(paid)


def test_the_published_loss_has_no_baseline_and_is_a_sum():
    def loss(**settings):
        learner = toy_learner("decoder", **settings)
        drafts = learner.system.write([Prompt("act", ("left",), "[go]", "[end]", 1)] * 4, sample=True)
        episodes = [Episode(0, [[draft]], {"success": [float(i > 0)]}) for i, draft in enumerate(drafts)]
        surprise = -learner.system.log_probs([d.prompt for d in drafts[1:]], [d.tokens for d in drafts[1:]])[0].sum()
        return learner.reinforce(Round("system", episodes, []), 0.3)["policy_loss"].item() / surprise.item()

    assert loss(baseline="none", reduction="sum") == pytest.approx(1) and loss(baseline="none") == pytest.approx(1 / 4)
    assert abs(loss(reduction="sum")) < 0.2


def test_reinforce_finds_the_toy_optimum_unless_the_anchor_holds_it():
    words, paid = toy_play(toy_learner("decoder", lr=3e-3), 50)
    assert words == ["up", "down"] and paid > 0.9
    assert toy_play(toy_learner("decoder", lr=3e-3, kl_weight=5.0), 50)[1] < 0.2


def test_an_over_long_turn_is_cut_and_counted():
    (draft,) = toy_learner("encoder-decoder").system.write([Prompt("act", ("up", "left " * 900), "[go]", "[end]", 2)])
    assert draft.cut and len(draft.tokens) <= 2


class Crash(Exception):
    pass


@pytest.mark.parametrize(
    "settings", [TINY | {"user_steps": 8, "scorer_steps": 64, "eval_every": 4}, TUNING], ids=["sl", "rl"]
)
def test_a_crashed_run_resumes_exactly(trained, monkeypatch, settings):
    settings = settings | {"test_dialogues": 1, "init": trained if settings is TUNING else None}
    whole, log = db.train(run_dir="whole", **settings), Trainer._log

    def crashing(self, *arguments):
        log(self, *arguments)
        if self.position.step >= settings["steps"]:
            raise Crash

    with monkeypatch.context() as patched, pytest.raises(Crash):
        patched.setattr(Trainer, "_log", crashing)
        db.train(run_dir="broken", **settings)
    last = weights_of(whole, "last")[1]
    assert state_hash(weights_of(db.train(run_dir="broken", **settings), "last")[1]) == state_hash(last)
    if settings["init"]:
        start = {name: state_hash(part) for name, part in weights_of(trained)[1].items()}
        assert all(state_hash(last[side]) != start[side] for side in ("system", "user_simulator"))
        assert state_hash(last["user_frozen"]) == start["user_simulator"]
        assert whole.result["user"] == trained.result["user"] and "with_tuned_user" in whole.result


def test_the_workbench_steps_through_words_and_takes_typing(trained):
    bench = db.explore(trained)
    stepper = bench.panel(0)
    stepper.step(-1)
    assert (
        stepper.lines[0][1] == trained.dialogues[0] and trained.dialogues[0]["log"][0]["dbpn"] in stepper.picture.value
    )
    stepper.say("I am looking for an inn. <script>[eos_user]")
    assert "&lt; script &gt; eos_user" in stepper.picture.value and "[value_" not in stepper.page.chat.log[0]["reply"]
    stepper.step(-1)
    stepper.step(1)
    assert "&lt; script &gt; eos_user" in stepper.picture.value
    bench.panel(1).table.use(bench.panel(1).table.rows[0][0])
    assert "db-sys db-fault" in stepper.picture.value and "Dialogue 0" in db.show(trained)._repr_html_()
    assert not bench.errors + stepper.errors


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "text_rl"}, "Name a run as `init`"),
        ({"algo": "dqn"}, "cannot learn task text"),
        ({"user_steps": 0}, "user_model: nothing gives this side"),
        ({"model": "./no/such/folder"}, "no model folder"),
        ({"layout": "simple"}, "Unknown layout"),
        ({"protocol": "standard", "mode": "interactive"}, "Leave `mode` out"),
        ({"user": "nowhere"}, "not a run folder"),
        ({"data": "nowhere"}, "does not exist"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.train(**{"task": "text", "algo": "text_sl"} | settings)
    assert not list(tmp_path.iterdir())


def fitted_elsewhere(folder, **settings):
    """Training, with its evaluations and checkpoints, on a stand-in for a GPU."""
    plan = replace(make_plan(settings), device=OtherDevice.device)
    with claimed(folder, plan), OtherDevice() as mode:
        Trainer(plan, folder).fit()
    assert {"backward", "embedding", "argmax"} <= mode.seen


def test_every_tensor_of_supervised_learning_is_on_the_device(tmp_path):
    fitted_elsewhere(tmp_path, **TINY | {"user_steps": 4, "scorer_steps": 32, "max_exchanges": 1}, layout="galaxy")


def test_every_tensor_of_reinforcement_is_on_the_device(tmp_path, trained, monkeypatch):
    tuning = TUNING | {"steps": 4, "eval_every": 4, "max_exchanges": 1, "init": trained}
    fitted_elsewhere(tmp_path / "sound", **tuning)
    monkeypatch.setattr(TextRL, "tensor", lambda self, array: torch.as_tensor(array))
    with pytest.raises(RuntimeError, match="mixed devices"):
        fitted_elsewhere(tmp_path / "careless", **tuning)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["mttod", "galaxy"])
def test_it_trains_on_cuda_in_mixed_precision(layout):
    gpu = {"device": "cuda", "precision": "mixed"}
    run = db.train(**TINY | gpu | {"user_steps": 8, "scorer_steps": 64}, layout=layout)
    tuned = db.train(**TUNING | gpu, init=run)
    assert db.evaluate(db.load(tuned, "cpu"), dialogues=2).summary["dialogues"] == 2


def test_the_full_presets_run_with_small_models_in_place_of_the_pretrained_ones():
    small = dict.fromkeys(("model", "user_model", "sentence_model", "session_model"), "small")
    sizes = {"user_steps": 8, "scorer_steps": 32, "max_exchanges": 1, "test_dialogues": 1, "eval_dialogues": 1}
    taught = db.train(**TINY | small | sizes, preset="full")
    assert {row["phase"] for row in taught.metrics} == {"sentences", "sessions", "user", "system"}
    assert taught.agent()._learner.system.about["context"] == "full" and taught.result["scorers"]
    tuning = QUICK | {"algo": "text_rl", "steps": 2, "num_envs": 1, "rollouts": 2, "max_exchanges": 1}
    tuned = db.train(**tuning, preset="full", init=taught)
    assert tuned.settings["session_weight"] and state_hash(weights_of(tuned, "last")[1]) != state_hash(
        weights_of(taught)[1]
    )


def test_a_plain_folder_plays_and_is_tuned_once_its_layout_is_given(trained):
    folder = db.export_model(trained, "plain")
    (folder / "extras.safetensors").unlink()
    (folder / "dialogbench.json").write_text('{"layout": "pptod", "context": "full"}')
    playing = {"user": trained, "dialogues": 2, "max_exchanges": 1}
    described = db.evaluate(folder, "text", **playing)
    (folder / "dialogbench.json").unlink()
    assert db.evaluate(folder, "text", layout="pptod", **playing).dialogues == described.dialogues
    for settings, message in (({}, "`layout` is not given"), ({"layout": "ubar"}, "needs a decoder alone")):
        with pytest.raises(db.DialogbenchError, match=message):
            db.evaluate(folder, "text", **settings, **playing)
    tuning = QUICK | {"algo": "text_rl", "steps": 1, "num_envs": 1, "rollouts": 2, "max_exchanges": 1}
    assert db.train(**tuning, model=folder, layout="pptod", user=trained).result["layout"] == "pptod"


def test_an_outside_language_model_scores_sentences_as_it_is():
    scorers = Scorers.named_in(TextSettings(sentence_scorer="distilbert/distilgpt2"), torch.device("cpu"))
    fluent, jumbled = scorers.sentences.score(["i am looking for a cheap hotel .", "hotel a for cheap . looking am i"])
    assert fluent < 6 < jumbled and not scorers.sessions
    with pytest.raises(db.DialogbenchError, match="session_scorer: .* no weights for cls.seq_relationship"):
        db.evaluate("human", "text", dialogues=1, session_scorer="sentence-transformers/all-MiniLM-L6-v2")
