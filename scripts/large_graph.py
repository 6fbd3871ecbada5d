"""A graph ten times the size of English reimburse, to measure what size costs."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

OFFICES = ("Aalborg", "Bergamo", "Cork", "Dijon", "Evora", "Fulda", "Ghent", "Helsinki", "Izmir", "Jihlava")


def _copy(text: str, office: str) -> Any:
    """A file's JSON, with ids and variables of the office's own."""
    text = re.sub(r'"(\d+)"', rf'"{office}\1"', text)
    return json.loads(re.sub(r"\b(COUNTRY|CITY|TRIP_LENGTH|PRIVATE_EXTENSION)\b", rf"{office.upper()}_\1", text))


def _graph(text: str) -> dict[str, Any]:
    menu = {"raw_text": "Which office are you with?", "answers": [{"id": name, "raw_text": name} for name in OFFICES]}
    nodes = [{"id": "0", "type": "startNode"}, {"id": "menu", "type": "userResponseNode", "data": menu}]
    connections = [{"source": "0", "target": "menu"}]
    for office in OFFICES:
        copy = _copy(text, office)
        for node in copy["nodes"]:
            for question in node["data"].get("questions") or ():
                question["text"] = f"{office}: {question['text']}"
        nodes += [node for node in copy["nodes"] if node["type"] != "startNode"]
        from_menu = {"source": "menu", "sourceHandle": office}
        connections += [edge | from_menu if edge["source"] == f"{office}0" else edge for edge in copy["connections"]]
    return {"nodes": nodes, "connections": connections}


def write_large_graph(source: Path, folder: Path) -> Path:
    """Ten copies of the graph in `source`, one for each office, behind a new first question."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("train*", "test*"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    for split in ("train", "test"):
        graph, answers = ((source / f"{split}_{part}.json").read_text("utf-8") for part in ("graph", "answers"))
        paraphrases = {key: texts for office in OFFICES for key, texts in _copy(answers, office).items()}
        (folder / f"{split}_graph.json").write_text(json.dumps(_graph(graph)))
        (folder / f"{split}_answers.json").write_text(json.dumps(paraphrases))
    return folder
