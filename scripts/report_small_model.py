"""A real model behind a real server, untuned, fine-tuned on the rule system's dialogues, and reinforced.

The server is llama.cpp's `llama-server`, which must be on the path. Each step keeps its result, so a repeat goes on.
"""

import csv
import json
import os
import random
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import dialogbench as db
from dialogbench.core.errors import require
from scripts.llama_server import BASE, as_gguf, llama_server
from scripts.old_reporting import RUNS, interval, lead, table, write

FOLDER = RUNS / "agents"
EXPORTED, GOALS, UNTUNED_GOALS, AT_ONCE, CONTEXT = 100, 50, 10, 50, 768
GRPO_MINUTES, GROUP, FIRST_STEPS = 6, 4, 4
ON_THE_CPU: dict[str, Any] = {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
ON_THE_CPU |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": "none"}
ASKING: dict[str, Any] = {"prompt": "You work in a bike shop.", "rows": 1}
SHOP: dict[str, Any] = {"task": "custom", "data": str(FOLDER / "shop"), "user": "standard"}
SCHEMA = """\
[domains.bike]
table = "bikes.csv"
name = "model"
search = ["kind", "colour"]
request = ["price", "shop", "weight"]
book = { day = ["thursday", "friday", "saturday", "sunday"] }
"""
MODELS = "Wren Comet Pebble Ember Heron Maple Otter Quill Rook Sable Tern Willow Aspen Birch Cedar Finch"


def write_shop() -> None:
    """Sixteen invented bikes."""
    (FOLDER / "shop").mkdir(parents=True, exist_ok=True)
    (FOLDER / "shop/schema.toml").write_text(SCHEMA)
    rng = random.Random(0)
    columns = [["city", "cargo", "racing", "folding"], ["red", "blue", "green", "black", "white"]]
    columns += [[f"£{n}" for n in range(6, 20)], ["Spokes", "Freewheel", "Gears"], [f"{n} kg" for n in range(9, 25)]]
    with (FOLDER / "shop/bikes.csv").open("w", encoding="utf-8", newline="") as file:
        header = ["model", "kind", "colour", "price", "shop", "weight"]
        csv.writer(file).writerows([header, *([name, *map(rng.choice, columns)] for name in MODELS.split())])


def unseen_goals() -> list[Any]:
    """Export the rule system's dialogues, and give distinct test goals that none of them has."""
    taught = db.evaluate("rule", split="train", dialogues=EXPORTED, protocol="served", **SHOP)
    db.export_chats(taught, FOLDER / "chats.jsonl", **ASKING)

    def key(goal: Any) -> str:
        return json.dumps({**goal["bike"], "reqt": sorted(goal["bike"].get("reqt", ()))}, sort_keys=True)

    seen = {key(dialogue["goal"]) for dialogue in taught.dialogues}
    goals = {key(d["goal"]): d["goal"] for d in db.evaluate("silent", **SHOP).dialogues}
    return [goal for name, goal in goals.items() if name not in seen][:GOALS]


def save(trainer: Any, target: Path, cost: dict[str, Any]) -> None:
    """The model with its adapter merged, and what it took."""
    trainer.model.merge_and_unload().save_pretrained(target)
    trainer.processing_class.save_pretrained(target)
    (target / "cost.json").write_text(json.dumps(cost))


def fine_tuned() -> Path:
    """One pass of LoRA over the exported dialogues, as the manual does it."""
    if not (target := FOLDER / "tuned").joinpath("cost.json").exists():
        trl, peft, datasets = (require(name, "rl") for name in ("trl", "peft", "datasets"))
        start, chats = time.process_time(), map(json.loads, (FOLDER / "chats.jsonl").read_text().splitlines())
        options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-3, "warmup_steps": 5}
        trainer = trl.SFTTrainer(
            BASE,
            trl.SFTConfig(str(target), **options, **ON_THE_CPU, assistant_only_loss=True),
            train_dataset=datasets.Dataset.from_list(list(chats), on_mixed_types="use_json"),
            processing_class=db.chat_tokenizer(BASE),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.train()
        save(trainer, target, {"cpu_seconds": time.process_time() - start})
    return target


def reinforced() -> Path:
    """GRPO with LoRA, as the manual does it, until `GRPO_MINUTES` of processor time are spent."""
    if not (target := FOLDER / "reinforced").joinpath("cost.json").exists():
        trl, peft, transformers = (require(name, "rl") for name in ("trl", "peft", "transformers"))
        options: dict[str, Any] = {"num_generations": GROUP, "gradient_accumulation_steps": GROUP}
        options |= {"per_device_train_batch_size": 1}
        options |= {"learning_rate": 1e-4, "lr_scheduler_type": "constant", "temperature": 0.8, "logging_steps": 1}
        stopping, start = transformers.TrainerCallback(), time.process_time()

        def on_step_end(_arguments: Any, _state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = time.process_time() - start > 60 * GRPO_MINUTES

        stopping.on_step_end = on_step_end
        trainer = trl.GRPOTrainer(
            str(fine_tuned()),
            args=trl.GRPOConfig(str(target), **options, **ON_THE_CPU, max_completion_length=CONTEXT),
            processing_class=db.chat_tokenizer(fine_tuned()),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[stopping],
            **db.episodes(**SHOP, **ASKING).for_grpo(),
        )
        trainer.train()
        rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
        save(trainer, target, {"cpu_seconds": time.process_time() - start, "rewards": rewards})
    return target


def served_score(name: str, source: str | Path, goals: list[Any]) -> Any:
    """A model's evaluation through the server."""
    if not (path := FOLDER / f"{name}.gguf").exists():
        as_gguf(source, path)
    flags = f"-t 1 -c {CONTEXT * AT_ONCE} -np {AT_ONCE} --offline --no-ui".split()
    flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]  # half precision is very slow in a build for any processor
    with llama_server(path, *flags) as url:
        model = db.LLM(name, url, parallel=AT_ONCE, temperature=0, max_tokens=48, timeout=1800, **ASKING)
        return db.evaluate(model, goals=goals, out_dir=FOLDER / f"{name}-scored", **SHOP)


def row(name: str, summary: dict[str, Any]) -> list[Any]:
    """One model's line of the table."""
    causes = ", ".join(f"{cause} {count}" for cause, count in summary["failures"].items() if count)
    return [name, interval(summary), summary["dialogues"], summary["tool_calls"], summary["bad_calls"], causes]


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    write_shop()
    goals = unseen_goals()
    tuning, grpo = (json.loads((folder / "cost.json").read_text()) for folder in (fine_tuned(), reinforced()))
    played = {
        "untuned": served_score("untuned", BASE, goals[:UNTUNED_GOALS]),
        "fine-tuned": served_score("tuned", fine_tuned(), goals),
        "reinforced": served_score("reinforced", reinforced(), goals),
    }
    rewards = grpo["rewards"]
    first, last = fmean(rewards[:FIRST_STEPS]), fmean(rewards[-FIRST_STEPS:])
    write(
        "small-model",
        "report-small-model",
        "A small language model as an agent",
        f"{BASE}, served by llama.cpp on loopback at temperature 0, with {CONTEXT} tokens of context, a one-line "
        "prompt and one row to a search. The world is a shop of 16 invented bikes, under "
        f"`{played['reinforced'].summary['protocol']}`. The model was tuned once, with LoRA, for one pass over "
        f"{EXPORTED} exported dialogues of the rule system, which took {tuning['cpu_seconds'] / 60:.0f} minutes of one "
        f"core. It then had {len(rewards)} steps of GRPO, each on {GROUP} rollouts of one training goal, in "
        f"{grpo['cpu_seconds'] / 60:.0f} minutes. There was one run of each, and no setting was tuned. The test goals "
        "are distinct, none is among the exported dialogues' goals, and the standard user speaks in held-out "
        "phrasings.",
        table(
            ["", "success", "dialogues", "tool calls", "bad calls", "failures"],
            [row(name, evaluation.summary) for name, evaluation in played.items()],
        ),
        f"The rollouts of the first {FIRST_STEPS} steps earned a mean reward of {first:.2f}, and those of the last "
        f"{FIRST_STEPS} one of {last:.2f}, on other goals. GRPO's gain on the test, paired by goal, is "
        f"{lead([played['reinforced'].dialogues], [played['fine-tuned'].dialogues])}.",
    )
