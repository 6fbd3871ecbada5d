"""The shape of the package."""

import ast
import runpy
import subprocess
import sys

from conftest import ROOT

import dialogbench as db
from scripts import report_index

LAYERS = ["core", "data", "envs", "nets", "algos", "runs", "tasks", "studies", "views"]
UNKNOWN_TO = {
    "core": {"torch"},
    "data": {"torch"},
    "envs": {"torch"},
    "nets": {"envs", "data"},
    "algos": {"envs", "data", "matplotlib", "pathlib"},
    "runs": {"ipywidgets", "matplotlib"},
    "tasks": {"ipywidgets", "matplotlib"},
    "studies": {"ipywidgets", "matplotlib"},
}


def imports(path):
    """The layers and the outside packages that a module imports."""
    package = path.relative_to(ROOT / "dialogbench").parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            inside = [*package[: len(package) - node.level + 1]] if node.level else []
            names = [[*inside, *(node.module or "").split(".")]]
        else:
            names = [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (parts[1] if parts[0] == "dialogbench" and parts[1:] else parts[0] for parts in names)


def test_imports_point_only_up_the_layers():
    assert {path.name for path in (ROOT / "nbs").iterdir() if any(path.glob("0*.ipynb"))} == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        found = {name for path in (ROOT / "dialogbench" / layer).rglob("*.py") for name in imports(path)}
        found -= {"tasks"} if layer == "runs" else set()  # a run still finds its task in the registry
        assert not found & {*LAYERS[rank + 1 :], *UNKNOWN_TO.get(layer, ())}, layer
        assert layer == "nets" or "core" in found


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, dialogbench; print(sorted({'torch', 'numba', 'matplotlib', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_is_documented():
    assert all(getattr(db, name).__doc__ for name in db.__all__)


def test_the_settings_page_is_current(capsys):
    runpy.run_module("scripts.settings_page", run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/settings.md").read_text(), "run: make docs"


def test_the_index_of_reports_is_current():
    assert report_index.page() == (ROOT / "reports/README.md").read_text(), "run: make report-index"
