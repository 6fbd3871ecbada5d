"""The reader of systems' replies, on replies that people and a large model really wrote."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dialogbench.acts.data.world import BOOKING, Transcript
from dialogbench.acts.env.game import Game
from dialogbench.acts.participants.channel import Acts, topic_after
from dialogbench.acts.scoring.facts import TELLING, Facts
from dialogbench.acts.scoring.statements import FALSE, Audit
from dialogbench.acts.task.channels import reply_reader_of
from dialogbench.acts.task.task import ActTask
from dialogbench.acts.task.word_transcripts import in_acts
from dialogbench.tables.values import fold


def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


class Held(NamedTuple):
    """A value of a venue that was taken, which some reply of its dialogue holds."""

    slot: str
    value: str
    is_found: bool
    reply: str


def venue_values(task: ActTask, path: Path) -> Iterator[Held]:
    """For AutoTOD's dialogues. A reply holds a value if it does so ignoring letter case, spaces and punctuation."""
    with gzip.open(path) as lines:
        records = [json.loads(line) for line in lines]
    for record in (record for record in records if record.get("eval_results")):
        spoken = record["run_result"]["dialog_pred"]
        moves = zip(["", *(turn["agent"] for turn in spoken)], [*(turn["user"] for turn in spoken), ""], strict=True)
        turns = in_acts(task.channels, {"turns": [{"sys": system, "usr": user} for system, user in moves]})["turns"]
        for name, result in record["eval_results"].items():
            venue, domain = (result.get("inform") or {}).get("venue_info") or {}, task.game.world.by_name[name]
            for slot in ("name", "phone", "postcode") if isinstance(venue, dict) else ():
                value = _bare(str(venue.get(slot) or ""))
                if holding := [turn for turn in turns if value and value in _bare(turn["sys_text"])]:
                    told = {
                        _bare(a[3])
                        for t in holding
                        for a in t["sys"]
                        if a[1:3] == [domain.label, domain.by_name[slot].label]
                    }
                    yield Held(slot, venue[slot], any(value in each for each in told), holding[0]["sys_text"])


class Read(NamedTuple):
    """One of the corpus's replies."""

    text: str
    labelled: Acts
    acts: Acts
    accusations: list[str]
    """What the scorer finds false in the reader's acts, where it finds nothing of the kind in the labelled ones."""
    topic: str


def _falsehoods(game: Game, dialogue: Transcript, number: int, acts: Acts) -> dict[tuple[str, Any], str]:
    turns = [*dialogue["turns"][:number], {"sys": acts, "usr": []}]
    faults = Audit(game, {"goal": {}, "turns": turns}, Facts()).faults
    return {(f.domain, f.slot): f.text for f in faults if f.cause == FALSE and f.turn == number}


def _is_about_booking(acts: Acts) -> set[str]:
    return {
        "NoBook" if a[0] == "NoBook" else "Book"
        for a in acts
        if a[0] in ("Book", "OfferBooked", "NoBook") or a[2] == "Ref"
    }


def human_replies(game: Game, dialogues: Sequence[Transcript]) -> Iterator[Read]:
    """Each reply is read after the labelled turns before it.

    The corpus keeps no log of tools, so a booking or a refusal is taken to be true if the labels have one too.
    """
    reader = reply_reader_of(game.world)
    for dialogue in dialogues:
        topic, turns = "", dialogue["turns"]
        for number, turn in enumerate(turns[1:], 1):
            topic = topic_after(topic, turns[number - 1]["usr"])
            acts, labelled = (
                reader.read(turn["sys_text"], turns[:number]),
                [a for a in turn["sys"] if game.layout.knows(a)],
            )
            ours, theirs = ([a for a in each if not _is_about_booking([a])] for each in (acts, labelled))
            false = _falsehoods(game, dialogue, number, ours) if ours else {}
            known = _falsehoods(game, dialogue, number, theirs) if false else {}
            accusations = [text for key, text in false.items() if key not in known]
            accusations += [
                f"{kind} is not labelled" for kind in _is_about_booking(acts) - _is_about_booking(turn["sys"])
            ]
            yield Read(turn["sys_text"], turn["sys"], acts, accusations, topic)


def _keys(acts: Acts, topic: str, merged: bool) -> set[tuple[str, ...]]:
    """`merged` keeps only what the user acts on and the scorer judges, and makes one of the intents that tell."""
    if not merged:
        return {(*act[:3], fold(act[3])) for act in acts}
    kept = [act for act in acts if act[2] != "none" or act[0] in ("NoOffer", "NoBook")]
    return {("tell" if i in TELLING else i, topic if d == BOOKING else d, s, fold(v)) for i, d, s, v in kept}


def precision_recall_f1(replies: Sequence[Read], merged: bool) -> list[float]:
    """Over acts, which count if all four parts are the label's."""
    counts = Counter[str]()
    for reply in replies:
        ours, theirs = (_keys(acts, reply.topic, merged) for acts in (reply.acts, reply.labelled))
        counts.update(right=len(ours & theirs), ours=len(ours), theirs=len(theirs))
    right = counts["right"]
    return [right / counts["ours"], right / counts["theirs"], 2 * right / (counts["ours"] + counts["theirs"])]
