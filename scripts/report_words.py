"""How well people's words are read, what systems score through the channels, and how fast it all is."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.acts.data.world import World
from dialogbench.acts.env.protocols import ActSettings
from dialogbench.acts.language.agreement import Judged, agreement, judged
from dialogbench.acts.language.corpus_reader import CorpusReader
from dialogbench.acts.language.reader import SchemaReader
from dialogbench.acts.task.channels import reader_of
from dialogbench.acts.task.worlds import load_game
from scripts.old_reporting import MULTIWOZ, RUNS, SEEDS, SHARED, by_seed, interval, table, write
from scripts.report_own_domain import write_shop

CORPORA = {
    "MultiWOZ": ("multiwoz", SHARED / "data/multiwoz", ("corpus", "schema")),
    "CamRest": ("custom", SHARED / "data/unified/camrest", ("corpus", "schema")),
    "SGD": ("sgd", SHARED / "data/sgd", ("corpus", "schema")),
}
TRAINING: dict[str, Any] = {"init": "pretrained", "preset": "noisy", "clone_steps": 0, "lr": 1e-3, "steps": 20_480}
BRIEFLY: dict[str, Any] = {"eval_every": 20_480, "eval_dialogues": 100, "test_dialogues": 10, "progress": False}
BANDS = (0, 0.3, 0.6, 0.8, 0.9, 0.99, 1.01)


def world_of(task: str, data: Path) -> World:
    """As the default protocol has it."""
    return load_game(task, ActSettings(data=str(data))).world


def seconds(work: Callable[[], object]) -> float:
    """Processor time."""
    start = time.process_time()
    work()
    return time.process_time() - start


def bands(turns: Sequence[Judged]) -> list[str]:
    """The share of acts that are right, and their number, in each band of confidence."""
    acts = [(sure, act in turn.labelled) for turn in turns for act, sure in turn.read.items()]
    groups = [
        [right for sure, right in acts if low <= sure < high] for low, high in zip(BANDS, BANDS[1:], strict=False)
    ]
    return [f"{statistics.mean(group):.2f} ({len(group):,})" if group else "" for group in groups]


def reading() -> list[str]:
    """Each reader on each corpus's test split."""
    rows, calibration = [], []
    for name, (task, data, kinds) in CORPORA.items():
        world = world_of(task, data)
        assert world.spoken
        dialogues = world.spoken("test")
        for kind in kinds:
            turns = judged(reader_of(world, kind).read, dialogues)
            rows.append([name, kind, f"{len(turns):,}", *(f"{figure:.3f}" for figure in agreement(turns).values())])
            calibration.append([name, kind, *bands(turns)])
    header = ["precision", "recall", "F1", "turns wholly right", "area under ROC", "calibration error"]
    limits = [f"{low} to {min(high, 1)}" for low, high in zip(BANDS, BANDS[1:], strict=False)]
    return [
        "## Reading people's turns",
        "On the test splits. An act is right if its intent, domain, slot and value are all the label's, with values "
        "spelt as the tables spell them. The reader has the system's labelled acts, and its own reading of the turn "
        "before. Kinds of act that a corpus never labels are left out, and so is an act that only names a domain of "
        "which more is said. The labels are the corpora's own, and often miss what was said. The schema's reader was "
        "written with the training and dev turns of MultiWOZ and CamRest in view, and with no sentence of SGD.",
        table(["corpus", "reader", "turns", *header], rows),
        "How often an act is right, by its confidence, with the number of acts:",
        table(["corpus", "reader", *limits], calibration),
    ]


def row(name: str, through: Mapping[str, Any], in_acts: Mapping[str, Any]) -> list[Any]:
    """One system through a channel, beside its score in acts."""
    failed = sum(through["failures"].values())
    blamed = f"{through['failures_from_misreading']} of {failed}"
    return [name, interval(through), f"{through['turns']:.1f}", blamed, f"{in_acts['success']:.3f}"]


COLUMNS = ["success", "turns", "failures from a misreading", "success in acts"]


def people() -> list[str]:
    """MultiWOZ with `channel=human`."""
    human = MULTIWOZ | {"channel": "human"}
    played = {name: db.evaluate(name, **human).summary for name in ("rule", "pretrained")}
    rows = [row(f"`{name}`", own, db.evaluate(name, **MULTIWOZ).summary) for name, own in played.items()]
    runs = [
        db.train("ppo", seed=seed, run_dir=RUNS / f"words/seed{seed}", **human, **TRAINING, **BRIEFLY) for seed in SEEDS
    ]
    trained = [db.evaluate(run, checkpoint="last").summary for run in runs]
    for seed, run, own in zip(SEEDS, runs, trained, strict=True):
        rows.append(row(f"`ppo`, seed {seed}", own, db.evaluate(run, checkpoint="last", channel="acts").summary))
    flags = " ".join(f"`{name}={value}`" for name, value in TRAINING.items())
    return [
        "## MultiWOZ in people's sentences",
        f"`channel=human` under `grounded`, on {played['rule']['dialogues']} test goals, with the corpus's reader. "
        "It and the training channel had nine tenths of the published dev dialogues and 331 training dialogues, as "
        f"the rest were not at hand. PPO was trained through the channel with {flags}, and its last checkpoints score "
        f"{by_seed(trained)}, a mean of {statistics.mean(own['success'] for own in trained):.3f}. "
        f"With the rule system "
        f"{played['rule']['acts_in_our_words']:.0%} of the user's acts had no sentence in the corpus and took our "
        f"held-out phrasings, and with `pretrained` {played['pretrained']['acts_in_our_words']:.0%}.",
        table(["system", *COLUMNS], rows),
        "So short a training adds nothing to `pretrained`. Each score rests on the sentences of one test split.",
        "ConvLab-2 publishes 0.818 for its rule system and 0.717 for PPO. Those do not compare with these: they come "
        "from a laxer scorer, with templates for sentences, and with both directions in words.",
    ]


def phrasings() -> list[str]:
    """The town and a small table with `channel=words`."""
    worlds: dict[str, dict[str, Any]] = {
        "town": {"task": "town"},
        "20 bikes": {"task": "custom", "data": str(write_shop(RUNS / "shop", 20))},
    }
    rows = [
        [name, *row(f"`{system}`", *(db.evaluate(system, channel=c, **world).summary for c in ("words", "acts")))]
        for name, world in worlds.items()
        for system in ("rule", "pretrained")
    ]
    return [
        "## Held-out phrasings",
        "`channel=words` under `grounded`, on 1,000 test goals, with the schema's reader. No policy is trained on "
        "these phrasings, but the reader's rules and the phrasings have one author. So this shows that the channel "
        "works, and the corpora above show how well people are read.",
        table(["world", "system", *COLUMNS], rows),
    ]


def turns_a_second(**world: Any) -> float:
    """Of the rule system in 1,024 dialogues at once, as in training."""
    env = db.make(num_envs=1024, **world)
    for _ in range(5):
        env.step("rule")
    return 1024 * 10 / seconds(lambda: [env.step("rule") for _ in range(10)])


def speed() -> list[str]:
    """Building readers, and batched play."""
    large = write_shop(RUNS / "large-shop", 100_000)
    multiwoz, shop = world_of("multiwoz", SHARED / "data/multiwoz"), world_of("custom", large)
    assert (spoken := multiwoz.spoken)
    rows = [
        ["the schema's reader of MultiWOZ", f"{seconds(lambda: SchemaReader(multiwoz)):.2f} s"],
        ["the schema's reader of 100,000 named rows", f"{seconds(lambda: SchemaReader(shop)):.1f} s"],
        ["the corpus's reader of MultiWOZ", f"{seconds(lambda: CorpusReader.fit(multiwoz, spoken('train'))):.0f} s"],
        ["batched play, the town with `words`", f"{turns_a_second(task='town', channel='words'):,.0f} turns a second"],
        ["batched play, MultiWOZ with `human`", f"{turns_a_second(**MULTIWOZ, channel='human'):,.0f} turns a second"],
    ]
    return ["## Speed", "In processor time, on one core.", table(["what", "measured"], rows)]


if __name__ == "__main__":
    write("words", "report-words", "Words around the act-level worlds", *reading(), *people(), *phrasings(), *speed())
