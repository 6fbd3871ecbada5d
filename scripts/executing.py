"""Run a notebook for the site. This is a module of its own because a notebook's shell replaces `__main__`."""

import os
import re
import tempfile
from pathlib import Path

from dialogbench.core.errors import require
from scripts.reporting import ROOT

NOT_RUN = ("compare", "explore", "index")
"""These are mostly widgets, which need a kernel, or they train for minutes."""


def run_notebook(path: Path) -> None:
    """Fill in its output, in place. It runs in an empty folder, and nbdev's directives are taken out."""
    files, shell = require("execnb.nbio", "dev"), require("execnb.shell", "dev")
    notebook = files.read_nb(path)
    for cell in notebook.cells:
        cell.source = re.sub(r"^#\|.*\n?", "", cell.source, flags=re.MULTILINE)
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]
    if path.parent.name != "nbs" or path.stem not in NOT_RUN:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            shell.CaptureShell().run_all(notebook, exc_stop=True)
            os.chdir(ROOT)
    for cell in notebook.cells:  # progress bars and warnings would only name this machine's folders
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    files.write_nb(notebook, path)
