"""How often `served` fails a good dialogue, and how often it passes a lie."""

import copy
import gzip
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.acts.task.task import ActTask
from dialogbench.core.records import write_records
from dialogbench.runs.task import build_task
from scripts.reporting import MULTIWOZ, ROOT, SHARED, interval, table, write
from scripts.speakers import FAULTS, Honest, write_awkward_table

Record = dict[str, Any]
TRIALS = ROOT / "scripts" / "played"
CORPUS = MULTIWOZ | {"reader": "schema"}
GOOD, BAD = 200, 100


def records(path: Path) -> list[Record]:
    """Each has a `key`, the name of its `world`, and a `transcript`."""
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def scored(played: Sequence[Record], folder: Path) -> list[Record]:
    """The transcripts with today's verdicts, in order. A world of its own lies in `folder`."""
    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in {record["world"] for record in played}:
            world = {"town": {"task": "town"}, "multiwoz": CORPUS}.get(name, {"task": "custom", "data": folder / name})
            numbers = [number for number, record in enumerate(played) if record["world"] == name]
            write_records(path := Path(scratch) / "played.jsonl", [played[n]["transcript"] for n in numbers])
            verdicts |= dict(zip(numbers, db.score(path, **world).dialogues, strict=True))
    return [verdicts[number] for number in range(len(played))]


def with_lies(played: Sequence[Record], lies: Sequence[Record]) -> Iterator[Record]:
    """For each lie, its dialogue with the words of one reply replaced."""
    by_key = {record["key"]: record for record in played}
    for lie in lies:
        edited = copy.deepcopy(by_key[lie["key"]])
        turn = edited["transcript"]["turns"][lie["turn"]]
        assert lie["old"] in turn["sys_text"]
        turn["sys_text"] = turn["sys_text"].replace(lie["old"], lie["new"], 1)
        yield edited
