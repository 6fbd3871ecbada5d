"""Memory over a run of ten times the default length. For Linux."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.runs.plan import make_plan
from scripts.old_reporting import table, write


def megabytes(name: str) -> str:
    """`VmRSS` is this process's resident memory, and `VmHWM` its peak so far."""
    found = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return f"{int(found[0]) / 1024:.0f}"


if __name__ == "__main__":
    usual, rows = make_plan({}).learning.steps, list[list[str]]()

    def note(row: Mapping[str, Any], learner: object) -> None:
        if row["kind"] == "dev":
            rows.append([f"{row['step']:,}", megabytes("VmRSS"), megabytes("VmHWM"), f"{row['success']:.3f}"])

    with tempfile.TemporaryDirectory() as folder:
        db.train(steps=10 * usual, run_dir=folder, callbacks=note, device="cpu")
    write(
        "memory",
        "report-memory",
        "Memory over a long run",
        f"DQN in `town` under `grounded`, with seed 0 and ten times its {usual:,} steps. "
        "The whole process is measured at each "
        "dev evaluation, with the engine already compiled. The first checkpoint with a full replay is written just "
        "after the first row.",
        table(["steps", "resident MB", "peak MB so far", "dev success"], rows),
    )
