"""Scripted agents behind a server, the reader on real replies, and many dialogues at once."""

import json
import time
from collections import Counter
from typing import Any

import dialogbench as db
from dialogbench.acts.task.task import ActTask
from dialogbench.runs.task import build_task
from scripts.endpoints import APPLIES_TO, STYLES, RuleAgent, applies, serving
from scripts.reading_replies import human_replies, precision_recall_f1, venue_values
from scripts.reporting import MULTIWOZ, SHARED, interval, table, write

WORLDS: dict[str, dict[str, Any]] = {"town": {"task": "town"}, "MultiWOZ": MULTIWOZ}
GOOD, BAD, LATENCY = 200, 40, 0.2


def _score(style: str, world: dict[str, Any], replies: str = "words") -> str:
    goals = [dialogue["goal"] for dialogue in db.evaluate("rule", dialogues=GOOD, **world).dialogues]
    agent = RuleAgent(style, **world)
    if style in APPLIES_TO:
        goals = [goal for goal in goals if applies(style, goal, agent.game.world)][:BAD]
    with serving(agent) as server:
        return interval(db.evaluate(db.LLM("m", server.url, parallel=1, replies=replies), goals=goals, **world).summary)


def scripted() -> str:
    """The rule system in each of its styles."""
    rows = [[style, *(_score(style, world) for world in WORLDS.values())] for style in STYLES]
    rows.insert(2, ["typed acts", *(_score("held out", world, "acts") for world in WORLDS.values())])
    return table(["replies", *WORLDS], rows)


def reader() -> list[str]:
    """On a large model's replies, and on people's."""
    task = build_task("multiwoz", {"data": MULTIWOZ["data"]})
    assert isinstance(task, ActTask) and task.game.world.spoken
    held = list(venue_values(task, SHARED / "data/llm_dialogues/autotod-0613-first50.jsonl.gz"))
    there, found = Counter(each.slot for each in held), Counter(each.slot for each in held if each.is_found)
    venues = [[slot, there[slot], found[slot]] for slot in there]
    venues.append(["all", len(held), f"{found.total()} ({found.total() / len(held):.1%})"])
    replies = list(human_replies(task.game, task.game.world.spoken("test")))
    kinds = {"every labelled act": False, "facts, questions and refusals": True}
    scores = [[name, *(f"{x:.3f}" for x in precision_recall_f1(replies, merged))] for name, merged in kinds.items()]
    accused = sum(bool(reply.accusations) for reply in replies)
    return [
        "## The reader on real replies",
        "### A large model's",
        "The first 50 dialogues of gpt-3.5-turbo-0613 that AutoTOD (Xu et al. 2024) published for MultiWOZ. The venue "
        "that each user took is model-labelled there. A reply holds a value if it does so ignoring case, spaces and "
        "punctuation. The reader was developed with these dialogues in view.",
        table(["value", "held by a reply", "found"], venues),
        "### People's",
        f"The {len(replies):,} system turns of MultiWOZ's test split, against the corpus's labels. The reader was "
        "tuned on the dev split, and learns nothing from labels. It gives values as the table spells them and skips "
        "remarks about many rows, where the labels keep the speaker's spelling and both. The second row makes one "
        "intent of those that tell a fact, and leaves courtesies out.",
        table(["acts", "precision", "recall", "F1"], scores),
        f"In {accused} replies ({accused / len(replies):.2%}) the scorer finds a falsehood in the reader's acts where "
        "it finds none of that slot in the labelled ones, or the reader finds a booking or a refusal that is not "
        "labelled. Some of those are people's own mistakes, so this bounds from above how often a true statement is "
        "called false.",
    ]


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
        "All under `grounded`, with 95% intervals.",
        "## Scripted agents behind a server",
        "The rule system answers chat completions on loopback. It reads the user's words, searches and books through "
        f"the tools, and replies in model-written phrasings that are held out from training. The first {GOOD} test "
        f"goals for the first three rows; for each bad agent, the first {BAD} of them to which its fault applies.",
        scripted(),
        *reader(),
        "## Many at once",
        f"A server that answers after {LATENCY * 1000:.0f} ms, in the same process, with the town's test dialogues.",
        concurrency(),
    )
