"""Scripted agents behind a server, and many dialogues at once."""

import json
import time
from typing import Any

import dialogbench as db
from scripts.endpoints import STYLES, RuleAgent, serving
from scripts.old_reporting import MULTIWOZ, interval, table, write

WORLDS: dict[str, dict[str, Any]] = {"town": {"task": "town"}, "MultiWOZ": MULTIWOZ}
GOALS, LATENCY = 200, 0.2


def _score(style: str, world: dict[str, Any], replies: str = "words") -> str:
    agent = RuleAgent(style, **world)
    with serving(agent) as server:
        return interval(
            db.evaluate(db.LLM("m", server.url, parallel=1, replies=replies), dialogues=GOALS, **world).summary
        )


def scripted() -> str:
    """The rule system in each of its styles."""
    rows = [[style, *(_score(style, world) for world in WORLDS.values())] for style in STYLES]
    rows.insert(2, ["typed acts", *(_score("held out", world, "acts") for world in WORLDS.values())])
    return table(["replies", *WORLDS], rows)


def concurrency() -> str:
    """Requests a second. One at a time they are bound by the latency, so fewer dialogues are enough."""
    rates = {}
    with serving(RuleAgent()) as server:
        db.evaluate(db.LLM("m", server.url), dialogues=256)
        answers = {json.dumps(request["messages"]): server.answer(request) for request in server.requests}
        server.answer, server.latency = lambda request: answers[json.dumps(request["messages"])], LATENCY
        for parallel, count in ((1, 8), (32, 256)):
            start = time.perf_counter()
            requests = db.evaluate(db.LLM("m", server.url, parallel=parallel), dialogues=count).summary["requests"]
            rates[parallel, count] = requests / (time.perf_counter() - start)
    rows = [[*key, f"{rate:.1f}", f"{rate / rates[1, 8]:.1f}"] for key, rate in rates.items()]
    return table(["at once", "dialogues", "requests a second", "times one at a time"], rows)


if __name__ == "__main__":
    write(
        "agents",
        "report-agents",
        "Language-model agents",
        "Replies in words are under `served`, and typed acts under `grounded`, with 95% intervals.",
        "## Scripted agents behind a server",
        "The rule system answers chat completions on loopback. It reads the user's words, searches and books through "
        f"the tools, and replies in model-written phrasings that are held out from training. The first {GOALS} test "
        "goals. [Another report](served.md) has bad speakers, and how fair the verdict on words is.",
        scripted(),
        "## Many at once",
        f"A server that answers after {LATENCY * 1000:.0f} ms, in the same process, with the town's test dialogues.",
        concurrency(),
    )
