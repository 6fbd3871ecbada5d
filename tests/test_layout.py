"""The shape of the package."""

import ast
import graphlib
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, of_family

import dialogbench as db
from dialogbench.api.registry import FAMILIES

SHARED = ["core", "tables", "algos", "talk", "runs", "views"]
BUILDS_ON = {"text": ["acts"]}
MAY_IMPORT = {folder: SHARED[: i + 1] for i, folder in enumerate(SHARED)}
MAY_IMPORT |= {family: [*SHARED, *BUILDS_ON.get(family, ()), family] for family in FAMILIES}
MAY_IMPORT |= {"api": [*SHARED, "api"]}
UNKNOWN_TO = {
    "core": {"torch"},
    "tables": {"torch"},
    "algos": {"tables", "matplotlib", "pathlib"},
    "talk": {"torch"},
    "runs": {"ipywidgets", "matplotlib"},
}


def sources():
    """The source of every module of the layers, by its dotted name."""
    paths = (ROOT / "dialogbench").glob("*/**/[!_]*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text() for path in paths}


def imported(module, node):
    """The dotted names that one statement imports. Those from a package may be modules."""
    if isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
        names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
    else:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    return set(names)


def faults(modules):
    """Imports that point down the layers, that hide in a function, or that form a cycle."""
    graph = {}
    for module, source in modules.items():
        tree, layer = ast.parse(source), module.split(".")[1]
        names = {name for node in ast.walk(tree) for name in imported(module, node)}
        graph[module] = names & modules.keys()
        tops = {name.removeprefix("dialogbench.").split(".")[0] for name in names}
        if module == "dialogbench.core.late":  # it stands in for torch, which only the type checker sees it import
            tops.remove("torch")
        for top in sorted(tops & {*MAY_IMPORT.keys() - MAY_IMPORT[layer], *UNKNOWN_TO.get(layer, ())}):
            yield f"{module} imports {top}"
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        hidden = {name for function in functions for node in ast.walk(function) for name in imported(module, node)}
        if any(name.split(".")[0] == "dialogbench" for name in hidden):  # an optional extra may be imported late
            yield f"{module} imports inside a function"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {' '.join(sorted(set(error.args[1])))}"


def test_imports_point_only_up_the_layers_with_no_cycle_and_none_in_a_function():
    assert {path.name[3:] for path in ROOT.glob("nbs/[0-9][0-9]_*")} == set(MAY_IMPORT)
    assert len(sources()) > 150 and not list(faults(sources()))


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("from ..views.style import page", "dialogbench.runs.a imports views"),
        ("import dialogbench.service.task", "dialogbench.runs.a imports service"),
        ("def f():\n    from dialogbench.core import files", "dialogbench.runs.a imports inside a function"),
        ("from . import b", "a cycle: dialogbench.runs.a dialogbench.runs.b"),
    ],
)
def test_a_planted_import_is_caught(source, fault):
    assert list(faults({"dialogbench.runs.a": source, "dialogbench.runs.b": "from .a import f"})) == [fault]


def test_a_notebook_in_the_source_folder_trains_outside_it(tmp_path, monkeypatch):
    source = shutil.copytree(ROOT / "nbs/04_runs", tmp_path / "nbs/04_runs")
    before = sorted(source.iterdir())
    monkeypatch.chdir(source.parent)
    run = db.train("mle", preset="smoke", progress=False)
    assert run.path.parent == tmp_path / "runs" and db.compare("runs").path.parent == tmp_path / "runs"
    assert sorted(source.iterdir()) == before and list(db.explore().runs) == [run.path.name]
    mine = db.train("mle", preset="smoke", progress=False, run_dir="runs/mine", init=f"runs/{run.path.name}")
    assert mine.path == db.load("runs/mine").path == tmp_path / "runs/mine"
    assert list(db.explore("runs/mine").runs) == ["mine"]
    db.evaluate("runs/mine", dialogues=2, out_dir="runs/tested")
    assert len(db.score("runs/tested").dialogues) == 2 and not (source.parent / "runs").exists()


@pytest.mark.parametrize("family", [of_family("tree", "tree"), of_family("teams", "teams")])
def test_a_family_goes_with_its_folder_and_one_line(family):
    shutil.copytree(ROOT / "dialogbench", "dialogbench", ignore=shutil.ignore_patterns(family, "__pycache__"))
    registry = Path("dialogbench/api/registry.py")
    registry.write_text(registry.read_text().replace(f'    "{family}",\n', ""))
    for path in Path("dialogbench").glob("**/[!_]*.py"):
        assert not re.search(rf'(dialogbench\.|"){family}\.\w', path.read_text()), path
    code = (
        "import dialogbench, gymnasium; from dialogbench.core.registry import ALGORITHMS, PAGES, TASKS;"
        "print([table.data for table in (TASKS, ALGORITHMS, PAGES, dialogbench._PUBLIC)], list(gymnasium.registry))"
    )
    left = subprocess.check_output([sys.executable, "-c", code], text=True).lower()
    assert "acts.task" in left and f".{family}." not in left and f"/{family}" not in left


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, dialogbench; print(sorted({'torch', 'numba', 'matplotlib', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_is_documented():
    assert all(getattr(db, name).__doc__ for name in db.__all__)
