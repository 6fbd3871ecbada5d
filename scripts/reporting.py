"""What the reports share: where the data is, and tables that say where their figures came from.

`python -m scripts.reporting NAME [TAG ...]` runs `reports/NAME.ipynb` through papermill, and keeps the output in it.
Each measurement is a cell with a tag. Given tags, only those are measured again; the rest keep the output they have.
"""

import importlib.metadata
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
import papermill
from IPython.display import Markdown, display

import dialogbench as db

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("DIALOGBENCH_SHARED", ROOT.parent / "shared")).resolve()
RUNS = Path(os.environ.get("DIALOGBENCH_REPORT_RUNS", ROOT / "runs" / "reports"))
"""The reports' working directory. Finished runs in it are reused."""
SEEDS = (0, 1, 2)
TOWN: dict[str, Any] = {"task": "town"}
MULTIWOZ: dict[str, Any] = {"task": "multiwoz", "data": str(SHARED / "data/multiwoz")}
SGD: dict[str, Any] = {"task": "sgd", "data": str(SHARED / "data/sgd")}
CAMREST: dict[str, Any] = {"task": "custom", "data": str(SHARED / "data/unified/camrest")}


def _origin() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    machine = f"{os.cpu_count()} cores ({named[1] if named else platform.machine()})"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numpy", "numba"))
    return f"*Measured with dialogbench {db.__version__} on {machine}; Python {platform.python_version()}, {versions}.*"


def _written(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_written, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


def table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Show rows, with the version and the machine. A float gets three places, and a list is of seeds."""
    rows = list(rows)
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header, ["---"] * len(header), *([_written(row.get(name)) for name in header] for row in rows)]
    display(Markdown("\n".join("| " + " | ".join(line) + " |" for line in lines) + "\n\n" + _origin()))


def interval(summary: Mapping[str, Any], name: str = "success") -> str:
    """A figure with its 95% interval."""
    return "{:.3f} ({:.3f} to {:.3f})".format(summary[name], *summary[f"{name}_ci"])


def lead(ours: Sequence[Any], theirs: Sequence[Any], name: str = "success") -> str:
    """The difference in a figure between runs or evaluations on the same goals, with its 95% interval over goals."""
    first, second = (np.mean([[d[name] for d in each.dialogues] for each in side], 0) for side in (ours, theirs))
    gains = first - second
    return f"{gains.mean():+.3f} ± {1.96 * gains.std(ddof=1) / len(gains) ** 0.5:.3f}"


def _tags(cell: Any) -> set[str]:
    return set(cell.metadata.get("tags", ()))


def _is_result(output: Any) -> bool:
    """Widgets are progress bars. Streams hold progress too, and warnings that name this machine's folders."""
    return output.output_type != "stream" and "application/vnd.jupyter.widget-view+json" not in output.get("data", {})


def measure(name: str, tags: Sequence[str]) -> None:
    """Run a report's untagged cells, and the measurements with these tags or, with none, all."""
    path = ROOT / "reports" / f"{name}.ipynb"
    notebook = nbformat.read(path, 4)
    known = set().union(*map(_tags, notebook.cells))
    if unknown := set(tags) - known:
        raise SystemExit(f"{path.name} has no measurement {', '.join(unknown)}. It has: {', '.join(sorted(known))}.")
    notebook.cells = [cell for cell in notebook.cells if _tags(cell) <= set(tags or known)]
    RUNS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        nbformat.write(notebook, chosen := Path(folder, path.name))
        done = papermill.execute_notebook(chosen, None, cwd=RUNS, progress_bar=False)
    outputs = {cell.id: list(filter(_is_result, cell.outputs)) for cell in done.cells if _tags(cell)}
    notebook = nbformat.read(path, 4)  # it may have been edited meanwhile
    for cell in notebook.cells:
        if outputs.get(cell.id):  # a cell that could measure nothing keeps what it had
            cell.outputs = outputs[cell.id]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    measure(sys.argv[1], sys.argv[2:])
