"""Small dialogue graphs, written as `id: (type, text, {label: target} or target, questions)`."""

import json

TYPES = {"?": "userResponseNode", "i": "infoNode", "v": "userInputNode", "if": "logicNode", "=": "variableUpdateNode"}
TRIP = {
    "menu": ("?", "Which topic?", {"Money": "days", "Forms": "forms", "Papers": "forms"}),
    "days": ("v", "How long?", {"{{DAYS=NUMBER}}": "test"}),
    "test": ("if", "{{DAYS", {"== DEFAULT}}": "short", ">= 10}}": "long"}),
    "short": ("i", "You get {{ DAYS * 2 }}.", "more"),
    "long": ("i", "Long trips pay less.", "more", ["What do long trips pay?"]),
    "forms": ("i", "The forms are online.", "more"),
    "more": ("?", "More?", {"Yes": "menu", "No": "bye"}),
    "bye": ("?", "Goodbye.", None),
}
"""Its one goal has one path: menu, days, test, long."""


def write_graph(folder, nodes):
    records, connections = [{"id": "0", "type": "startNode"}], [{"source": "0", "target": next(iter(nodes))}]
    for name, (kind, text, exits, *questions) in nodes.items():
        labelled = exits if isinstance(exits, dict) else {}
        data = {"raw_text": text, "answers": [{"id": f"{name}.{i}", "raw_text": a} for i, a in enumerate(labelled)]}
        data["questions"] = [{"text": question} for group in questions for question in group]
        records.append({"id": name, "type": TYPES[kind], "data": data})
        handles = {f"{name}.{i}": target for i, target in enumerate(labelled.values())} or {name: exits}
        connections += [
            {"source": name, "sourceHandle": h, "target": target} for h, target in handles.items() if target
        ]
    folder.mkdir(exist_ok=True)
    (folder / "train_graph.json").write_text(json.dumps({"nodes": records, "connections": connections}))
    return folder
