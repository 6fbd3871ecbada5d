"""How often the chat's replies are right, and how fast they come."""

import json
import random
import re
import shutil
import time
from collections import Counter
from pathlib import Path

import dialogbench as db
from scripts.old_reporting import ROOT, RUNS, SHARED, table, write
from scripts.report_own_domain import write_shop

FRESH = ROOT / "reports/chat"
REFERENCE = r"\b[BCDFGHKM][BCDFGHKMPRT23479]{7}\b"

EXPECTED = {
    "m1": ["without peanuts|Chickpea Curry|!Pad Thai|!Satay", "^Yes.|peanuts, egg, soya",
           "without peanuts|!Pad Thai", "Goodbye"],
    "m2": ["Margherita Pizza|!Fish", "10.95", "Lemon Sorbet|!Brownie"],
    "m3": ["Walnut Brownie|Lemon Sorbet|Sticky Toffee", "^Lemon Sorbet|4.75", "^Yes. Lemon Sorbet"],
    "m4": ["^Beef Burger|lower price", "^Fish and Chips|lower number of calories"],
    "m5": ["^Yes.|Chickpea Curry", "medium", "allergens are none", "welcome"],
    "m6": ["Tomato Soup|!Calamari", "I suggest Walnut Brownie", "6.50"],
    "m7": ["^Hello", "no information|!suggest", "no information on “sushi”|!suggest", "24.00"],
    "m8": ["without gluten|!Burger|!Pizza", "I suggest Lamb Vindaloo|!Steak|!Risotto", "basmati|mustard"],
    "c1": ["I suggest Rose Cottage|!Harbour", "120", "Shall I book Rose Cottage (day friday; nights 3)?", "!reference"],
    "c2": ["I suggest Bramble Lodge|2 matches", "^Yes. Bramble Lodge", "I suggest Orchard End"],
    "c3": ["Smugglers Rest|!Driftwood", "^No.|2027-06-30", "01632 960109"],
    "c4": ["Shall I book Puffin Nook (day saturday; nights 2)?",
           "Shall I book Puffin Nook (day saturday; nights 3)?", "no booking"],
    "c5": ["Padstow|240", "240|!Shall", "All right|!Shall"],
    "c6": ["Mill House", "320", "I suggest Bramble Lodge", "^No. Bramble Lodge"],
    "c7": ["can't cancel|01632 960105", "no information", "01632 960105"],
    "c8": ["sleeps 6", "^No.", "^Yes. Seagull Loft", "no information on “wifi”"],
}  # fmt: skip
"""What each reply in the 16 conversations about a menu and some cottages must hold. These labels are model-written."""


def misses(reply: str, expected: str) -> list[str]:
    """The parts of `expected`, between bars, that a reply fails. `^` marks its start, and `!` what it must not hold."""

    def holds(part: str) -> bool:
        if part.startswith("!"):
            return part[1:] not in reply
        return reply.startswith(part[1:]) if part.startswith("^") else part in reply

    return [part for part in map(str.strip, expected.split("|")) if not holds(part)]


def shared_customers(system: str, scratch: Path) -> dict[str, list[tuple[str, str]]]:
    """The turns that go wrong, under drafted schemas and edited ones. A draft takes no bookings, and must say so."""
    source, wrong = SHARED / "cases/chat/customers", dict[str, list[tuple[str, str]]]()
    conversations = json.loads((source / "conversations.json").read_text(encoding="utf-8"))["conversations"]
    for schema, suffix in (("drafted", ""), ("edited", "_schema")):
        desks, wrong[schema] = {}, []
        for world in ("menu", "cottages"):
            folder = scratch / (world + suffix)
            folder.mkdir(parents=True, exist_ok=True)
            for path in (source / folder.name).iterdir():
                shutil.copyfile(path, folder / path.name)
            db.draft_schema(folder)
            desks[world] = db.responder(system, "custom", data=folder)
        for conversation in conversations:
            desk, key = desks[conversation["world"]], conversation["id"][:2]
            desk.reset()
            for turn, expected in zip(conversation["turns"], EXPECTED[key], strict=True):
                if schema == "drafted" and (expected.startswith("Shall") or expected == "no booking"):
                    expected = "I can't"
                if misses(reply := desk.chat(turn["user"]), expected):
                    wrong[schema].append((turn["user"], reply))
    return wrong


def fresh_customers() -> list[str]:
    """The stored verdicts, and how many of the replies that they judge the chat would no longer give."""
    conversations = json.loads((FRESH / "conversations.json").read_text(encoding="utf-8"))
    rows, changed = [], Counter[str]()
    for world, own in conversations.items():
        desk = db.responder("pretrained", "custom", data=FRESH / world)
        verdicts = [[turn["verdict"].partition(":")[0] for turn in turns] for turns in own]
        for turns, judged in zip(own, verdicts, strict=True):
            desk.reset()
            for turn, verdict in zip(turns, judged, strict=True):
                now, then = (re.sub(REFERENCE, "", reply) for reply in (desk.chat(turn["user"]), turn["reply"]))
                changed[verdict] += now != then
        counts = Counter(verdict for judged in verdicts for verdict in judged)
        whole = sum(set(judged) == {"right"} for judged in verdicts)
        rows.append((world, [len(own), whole, counts.total(), counts["right"], counts["wrong"], counts["false"]]))
    rows.append(("both", [sum(column) for column in zip(*(counts for _, counts in rows), strict=True)]))
    header = ["table", "conversations", "wholly right", "replies", "right", "wrong", "false", "share right"]
    return [
        "## Fresh customers",
        "A language model that had seen no code and none of our phrases invented two tables, typed to `pretrained` as "
        "customers do, and judged each reply against the table. So all of this is model-written and model-labelled, by "
        "one model in one sitting. A reply is *right* if it gives what was asked for, or says truly that it cannot. It "
        "is *wrong* if it misses the point but states nothing untrue, and *false* if it states something untrue, gives "
        "the wrong yes or no, offers what was to be avoided, or books unasked. The rules had been tuned on other "
        "tables and conversations of this kind. [The conversations](chat/conversations.json) have each verdict.",
        table(header, [[world, *counts, f"{counts[3] / counts[2]:.3f}"] for world, counts in rows]),
        f"The figures are of the chat as it was judged. Faults that it showed have been mended since, so today it "
        f"replies otherwise to {changed['false']} of the false, {changed['wrong']} of the wrong and "
        f"{changed['right']} of the right. Those replies have not been judged afresh.",
    ]


def known_customers() -> list[str]:
    """With both systems, and both kinds of schema."""
    turns = sum(map(len, EXPECTED.values()))
    wrong = {system: shared_customers(system, RUNS / "chat") for system in ("pretrained", "rule")}
    rows = [[f"`{system}`", *(f"{turns - len(own)} of {turns}" for own in by.values())] for system, by in wrong.items()]
    return [
        "## Conversations that the rules were written for",
        "16 model-written conversations about a menu and some cottages. A reply is right if it holds the facts that "
        "`scripts/report_chat.py` lists for it, and a summary counts as the right reply to a wish to book. The rules "
        "were written with these in view, so this shows only that known faults stay mended.",
        table(["system", "right, with drafted schemas", "right, with edited schemas"], rows),
    ]


def speed() -> list[str]:
    """Of `pretrained`, on 100,000 rows."""
    folder, rng, times = write_shop(RUNS / "large-shop", 100_000), random.Random(0), []
    db.evaluate("pretrained", "custom", data=folder, dialogues=2)  # compiles the engine
    desk = db.responder("pretrained", "custom", data=folder)
    for _ in range(20):
        desk.reset()
        colour, number = rng.choice(["red", "green", "blakc"]), rng.randrange(100_000)
        texts = [f"a large {colour} cargo bike", "how do I ring them?", "another one", "anything cheaper?"]
        texts += ["what colours do you have?", "the cheapest blue or pink one, not small", f"is model {number} red?"]
        for text in (*texts, f"which is cheaper, model 5 or model {number}?", "book it for two hours on friday", "yes"):
            start = time.process_time()
            desk.chat(text)
            times.append(time.process_time() - start)
    first, *later = times
    rows = [["the first, which indexes the table", f"{first:.1f} s"]]
    rows.append([f"the slowest of the next {len(later)}", f"{1000 * max(later):.0f} ms"])
    return [
        "## Speed",
        "Replies about 100,000 named rows, in processor time on one core, once the engine has been compiled.",
        table(["reply", "measured"], rows),
    ]


if __name__ == "__main__":
    write("chat", "report-chat", "The chat", *fresh_customers(), *known_customers(), *speed())
