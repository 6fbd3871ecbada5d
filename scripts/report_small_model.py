"""A real model behind a real server, before and after it is fine-tuned on the rule system's dialogues.

The server is llama.cpp's `llama-server`, which must be on the path. Each step keeps its result, so a repeat goes on.
"""

import csv
import json
import os
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.core.errors import require
from scripts.reporting import RUNS, interval, lead, table, write

BASE, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", RUNS / "agents"
EXPORTED, GOALS, AT_ONCE, CONTEXT = 200, 100, 100, 512
ASKING: dict[str, Any] = {"prompt": "You work in a bike shop.", "rows": 1}
SHOP: dict[str, Any] = {"task": "custom", "data": str(FOLDER / "shop")}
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
    taught = db.evaluate("rule", split="train", dialogues=EXPORTED, channel="words", **SHOP)
    db.export_chats(taught, FOLDER / "chats.jsonl", **ASKING)

    def key(goal: Any) -> str:
        return json.dumps({**goal["bike"], "reqt": sorted(goal["bike"].get("reqt", ()))}, sort_keys=True)

    seen = {key(dialogue["goal"]) for dialogue in taught.dialogues}
    goals = {key(d["goal"]): d["goal"] for d in db.evaluate("silent", **SHOP).dialogues}
    return [goal for name, goal in goals.items() if name not in seen][:GOALS]


def fine_tuned() -> Path:
    """One pass of LoRA over the exported dialogues, as the manual does it."""
    if not (target := FOLDER / "tuned").joinpath("cost.json").exists():
        trl, peft, datasets = (require(name, "rl") for name in ("trl", "peft", "datasets"))
        start, chats = time.process_time(), map(json.loads, (FOLDER / "chats.jsonl").read_text().splitlines())
        options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-3, "warmup_steps": 5}
        options |= {"assistant_only_loss": True, "bf16": False, "gradient_checkpointing": False, "use_cpu": True}
        trainer = trl.SFTTrainer(
            BASE,
            trl.SFTConfig(
                str(target), **options, save_strategy="no", report_to="none", model_init_kwargs={"dtype": "float32"}
            ),
            train_dataset=datasets.Dataset.from_list(list(chats), on_mixed_types="use_json"),
            processing_class=db.chat_tokenizer(BASE),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.train()
        trainer.model.merge_and_unload().save_pretrained(target)
        trainer.processing_class.save_pretrained(target)
        (target / "cost.json").write_text(json.dumps({"cpu_seconds": time.process_time() - start}))
    return target


def as_gguf(source: str | Path, path: Path) -> None:
    """llama.cpp's form of a SmolLM2 model. It wants the two halves of each head's queries and keys interleaved."""
    gguf, transformers = require("gguf", "dev"), require("transformers", "text")
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32"),
        db.chat_tokenizer(source),
    )
    config, out, merges = model.config, gguf.GGUFWriter(path, "llama"), json.loads(tokenizer.backend_tokenizer.to_str())
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens := tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    out.add_token_types([3 if number in tokenizer.added_tokens_decoder else 1 for number in range(len(tokens))])
    out.add_token_merges([" ".join(pair) for pair in merges["model"]["merges"]])
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_add_bos_token(False)
    out.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weights = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(name, (".weight",)), weights.detach().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@contextmanager
def llama_server(path: Path) -> Iterator[str]:
    """The URL of a server on loopback."""
    if not shutil.which("llama-server"):
        raise SystemExit("This report needs llama-server. conda-forge has it, in the package llama.cpp.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-t 1 -c {CONTEXT * AT_ONCE} -np {AT_ONCE} --offline --no-ui --host 127.0.0.1 --port {port}".split()
    flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]  # half precision is very slow in a build for any processor
    with (
        path.with_suffix(".log").open("w") as log,
        subprocess.Popen(["llama-server", "-m", path, *flags], stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError):
                    (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def served_score(name: str, source: str | Path, goals: list[Any]) -> Any:
    """A model's evaluation through the server."""
    if not (path := FOLDER / f"{name}.gguf").exists():
        as_gguf(source, path)
    with llama_server(path) as url:
        model = db.LLM(name, url, parallel=AT_ONCE, temperature=0, max_tokens=48, timeout=1800, **ASKING)
        return db.evaluate(model, goals=goals, out_dir=FOLDER / f"{name}-scored", **SHOP)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    write_shop()
    goals, rows = unseen_goals(), []
    played = {"after": served_score("after", fine_tuned(), goals), "before": served_score("before", BASE, goals)}
    for name, evaluation in reversed(played.items()):
        summary = evaluation.summary
        causes = ", ".join(f"{cause} {count}" for cause, count in summary["failures"].items() if count)
        rows.append([name, interval(summary), summary["tool_calls"], summary["bad_calls"], causes])
    minutes = json.loads((fine_tuned() / "cost.json").read_text())["cpu_seconds"] / 60
    write(
        "small-model",
        "report-small-model",
        "A small language model as an agent",
        f"{BASE}, served by llama.cpp on loopback at temperature 0, with {CONTEXT} tokens of context, a one-line "
        "prompt and one row to a search. The world is a shop of 16 invented bikes, under `grounded`. The model was "
        f"tuned once, with LoRA, for one pass over {EXPORTED} exported dialogues of the rule system, which took "
        f"{minutes:.0f} minutes of one core. The {len(goals)} test goals are distinct, none is among those dialogues' "
        "goals, and the user speaks in held-out phrasings.",
        table(["", "success", "tool calls", "bad calls", "failures"], rows),
        f"The gain, paired by goal, is {lead([played['after'].dialogues], [played['before'].dialogues])}.",
    )
