"""Systems that speak in words: the rule system, and ways of getting it wrong."""

import re
from collections.abc import Callable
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
