"""Whatever happens to a run, nothing good is lost, and the message says what to do."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import in_a_child
from test_learners import QUICK, final_weights, learning_log

import dialogbench as db
from dialogbench.runs.loop import Trainer
from dialogbench.runs.run import weights_of

LONGER = QUICK | {"steps": 40_000, "eval_every": 4000, "hidden": 32, "batch_size": 64, "replay_size": 10_000}


def wait_for_rows(process, run_dir, rows):
    log = Path(run_dir, "metrics.jsonl")
    while not log.exists() or log.read_bytes().count(b"\n") < rows:
        assert process.is_alive(), "the run ended first"
        time.sleep(0.002)


def test_a_killed_run_resumes_to_the_same_weights_and_transcripts():
    """The unbroken run is in this process and the other ends in a fresh interpreter, so this also compares two."""
    whole = db.train(run_dir="whole", **LONGER)
    after_an_evaluation = [number + 1 for number, row in enumerate(whole.metrics) if row["kind"] == "dev"]
    for rows in (2, after_an_evaluation[2], after_an_evaluation[5] + 4):  # the second lands in the writing of `last`
        process = in_a_child(db.train, run_dir="killed", **LONGER)
        try:
            wait_for_rows(process, "killed", rows)
            os.kill(process.pid, signal.SIGSTOP)
            with pytest.raises(db.DialogbenchError, match="Another process is training"):
                db.train(run_dir="killed", **LONGER)
        finally:
            process.kill()
            process.join()
        assert db.load("killed").result is None
    subprocess.run(
        [sys.executable, "-c", f"import dialogbench; dialogbench.train(run_dir='killed', **{LONGER})"], check=True
    )
    resumed = db.load("killed")
    assert torch.equal(final_weights(whole), final_weights(resumed)) and learning_log(whole) == learning_log(resumed)
    assert (whole.path / "transcripts.jsonl").read_bytes() == (resumed.path / "transcripts.jsonl").read_bytes()
    assert whole.checkpoints == resumed.checkpoints and len(whole.checkpoints) == 3


def from_step(monkeypatch, step, action):
    """Call `action(trainer)` after every update from `step` on."""
    update = Trainer._update

    def patched(trainer, *arguments):
        size = update(trainer, *arguments)
        if trainer.position.step >= step:
            action(trainer)
        return size

    monkeypatch.setattr(Trainer, "_update", patched)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A finished run, which tests only read or copy."""
    return db.train(run_dir=tmp_path_factory.mktemp("unbroken"), **QUICK)


def test_an_interrupt_saves_where_it_is_and_frees_the_folder(monkeypatch, unbroken):
    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        from_step(patch, 2500, lambda trainer: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt, match="Repeat the command"):
            db.train(run_dir="stopped", **QUICK)
    assert weights_of(db.load("stopped"), "last")[0] == 3072
    assert signal.getsignal(signal.SIGINT) is handler
    assert torch.equal(final_weights(db.train(run_dir="stopped", **QUICK)), final_weights(unbroken))


def disk_fills(trainer, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (disk_fills, "disk is full"),
        (lambda trainer, _: torch.empty(10**15), "Out of memory"),
        (lambda trainer, _: bytearray(10**17), "Out of memory"),
        (lambda trainer, _: [p.data.fill_(float("nan")) for p in trainer.learner.q.parameters()], "NaN"),
    ],
)
def test_a_fault_stops_the_run_with_the_last_checkpoint_intact(monkeypatch, unbroken, fault, message):
    with monkeypatch.context() as patch:
        from_step(patch, 2500, lambda trainer: fault(trainer, patch))
        with pytest.raises(db.DialogbenchError, match=f"{message}.*intact"):
            db.train(run_dir="hit", **QUICK)
    assert weights_of(db.load("hit"), "last")[0] == 2048 and not list(Path("hit").rglob("*.partial"))
    assert torch.equal(final_weights(db.train(run_dir="hit", **QUICK)), final_weights(unbroken))


def test_a_replay_that_cannot_fit_is_refused_at_once():
    with pytest.raises(db.DialogbenchError, match="Out of memory.*replay needs"):
        db.train(replay_size=1e13, **QUICK)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def test_other_settings_are_refused_and_change_nothing(unbroken):
    db.train(run_dir=shutil.copytree(unbroken, "run"), **QUICK)
    before = snapshot("run")
    for change, message in [({"seed": 1}, "seed was 0"), ({"algo": "ppo"}, "algo was"), ({"steps": 10}, "only rise")]:
        with pytest.raises(db.DialogbenchError, match=message):
            db.train(run_dir="run", **QUICK | change)
    db.train(run_dir="run", **QUICK)
    assert snapshot("run") == before


def test_a_folder_of_other_files_is_left_alone():
    Path("thesis").mkdir()
    Path("thesis/chapter.tex").write_text("mine")
    with pytest.raises(db.DialogbenchError, match="not a run folder"):
        db.train(run_dir="thesis", **QUICK)
    assert os.listdir("thesis") == ["chapter.tex"]


def test_the_default_folder_follows_settings_and_code(monkeypatch):
    run = db.train(**QUICK)
    assert db.train(**QUICK | {"steps": 6000, "device": "auto"}).path == run.path and run.result["steps"] == 6144
    assert run.path not in (db.train(**QUICK).path, db.train(lr=1e-3, **QUICK).path)
    monkeypatch.setattr("dialogbench.runs.folder.package_hash", lambda: "edited")
    assert db.train(**QUICK | {"steps": 6000}).path != run.path


def test_data_may_move_but_not_change():
    from dialogbench.acts.data.schema import TOWN

    shutil.copytree(TOWN, "here")
    db.train(task="custom", data="here", run_dir="run", **QUICK)
    shutil.move("here", "there")
    assert db.train(task="custom", data="there", run_dir="run", **QUICK | {"steps": 5000}).result["steps"] == 5120
    Path("there/inns.csv").write_text(Path("there/inns.csv").read_text().replace("extra", "included", 1))
    with pytest.raises(db.DialogbenchError, match="hash of inns.csv"):
        db.train(task="custom", data="there", run_dir="run", **QUICK | {"steps": 5000})


@pytest.mark.parametrize("name", ["last.safetensors", "best"])
@pytest.mark.parametrize("harm", ["missing", "cut short", "damaged", "another world"])
def test_a_bad_checkpoint_is_refused_by_name(unbroken, bike_shop, name, harm):
    run = db.load(shutil.copytree(unbroken, "run"))
    path = run.path / "checkpoints" / (f"step-{run.result['checkpoint']:09}.safetensors" if name == "best" else name)
    content = path.read_bytes()
    if harm == "another world":
        content = (db.train(task="custom", data=bike_shop, **QUICK).path / "checkpoints/last.safetensors").read_bytes()
    path.write_bytes({"cut short": content[:-100], "damaged": content[:-4] + b"oops"}.get(harm, content))
    if harm == "missing":
        path.unlink()
    with pytest.raises(db.DialogbenchError, match=f"{path.name}.*{harm}"):
        run.agent() if name == "best" else db.train(run_dir="run", **QUICK | {"steps": 8000})


def test_best_last_and_periodic_checkpoints():
    run = db.train(**QUICK | {"steps": 12_000, "keep_best": 2, "checkpoint_every": 5000})
    dev = [row for row in run.metrics if row["kind"] == "dev"]
    ranked = [row["step"] for row in sorted(dev, key=lambda r: (r["success"], r["concise_success"], r["step"]))]
    assert set(run.checkpoints) == {*ranked[-2:], 5120, 10240} and run.result["checkpoint"] == ranked[-1]
    assert db.evaluate(run, dialogues=50).summary == run.result
    assert (
        db.evaluate(run, "town", split="dev", dialogues=50, checkpoint="last").summary["success"] == dev[-1]["success"]
    )
    assert db.evaluate(run.path, dialogues=5, checkpoint=5120).summary["checkpoint"] == 5120
    samples = [json.loads(line) for line in (run.path / "dev_transcripts.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [row["step"] for row in dev for _ in range(3)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeed": 3}, "Did you mean 'seed'"),
        ({"algo": "dqm"}, "Did you mean 'dqn'"),
        ({"task": "multiwos"}, "Did you mean 'multiwoz'"),
        ({"steps": -5}, "steps is -5, but it should be greater than 0"),
        ({"steps": True}, "must be a number"),
        ({"lr": "nan"}, "finite"),
        ({"device": "cuda:64"}, "Use one of: auto, cpu"),
        ({"protocol": "convlab2"}, "for task multiwoz only"),
        ({"data": "somewhere"}, "town takes no `data`"),
        ({"task": "custom", "data": "nowhere"}, "does not exist"),
        ({"task": "multiwoz", "data": "."}, "not a MultiWOZ folder"),
        ({"init": "nowhere"}, "init: .*does not exist"),
        ({"algo": "dqfd", "demonstrations": "rules"}, "Did you mean 'rule'"),
        ({"algo": "mle", "demonstrations": "corpus"}, "no corpus"),
    ],
)
def test_bad_settings_fail_before_anything_is_written(settings, message):
    with pytest.raises(db.DialogbenchError, match=message):
        db.train(**settings)
    assert not os.listdir()


def test_a_result_is_neither_overwritten_nor_passed_off_as_a_longer_runs(monkeypatch, unbroken):
    run = db.load(shutil.copytree(unbroken, "run"))
    with pytest.raises(db.DialogbenchError, match="is a run folder"):
        db.evaluate("rule", dialogues=3).save(run)
    from_step(monkeypatch, 6000, lambda trainer: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        db.train(run_dir="run", **QUICK | {"steps": 12_000})
    assert db.load("run").result is None and db.load("run").dialogues == [] and db.load("run").agent()
