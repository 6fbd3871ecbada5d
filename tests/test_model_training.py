"""One way of speaking and one chat template, from the export through GRPO to a model in this process."""

import json
import re
from pathlib import Path

import pytest
import torch
from conftest import manual
from test_agents import GOAL
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import chat_template_utils

import dialogbench as db
from dialogbench.talk.templates import ChatFormat, for_templates

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(dialogues, replies="words"):
    in_words = {"protocol": "served"} if replies == "words" else {"channel": "words"}
    played = db.evaluate("rule", split="train", dialogues=dialogues, **in_words)
    assert db.export_chats(played, "chats.jsonl", replies=replies, rows=1, failures=True) == dialogues
    return played, [json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("replies", ["words", "acts"])
def test_exported_chats_replay_as_they_are_written(replies):
    (played, chats), episodes = exported(12, replies), db.episodes(replies=replies, rows=1)
    for number, chat in enumerate(chats):
        episode = episodes[number]
        while len(episode.messages) < len(chat["messages"]):
            episode.step(chat["messages"][len(episode.messages)])
        assert for_templates(episode.messages)[: len(chat["messages"])] == chat["messages"]
        assert episode.tools == chat["tools"] and episode.reward == played.dialogues[number]["success"]


def test_the_export_renders_under_every_template_of_trls_that_takes_tools():
    tokenizer, (chat,), rendered = AutoTokenizer.from_pretrained(BASE), exported(1)[1], 0
    (call,) = next(message["tool_calls"] for message in chat["messages"] if "tool_calls" in message)
    call["function"]["arguments"] = {"kind": "a telling value"}
    # A name with _v2 and so on is a later revision of another, and compiling them all takes long.
    for path in sorted(chat_template_utils._CHAT_TEMPLATES_DIR.glob("*.jinja")):
        tokenizer.chat_template = path.read_text(encoding="utf-8")
        if not re.search(r"_v\d", path.name) and chat_template_utils.supports_tool_calling(tokenizer):
            if path.name.startswith("deepseekv3") and "training" not in path.name:
                continue  # these fail on any object, and TRL trains under its mended copies of them
            text = tokenizer.apply_chat_template(chat["messages"], tools=chat["tools"], tokenize=False)
            assert re.search(r"a telling value(?!\\)", text) and chat["messages"][-1]["content"] in text, path.name
            rendered += 1
    assert rendered >= 24


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "gemma4"])
def test_each_familys_own_calls_are_read_in_this_process(family):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = getattr(chat_template_utils, f"{family}_chat_template")
    ChatFormat(tokenizer).check_calls(family)


def test_a_model_whose_calls_cannot_be_read_is_refused():
    tokenizer = db.chat_tokenizer(BASE)
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "do>")
    with pytest.raises(db.DialogbenchError, match="calls of odd cannot be read"):
        ChatFormat(tokenizer).check_calls("odd")


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """SmolLM2's tokenizer, on a network of almost no size."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), db.chat_tokenizer(BASE)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, initializer_range=1.0, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_local_model_answers_in_batches_that_change_nothing(tiny_model, monkeypatch):
    sizes, generate = [], LlamaForCausalLM.generate

    def counting(self, ids, **options):
        sizes.append(len(ids))
        return generate(self, ids, **options)

    monkeypatch.setattr(LlamaForCausalLM, "generate", counting)
    asking = {"max_tokens": 2, "temperature": 1, "prompt": "Help."}
    alone, together = (
        db.evaluate(db.LLM(tiny_model, parallel=count, **asking), goals=[GOAL] * 4, user="impatient")
        for count in (1, 4)
    )
    assert alone.dialogues == together.dialogues and max(sizes) > 1
    assert alone.summary["completion_tokens"] == 2 * alone.summary["requests"] == 2 * alone.summary["cut_by_length"]
    with pytest.raises(db.DialogbenchError, match="first request is already too long"):
        db.evaluate(db.LLM(tiny_model, prompt="word " * 3000), goals=[GOAL])


def test_in_the_manuals_training_a_rollout_is_the_chat_that_was_taught(tiny_model, bike_shop, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    tuning = manual("fine-tuning.md", "SFTTrainer").replace("my_shop", str(bike_shop))
    reinforcing = manual("fine-tuning.md", "GRPOTrainer").replace("my_shop", str(bike_shop))
    names, quick = {}, 'max_steps=1, save_strategy="no", logging_steps=1, '
    tuning = re.sub(r"dialogues=\d+", "dialogues=1", tuning).replace(BASE, tiny_model)
    exec(tuning.replace("bf16=", f"{quick}bf16="), names)
    assert names["trainer"].state.log_history[0]["grad_norm"] > 0
    (chat,), tokenizer = names["chats"], db.chat_tokenizer("tuned")
    taught = tokenizer.apply_chat_template(chat["messages"], tools=chat["tools"], return_assistant_tokens_mask=True)

    def generate(self, input_ids, **_):  # a network this small learns nothing, so it recites its one chat
        rest = taught["input_ids"][input_ids.shape[1] :]
        assert input_ids[0].tolist() == taught["input_ids"][: input_ids.shape[1]]
        return torch.cat([input_ids, torch.tensor([rest] * len(input_ids))], 1)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    monkeypatch.setattr(type(db.episodes()), "__len__", lambda _: 1)
    exec(reinforcing.replace("bf16=", f"{quick}per_device_train_batch_size=2, num_generations=2, bf16="), names)
    logged = names["trainer"].state.log_history[0]
    assert logged["reward"] == 1 and logged["completions/mean_length"] == sum(taught["assistant_masks"])
    assert db.chat_tokenizer("reinforced").chat_template == tokenizer.chat_template
