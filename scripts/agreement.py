"""Random, damaged and noisy play, on which the engine's verdict must equal the string scorer's."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dialogbench.acts.data.world import Transcript
from dialogbench.acts.env.conversation import Conversation
from dialogbench.acts.env.game import Game
from dialogbench.acts.env.protocols import ActSettings
from dialogbench.acts.env.recording import System, play_goals
from dialogbench.acts.participants.tools import Tools
from dialogbench.acts.scoring.statements import FALSE
from dialogbench.core.errors import DialogbenchError
from dialogbench.core.interfaces import Array


def damaged(talk: Conversation, rng: random.Random) -> Iterator[list[str]]:
    """The rule system's reply with acts dropped, repeated, added or given other values."""
    added = rng.sample(talk.game.spec.action_names, rng.randrange(3) // 2)
    acts = talk.copy().system_moves("rule") + talk.worded(added)
    for intent, label, slot, value in acts + rng.sample(acts, rng.random() < 0.1):
        domain = talk.world.by_label.get(label)
        column = domain.columns.get(domain.by_label[slot].name) if domain and slot in domain.by_label else None
        if rng.random() < 0.12:
            other = f"{rng.randrange(40):08}" if slot == "Ref" else rng.choice(column or [value])
            value = rng.choice([other, other, value.upper(), "none", "?", "dontcare", "", "the moon"])
        if rng.random() < 0.03 and intent == "Inform":
            intent = rng.choice(["Select", "Recommend", "NoOffer"])
        if rng.random() > 0.05:
            yield [intent, label, slot, value]


def _searched(talk: Conversation, tools: Tools, rng: random.Random) -> list[list[str]]:
    """Search for what was heard, with slots dropped or changed. Returns what might be said of the result."""
    domain = talk.world.by_label.get(talk.topic)
    if domain is None:
        return []
    heard, search = talk.belief().get(domain.name, {}), {}
    for slot in domain.having("search"):
        if rng.random() < 0.1 and not (domain.size and slot.compare):
            search[slot.label] = rng.choice(["zzzz", *domain.columns.get(slot.name, slot.values)[:2]])
        elif slot.name in heard and rng.random() < 0.9:
            search[slot.label] = heard[slot.name]
    try:
        rows = tools.search(domain.label, search)
    except DialogbenchError:  # a damaged value was heard for a bound
        return []
    names = [row[domain.by_name[domain.entity].label] for row in rows[: rng.choice([2, 9])] if domain.entity]
    offers = [["Select", domain.label, domain.by_name[domain.entity].label, name] for name in names]
    count = ["Inform", domain.label, "Choice", str(len(rows))] if rows else ["NoOffer", domain.label, "none", "none"]
    return rng.choice([[], [count], offers])


def _babbler(acts: float) -> Callable[[Array, Array], Array]:
    rng = np.random.default_rng(0)
    return lambda obs, mask: mask & (rng.random(mask.shape) < acts / mask.sum(1, keepdims=True))


def _played(game: Game, clear: ActSettings, count: int) -> Iterator[tuple[Any, Transcript]]:
    """Half with a clear channel, half with noise, mixed users and no mask. Of each, half are damaged."""
    rng, goals = random.Random(0), game.goals("train")
    systems: list[System] = ["random", _babbler(3), _babbler(12), "rule", "guesser"]
    for settings in (clear, clear.model_copy(update={"noise": 0.3, "user": "mixed", "mask": False})):
        for seed, system in enumerate(systems):
            some = rng.sample(goals, count // 20)
            yield from zip(*play_goals(game, settings, system, some, len(some), seed, len(some)), strict=True)
        for episode in range(count // 4):
            talk = Conversation(game, settings, rng.choice(goals), episode)
            talk.user_moves()
            while not talk.ended:
                tools = talk.tools()
                found = _searched(talk, tools, rng) if rng.random() < 0.15 else []
                talk.system_says([*damaged(talk, rng), *found])
                talk.user_moves()
            yield talk.state.outcome, talk.transcript()


def disagreements(game: Game, settings: ActSettings, count: int) -> tuple[list[Transcript], int]:
    """Of `count` dialogues under an audited protocol: those that the two judge differently, and how many succeed."""
    differing, successes, names = [], 0, ("success", "lenient_success", "tp", "fp", "fn")
    for outcome, dialogue in _played(game, settings, count):
        lied = any(reason["cause"] == FALSE for reason in dialogue["reasons"])
        if any(outcome[name] != dialogue[name] for name in names) or bool(outcome["false"]) != lied:
            differing.append(dialogue)
        successes += dialogue["success"]
    return differing, successes
