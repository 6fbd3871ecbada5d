"""How often the chat's replies are right, and how fast they come."""

import json
import shutil
from pathlib import Path

import dialogbench as db
from scripts.reporting import SHARED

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
    source, wrong = SHARED / "cases/chat/customers", {}
    conversations = json.loads((source / "conversations.json").read_text(encoding="utf-8"))["conversations"]
    for schema, suffix in (("drafted", ""), ("edited", "_schema")):
        desks, wrong[schema] = {}, list[tuple[str, str]]()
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
