"""Shared data, and the rule that nothing but a CUDA test may be skipped in CI."""

import csv
import gc
import gzip
import json
import multiprocessing
import os
import re
from functools import cache
from pathlib import Path

import pytest

from dialogbench.api.registry import FAMILIES

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("DIALOGBENCH_SHARED", ROOT.parent / "shared")).resolve()
gc.set_threshold(100_000, 20, 20)  # with torch and a few worlds in memory, a full collection takes half a second
collect_ignore_glob = [f"test_{family}_*.py" for family in ("tree", "teams") if family not in FAMILIES]


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"{path} is missing; set DIALOGBENCH_SHARED to the folder with data/ and oracles/")
    return path


@cache
def oracle(name):
    with gzip.open(shared(f"oracles/multiwoz/{name}.jsonl.gz")) as lines:
        return [json.loads(line) for line in lines]


def blocks(text):
    """Each fenced block's file, language and code. It has a file if the text before it ends with "as `NAME`:"."""
    return re.findall(r"(?:as\s`([^`]+)`:\n\n)?```(\w*)\n(.*?)```", text, re.DOTALL)


def manual(page, *marks):
    """For each mark, the one example on a page of the manual that holds it."""
    codes, found = [code for _, _, code in blocks((ROOT / "docs" / page).read_text("utf-8"))], []
    for mark in marks:
        (code,) = [code for code in codes if mark in code]
        found.append(code)
    return "\n\n".join(found)


def in_a_child(function, *arguments, **keywords):
    """A process that has been started. A fork skips ten seconds of imports, but CUDA cannot cross one."""
    import torch

    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    process = context.Process(target=function, args=arguments, kwargs=keywords)
    process.start()
    return process


@pytest.fixture(scope="session")
def multiwoz():
    return shared("data/multiwoz")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Default run folders are relative, so no test runs in the checkout."""
    monkeypatch.chdir(tmp_path)


def pytest_collection_modifyitems(items):
    """A family can be deleted. Its own files are then ignored, and so are the shared tests' cases that name it."""
    items[:] = [item for item in items if all({*mark.args} <= {*FAMILIES} for mark in item.iter_markers("family"))]


def of_family(family, *values):
    """A case of a shared test that needs a family."""
    return pytest.param(*values, marks=pytest.mark.family(family))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not item.get_closest_marker("cuda"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


BIKE_SCHEMA = """\
[domains.bike]
table = "bikes.csv"
name = "model"
search = ["kind", "size", "colour"]
request = ["price", "shop", "phone"]
book = { day = ["friday", "saturday"], hours = ["1", "2", "4"] }
"""
BIKES = [["model", "kind", "size", "colour", "price", "shop", "phone"]] + [
    [f"Möwe {i}", ("city", "cargo", "racing")[i % 3], ("26", "28")[i % 2], ("red", "grün")[i % 7 % 2], f"{9 + i}.50"]
    + [("Café Vélo", "Spokes, Ltd")[i % 5 % 2], f"0171{i:03}"]
    for i in range(20)
]


@pytest.fixture
def bike_shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "schema.toml").write_text(BIKE_SCHEMA)
    with (folder / "bikes.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(BIKES)
    return folder
