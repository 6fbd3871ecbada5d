"""The runnable notebooks, from the command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from test_interfaces import EXAMPLE

import dialogbench as db


def papermill(notebook, **parameters):
    flags = [part for name, value in parameters.items() for part in ("-p", name, str(value))]
    command = [sys.executable, "-m", "papermill", ROOT / "nbs" / f"{notebook}.ipynb", "out.ipynb", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def saved_outputs(notebook, **parameters):
    """What a reader without a kernel sees: the number of images, and all the HTML."""
    done = papermill(notebook, **parameters)
    assert done.returncode == 0, done.stderr[-3000:]
    cells = json.loads(Path("out.ipynb").read_text())["cells"]
    shown = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return sum("image/png" in data for data in shown), "".join("".join(data.get("text/html", "")) for data in shown)


def test_train_then_evaluate_then_explore(multiwoz):
    typed = {"algo": "DQN", "steps": "1e4", "double": "false", "lr": "3e-4", "preset": "smoke"}
    images, html = saved_outputs("train", task="multiwoz", data=multiwoz, **typed)
    (run,) = map(db.load, Path("runs").iterdir())
    assert [run.settings[name] for name in ("algo", "steps", "double", "lr")] == ["dqn", 10_000, False, 3e-4]
    assert images == 2 and "95% interval" in html and html.count('class="db-chat"') == 3

    saved_outputs("evaluate", run=run.path, split="dev", dialogues=20, noise=0.1, out_dir="noisy")
    played = json.loads(Path("noisy/result.json").read_text())
    assert (played["dialogues"], played["noise"], played["split"]) == (20, 0.1, "dev")
    _, html = saved_outputs("evaluate", transcripts="noisy/transcripts.jsonl", task="multiwoz", data=multiwoz)
    assert f"Success {played['success']:.3f}" in html

    images, html = saved_outputs("explore")
    assert images == 2 and "db-chat" in html and len(list(Path("runs").iterdir())) == 1


def test_own_code_from_a_file():
    Path("mine.py").write_text(EXAMPLE)
    own = {"algo": "mine.py:HuberDQN", "reward": "mine.py:impatient", "callbacks": "mine.py:announce"}
    saved_outputs("train", preset="smoke", delta=0.3, run_dir="mine", **own)
    run = db.load("mine")
    assert run.settings["delta"] == 0.3 and own.keys() <= run.config["code"].keys()
    assert db.evaluate(run, dialogues=50).summary == run.result
    assert "Success 0.000" in saved_outputs("evaluate", agent="mine.py:FirstAllowed", dialogues=10)[1]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"seeed": 3}, "Did you mean 'seed'?"),
        ({"steps": -5}, "greater than 0"),
        ({"device": f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"}, "one of: auto, cpu"),
    ],
)
def test_a_bad_parameter_fails_before_training(parameters, message):
    done = papermill("train", **parameters)
    assert done.returncode != 0 and message in done.stderr and not Path("runs").exists()
