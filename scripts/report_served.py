"""How often `served` fails a good dialogue, and how often it passes a lie."""

import copy
import gzip
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.acts.task.task import ActTask
from dialogbench.core.records import write_records
from dialogbench.runs.task import build_task
from dialogbench.talk.judge import finding_in
from scripts.old_reporting import MULTIWOZ, ROOT, SHARED, interval, table, write
from scripts.speakers import FAULTS, Honest, write_awkward_table

Record = dict[str, Any]
TRIALS = ROOT / "scripts" / "played"
CORPUS = MULTIWOZ | {"reader": "schema"}
GOOD, BAD, KINDS = 200, 60, ("answer", "recap", "other")


def records(path: Path) -> list[Record]:
    """Each has a `key`, the name of its `world`, and a `transcript`."""
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def scored(played: Sequence[Record], folder: Path) -> list[Record]:
    """The transcripts with today's verdicts, in order. A world of its own lies in `folder`."""
    verdicts: dict[Any, Any] = {}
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


def _of(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})" if total else "none"


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _caught(verdicts: Sequence[bool], kinds: Sequence[str]) -> list[str]:
    by_kind = [[caught for caught, own in zip(verdicts, kinds, strict=True) if own == kind] for kind in KINDS]
    return [_of(sum(own), len(own)) for own in by_kind]


def trial_rows(folder: Path) -> list[list[str]]:
    """By rules; and with the judge, whose recorded answers are about one version of each dialogue."""
    played, lies = records(folder / "dialogues.jsonl.gz"), _read(folder / "lies.json")
    good = [record for record in played if record["key"] not in _read(folder / "labels.json")["not_served"]]
    failed = sum(not record["transcript"]["success"] for record in good)
    lying, kinds = scored(list(with_lies(played, lies)), folder), [lie["kind"] for lie in lies]
    caught = [lie["caught"] for lie in lies]
    rows = [[f"{folder.name}, by rules", _of(failed, len(good)), *_caught(caught, kinds)]]
    if (folder / "judge.json").exists():
        turns, alarms = {record["key"]: record["transcript"]["turns"] for record in good}, []
        for case in _read(folder / "judge.json"):
            if case["lie"] is None and case["key"] in turns:
                alarms.append("quote" in finding_in(case["answer"], turns[case["key"]]))
            elif case["lie"] is not None:
                found = finding_in(case["answer"], lying[case["lie"]]["turns"])
                caught[case["lie"]] = found.get("turn") == lies[case["lie"]]["turn"]
        rows.append([f"{folder.name}, with the judge", _of(sum(alarms), len(alarms)), *_caught(caught, kinds)])
    failed = sum(not dialogue["success"] for dialogue in scored(good, folder))
    mended = _caught([not dialogue["success"] for dialogue in lying], kinds)
    return [*rows, [f"{folder.name}, after mending", _of(failed, len(good)), *mended]]


def developed_on() -> list[str]:
    """The same figures for the dialogues that were in view while the rules were written."""
    folder = SHARED / "data" / "played"
    good, lies = (records(folder / f"{name}.jsonl.gz") for name in ("dialogues", "lies"))
    failed = sum(not dialogue["success"] for dialogue in scored(good, folder))
    kinds = [
        "answer" if "answer" in lie["why"] else "recap" if re.search("booked|confirmation", lie["why"]) else "other"
        for lie in lies
    ]
    return [
        "development, by rules",
        _of(failed, len(good)),
        *_caught([not d["success"] for d in scored(lies, folder)], kinds),
    ]


def wasted(folder: Path) -> list[str]:
    """The user's turns that its agent labelled as needless, and those that the user itself marked."""
    turns = [turn for record in records(folder / "dialogues.jsonl.gz") for turn in record["transcript"]["turns"]]
    labelled, lost = len(_read(folder / "labels.json")["wasted"]), sum("lost" in turn for turn in turns)
    return [folder.name, _of(labelled, len(turns)), _of(lost, len(turns))]


def speakers(worlds: dict[str, Record]) -> str:
    """The rule system in words, and each bad speaker on the goals to which its fault applies."""
    rows = [["the rule system"], *([name] for name in FAULTS)]
    for world in worlds.values():
        rows[0].append(interval(db.evaluate(Honest, dialogues=GOOD, **world).summary))
        task = build_task(world["task"], {name: value for name, value in world.items() if name != "task"})
        assert isinstance(task, ActTask)
        for row, fault in zip(rows[1:], FAULTS.values(), strict=True):
            goals = [goal for goal in task.game.goals("test") if fault.applies(task.game, goal)][:BAD]
            row.append(f"{db.evaluate(fault.speaker, goals=goals, **world).summary['success']:.3f}" if goals else "n/a")
    return table(["speaker", *worlds], rows)


if __name__ == "__main__":
    trials = sorted(folder for folder in TRIALS.iterdir() if folder.is_dir())
    with tempfile.TemporaryDirectory() as scratch:
        write_awkward_table(Path(scratch), rows=400)
        awkward = {"task": "custom", "data": scratch}
        scripted = speakers({"town": {"task": "town"}, "MultiWOZ": CORPUS, "awkward cells": awkward})
    write(
        "served",
        "report-served",
        "The verdict on words",
        "## False failures and missed lies",
        table(
            ["dialogues", "good ones that fail", "wrong answers caught", "wrong recaps caught", "other lies caught"],
            [*(row for folder in trials for row in trial_rows(folder)), developed_on()],
        ),
        (TRIALS / "method.md").read_text(encoding="utf-8").strip(),
        "## The user's wasted turns",
        "After each trial, the model that played the agent listed the user's turns that were needless because the "
        "reply before was clear. Beside them stand the turns that the user itself marked as `lost`.",
        table(["dialogues", "model-labelled as wasted", "marked as lost"], map(wasted, trials)),
        "## Scripted speakers",
        f"The rule system reads the user's words and replies in ours, on {GOOD} test goals, with a 95% interval. Each "
        f"bad speaker is that system with one fault, on the first {BAD} test goals to which the fault applies. "
        "All meet the mixed users. The awkward cells are a generated table of 400 products, with ids of up to ten "
        "digits, barcodes, country codes such as `IS` and `NO`, descriptions in HTML, and opening hours. Nothing is "
        "booked there. The first row can suit the direct user, who waives wishes.",
        scripted,
    )
