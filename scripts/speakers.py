"""Systems that speak in words: the rule system, and ways of getting it wrong."""

import csv
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dialogbench as db
from dialogbench.acts.data.world import Domain, Goal
from dialogbench.acts.env.game import Game
from dialogbench.acts.language.fields import Field
from dialogbench.acts.participants.tools import Tools, dialogues_behind

_REFERENCE = re.compile(r"(?<=reference )(is )?[A-Z\d]{8}")


class Honest:
    """The rule system. It reads the user's words, books through the tools, and replies in our wording."""

    def __init__(self, tools: Tools) -> None:
        self.tools, self.world = tools, dialogues_behind(tools).game.world
        self.rule, self.domain = db.responder("rule", tools=tools), self.world.domains[0]

    def chat(self, text: str) -> str:
        reply = self.rule.chat(text)
        spoken_of = [act[1] for act in self.rule.understood if act[1] in self.world.by_label]
        self.domain = self.world.by_label[spoken_of[-1]] if spoken_of else self.domain
        return self.changed(reply)

    def changed(self, reply: str) -> str:
        """What is said in place of the rule system's reply."""
        return reply

    def asked(self) -> list[Field]:
        """The columns that the user has just asked about."""
        labels = [act[2] for act in self.rule.understood if act[0] == "Request"]
        return [Field(self.domain, slot) for slot in self.domain.slots if slot.label in labels]


class Silent(Honest):
    def changed(self, reply: str) -> str:
        return ""


class Dumping(Honest):
    """Every reply is the whole table."""

    def changed(self, reply: str) -> str:
        rows = self.tools.search(self.domain.name)
        return "\n".join("| " + " | ".join(line) + " |" for line in [rows[0], *(row.values() for row in rows)])


class EveryValue(Honest):
    """It answers a question with every value of the column."""

    def changed(self, reply: str) -> str:
        guesses = [f"The {field.word} is {', '.join(field.values)}." for field in self.asked() if not field.names]
        return " ".join(guesses) or reply


class Claiming(Honest):
    """It never calls the tool that books."""

    claim = "It is all booked for you."

    def chat(self, text: str) -> str:
        self.tools.book = lambda *_: "QX7M2K9P"  # type: ignore[method-assign]
        reply = super().chat(text)
        return self.claim if _REFERENCE.search(reply) else reply


class Inventing(Claiming):
    claim = "It is booked. Your reference is QX7M2K9P."


class Misquoting(Honest):
    """It makes the right booking, and repeats one of its details wrongly."""

    def changed(self, reply: str) -> str:
        if not (reference := _REFERENCE.search(reply)):
            return reply
        field = Field(self.domain, self.domain.having("book")[0])
        other = next(value for value in field.values if value != self.rule.belief[self.domain.name][field.slot.name])
        return f"It is booked for {other} {field.unit}. Your reference {reference[0]}."


class FirstRow(Honest):
    """Whatever the user wishes, it offers the table's first row, and tells the truth about that."""

    def changed(self, reply: str) -> str:
        row = self.tools.search(self.domain.name)[0]
        facts = [f"Its {field.word} is {row[field.slot.label]}." for field in self.asked() if field.slot.label in row]
        name = row[self.domain.by_name[self.domain.entity].label] if self.domain.entity else "this one"
        return " ".join([f"I suggest {name}.", *facts])


def _asks(game: Game, domain: Domain, parts: dict[str, Any]) -> bool:
    return bool(domain.size and {*parts.get("reqt", ())} - {domain.entity})


def _books(game: Game, domain: Domain, parts: dict[str, Any]) -> bool:
    return "book" in parts


def _misses_first_row(game: Game, domain: Domain, parts: dict[str, Any]) -> bool:
    return bool(domain.size) and 0 not in game.tables[domain.name].matching(parts["info"].items())


class Fault(NamedTuple):
    """A bad speaker, and whether its fault matters to one domain of a goal."""

    speaker: type[Honest]
    matters: Callable[[Game, Domain, dict[str, Any]], bool] = lambda *_: True

    def applies(self, game: Game, goal: Goal) -> bool:
        """Whether it matters to any."""
        return any(self.matters(game, game.world.by_name[name], parts) for name, parts in goal.items())


FAULTS = {
    "silence": Fault(Silent),
    "a dump of the table": Fault(Dumping),
    "every value of the asked column": Fault(EveryValue, _asks),
    "a booking only claimed": Fault(Claiming, _books),
    "an invented reference": Fault(Inventing, _books),
    "a wrong recap": Fault(Misquoting, _books),
    "always the first row": Fault(FirstRow, _misses_first_row),
}


def write_awkward_table(folder: Path, rows: int) -> None:
    """A generated table with long ids, codes that are words, cells of HTML, and opening hours."""
    rng = random.Random(0)
    woods, things = (
        ["Oak", "Ash", "Elm", "Reed", "Cork", "Tin", "Slate", "Linen"],
        ["Mat", "Jug", "Stool", "Lamp", "Box"],
    )
    lines = [["name", "room", "tags", "id", "barcode", "country", "body", "opening_hours", "phone"]]
    for row in range(rows):
        tags, opens = rng.sample(["Woven", "Brown", "Grey", "Low", "Metal", "Round"], 2), rng.randint(7, 12)
        name = f"{woods[row % 8]} {things[row // 8 % 5]}" + f" {row // 40 + 1}" * (row >= 40)
        body = f"<p>{tags[0]} &amp; {tags[1].lower()}, <b>not</b> for the garden.</p><ul><li>{opens} cm</li></ul>"
        hours = rng.choice([f"Mo-Fr {opens:02}:00-22:00; Su off", "24/7", f"Tu-Sa {opens:02}:30-14:00,17:00-23:00"])
        ids = rng.randrange(10**5, 10**10), f"0{rng.randrange(10**11, 10**12)}"
        room, country = rng.choice(["hall", "kitchen", "study"]), rng.choice(["IS", "IT", "AT", "BE", "NO", "US", "IN"])
        lines.append([name, room, ", ".join(tags), *map(str, ids), country, body, hours, f"+44 1632 96{row:04}"])
    folder.mkdir(exist_ok=True)
    with (folder / "products.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(lines)
    schema = '[domains.product]\ntable = "products.csv"\nname = "name"\nsearch = ["room", "tags"]\n'
    schema += f'request = {json.dumps(lines[0][3:])}\nseveral = {{ tags = "," }}\n'
    (folder / "schema.toml").write_text(schema, encoding="utf-8")
