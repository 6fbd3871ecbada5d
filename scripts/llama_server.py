"""A real `llama-server` on loopback. As a script, it scores a model through one that has its default flags."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import dialogbench as db
from dialogbench.core.errors import require

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def as_gguf(source: str | Path, path: Path, template: str | None = None) -> None:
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
    out.add_chat_template(template or tokenizer.chat_template)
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
def llama_server(path: Path, *flags: str) -> Iterator[str]:
    """The URL of a server on loopback."""
    if not shutil.which("llama-server"):
        raise SystemExit("This needs llama-server. conda-forge has it, in the package llama.cpp.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", str(path), "--host", "127.0.0.1", "--port", str(port), *flags]
    with (
        path.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stderr=log) as server,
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


def with_default_flags() -> dict[str, Any]:
    """The summary of a few dialogues in the town, more than the server's cache can hold at once.

    The template is Qwen2.5's, which has the same special tokens and lists the tools in full, as most models' do.
    """
    with tempfile.TemporaryDirectory() as folder:
        template = require("trl.chat_template_utils", "rl").qwen2_5_chat_template
        as_gguf(BASE, path := Path(folder, "model.gguf"), template)
        with llama_server(path) as url:
            model = db.LLM("SmolLM2", url, temperature=0, max_tokens=16, timeout=3600)
            return dict(db.evaluate(model, dialogues=6, user="impatient").summary)


if __name__ == "__main__":
    summary = with_default_flags()
    print(
        {name: summary[name] for name in ("success", "dialogues", "requests", "retries", "prompt_tokens", "failures")}
    )
    if summary["transport_errors"] or summary["failures"].get("context overflow"):
        raise SystemExit("Some dialogues were lost, or were taken for too long.")
