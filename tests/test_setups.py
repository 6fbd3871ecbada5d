"""Settings as other programs hand them over, machines as they are, and files that are saved again."""

import shutil
from pathlib import Path

import pytest
import torch

import dialogbench as db
from dialogbench.runs.agent import find_device
from dialogbench.runs.plan import make_plan

TINY = {"preset": "smoke", "steps": 500, "eval_dialogues": 5, "test_dialogues": 5, "progress": False}


def test_off_and_none_as_yaml_and_papermill_hand_them_over():
    settings = make_plan({"algo": "pg", "baseline": None, "lr": None}).settings
    assert settings["baseline"] == "none" and settings["lr"] == make_plan({"algo": "pg"}).settings["lr"]


def test_a_name_that_papermill_took_for_a_number_is_text():
    assert make_plan({"run_dir": 2026}).run.run_dir == "2026"


def test_a_gpu_that_cannot_start_is_not_chosen(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match="too old. The CPU is used"):
        assert find_device("auto").type == "cpu"
    with pytest.raises(db.DialogbenchError, match="CUDA cannot start: The NVIDIA driver"):
        find_device("cuda")


def test_emulated_bfloat16_is_not_used(monkeypatch):
    from dialogbench.text.networks.writer import LanguageModel

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert not LanguageModel(torch.device("cuda"), mixed=True).mixed


def test_a_run_outlives_a_table_that_is_saved_again_or_moved(bike_shop):
    flat = TINY | {"network": "mlp"}  # the slot network would play the changed world at the end
    run = db.train("dqn", "custom", data=bike_shop, **flat)
    table, schema = bike_shop / "bikes.csv", bike_shop / "schema.toml"
    table.write_bytes(table.read_bytes().replace(b"\r\n", b"\n"))
    schema.write_text("# Our bikes\n" + schema.read_text())
    assert db.train("dqn", "custom", data=bike_shop, **flat | {"steps": 1000}).path == run.path

    moved = shutil.move(bike_shop, "moved")
    assert "db-chat" in db.show(run.path, data=moved)._repr_html_()
    table, schema = Path(moved, table.name), Path(moved, schema.name)
    table.write_bytes(table.read_bytes().replace(b"9.50", b"9.60"))
    with pytest.raises(db.DialogbenchError, match=r"the hash of bikes\.csv was"):
        db.train("dqn", "custom", data=moved, run_dir=run.path, **flat | {"steps": 1000})

    table.write_bytes(table.read_bytes().replace(b"phone", b"mail"))
    schema.write_text(schema.read_text().replace("phone", "mail"))
    with pytest.raises(db.DialogbenchError, match=r"run has the slots bike\.phone.*world has the slots bike\.mail"):
        db.evaluate(run, data=moved)
