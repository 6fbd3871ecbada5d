"""Run a notebook for the site. This is a module of its own because a notebook's shell replaces `__main__`."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from dialogbench.core.errors import require
from scripts.reporting import ROOT


def lasting_outputs(source: str, outputs: list[Any]) -> list[Any]:
    """What a page without a kernel can show of a cell's output."""
    kept = [output for output in outputs if output.get("name") != "stderr"]  # warnings name the builder's folders
    for output in kept:  # a widget falls back on its text
        output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    if "LiveCurves()" in source:  # this shell adds a plot each time, where a kernel would replace the last one
        replaced = [i for i, output in enumerate(kept) if output["output_type"] == "display_data"][:-1]
        kept = [output for i, output in enumerate(kept) if i not in replaced]
    return kept


def run_notebook(path: Path) -> None:
    """Fill in its output, in place. It runs in an empty folder, and nbdev's directives are taken out."""
    files, shell = require("execnb.nbio", "dev"), require("execnb.shell", "dev")
    notebook = files.read_nb(path)
    for cell in notebook.cells:
        cell.source = re.sub(r"^#\|.*\n?", "", cell.source, flags=re.MULTILINE)
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shell.CaptureShell().run_all(notebook, exc_stop=True)
        os.chdir(ROOT)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = lasting_outputs(cell.source, cell.outputs)
    files.write_nb(notebook, path)
