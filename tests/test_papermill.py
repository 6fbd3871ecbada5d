"""The runnable notebooks, with parameters from the command line."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from conftest import ROOT
from papermill.cli import _resolve_type
from papermill.parameterize import parameterize_notebook
from test_interfaces import EXAMPLE

import dialogbench as db
from dialogbench.acts.env.game import SAMPLED
from scripts.endpoints import serving


def papermill(notebook, **parameters):
    flags = [part for name, value in parameters.items() for part in ("-p", name, str(value))]
    command = [sys.executable, "-m", "papermill", ROOT / "nbs" / f"{notebook}.ipynb", "out.ipynb", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def saved_outputs():
    """What a reader without a kernel sees: the number of images, and all the HTML."""
    cells = json.loads(Path("out.ipynb").read_text())["cells"]
    shown = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return sum("image/png" in data for data in shown), "".join("".join(data.get("text/html", "")) for data in shown)


def parametrised(notebook, **parameters):
    """A notebook with its parameters, as papermill reads them from `-p`."""
    book = nbformat.read(ROOT / "nbs" / f"{notebook}.ipynb", 4)
    book.metadata.papermill = {}
    for cell in book.cells:
        cell.metadata.setdefault("tags", [])
    typed = {name: _resolve_type(str(value)) for name, value in parameters.items()}
    return parameterize_notebook(book, typed, kernel_name="python3", language="python")


def without_a_kernel(notebook, **parameters):
    """As `saved_outputs`, but in this process: a kernel takes ten seconds."""
    namespace, shown = {"__name__": "__main__"}, []
    for cell in parametrised(notebook, **parameters).cells:
        body = ast.parse(cell.source).body if cell.cell_type == "code" else []
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else ast.parse("None").body[0].value
        exec(compile(ast.Module(body, []), notebook, "exec"), namespace)
        shown.append(eval(compile(ast.Expression(last), notebook, "eval"), namespace))
    images = [value._repr_png_() for value in shown if hasattr(value, "_repr_png_")]
    return len(images), "".join(value._repr_html_() or "" for value in shown if hasattr(value, "_repr_html_"))


def test_train_own_code_then_evaluate_then_explore(multiwoz):
    Path("mine.py").write_text(EXAMPLE)
    own = {"algo": "mine.py:HuberDQN", "reward": "mine.py:impatient", "callbacks": "mine.py:announce"}
    typed = {"steps": "1e4", "double": "false", "duelling": "true", "lr": "3e-4", "preset": "smoke", "delta": 0.3}
    done = papermill("train", task="MultiWOZ", data=multiwoz, **own, **typed)
    assert done.returncode == 0, done.stderr[-3000:]
    (run,), (images, html) = map(db.load, Path("runs").iterdir()), saved_outputs()
    assert [run.settings[name] for name in ("steps", "lr", "delta")] == [10_000, 3e-4, 0.3]
    assert run.settings["double"] is False and run.settings["duelling"] is True
    assert images == 2 and "95% interval" in html and html.count('class="db-chat"') == 3
    assert own.keys() <= run.config["code"].keys() and db.evaluate(run, dialogues=50).summary == run.result

    without_a_kernel("evaluate", run=run.path, split="dev", dialogues=20, noise=0.1, out_dir="noisy")
    played = json.loads(Path("noisy/result.json").read_text())
    assert (played["dialogues"], played["noise"], played["split"]) == (20, 0.1, "dev")
    _, html = without_a_kernel("evaluate", transcripts="noisy/transcripts.jsonl", task="multiwoz", data=multiwoz)
    assert f"Success {played['success']:.3f}" in html
    assert "Success 0.000" in without_a_kernel("evaluate", agent="mine.py:FirstAllowed", dialogues=10)[1]

    images, html = without_a_kernel("explore")
    assert images == 2 and "db-chat" in html and len(list(Path("runs").iterdir())) == 1


def test_the_tour_runs_and_its_links_lead_somewhere(monkeypatch):
    for split in ("dev", "test"):
        monkeypatch.setitem(SAMPLED, split, 50)
    images, html = without_a_kernel("index", steps=2000)
    assert images == 1 and html.count("95% interval") == 2
    links = re.findall(r"\]\((.+?)\)", parametrised("index").cells[-1].source)
    assert len(links) > 5 and all((ROOT / "nbs" / link).is_file() for link in links)


def test_compare_ends_with_cross_play():
    without_a_kernel("compare", arms="mle", seeds=0, preset="smoke", jobs=0, tries=1, out_dir="report")
    assert {"report.md", "crossplay.md"} <= {path.name for path in Path("report").iterdir()}


def test_agents_goes_from_a_spreadsheet_to_a_scored_model_and_a_repeat_sends_nothing(bike_shop):
    (bike_shop / "schema.toml").unlink()
    with serving(lambda request: {"content": "Try Möwe 1."}) as server:
        given = {"model": "m", "base_url": server.url, "data": str(bike_shop), "dialogues": 2, "user": "impatient"}
        for out_dir in (None, "runs/agent"):
            _, html = without_a_kernel("agents", **given, temperature=0, parallel=2, out_dir=out_dir)
        (saved,) = Path("runs").glob("*/result.json")
        assert len(server.requests) == json.loads(saved.read_text())["requests"] and "Möwe 1" in html
        assert server.requests[0]["temperature"] == 0
        schema = bike_shop / "schema.toml"
        schema.write_text(schema.read_text().replace("[domains.bike", "[domains.cycle"))
        assert "Möwe 1" in without_a_kernel("agents", **given)[1] and Path("runs/agent-2/result.json").exists()
        assert "Möwe 1" in without_a_kernel("evaluate", **given, task="custom")[1]


def test_a_misspelt_parameter_fails_the_command():
    done = papermill("train", seeed=3)
    assert done.returncode != 0 and "Did you mean 'seed'?" in done.stderr and not Path("runs").exists()


@pytest.mark.parametrize(
    ("notebook", "parameters", "message"),
    [
        ("train", {"steps": -5}, "greater than 0"),
        (
            "train",
            {"device": f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"},
            "one of: auto, cpu",
        ),
        ("evaluate", {"noyse": 0.1}, "Did you mean 'noise'"),
        ("compare", {"seeds": 5}, "not a count"),
        ("compare", {"lr": "[1e-3, fast]"}, "Setting lr is 'fast'"),
    ],
)
def test_a_bad_parameter_fails_before_any_work(notebook, parameters, message):
    with pytest.raises(db.DialogbenchError, match=message):
        without_a_kernel(notebook, **parameters)
    assert not Path("runs").exists()
