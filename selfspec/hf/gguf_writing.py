"""Writes GGUF files, for llama.cpp."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase


@contextmanager
def gguf_writer(path: Path, architecture: str, settings: dict[str, Any]) -> Iterator[Any]:
    """Yields gguf's writer, to add tensors to. `settings` go by the names of its `add_` methods."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)  # or it holds a copy of every weight
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_settings(tokenizer: PreTrainedTokenizerBase, size: int) -> dict[str, Any]:
    """These let llama.cpp name a draft's tokens in its log. Only the model's own file tokenizes."""
    names = {token: name for name, token in tokenizer.get_vocab().items()}
    settings: dict[str, Any] = {"token_list": [names.get(token, f"[PAD{token}]") for token in range(size)]}
    rules = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
    if rules.get("merges") and not rules.get("byte_fallback"):
        merges = [" ".join(pair) for pair in rules["merges"]]
        settings |= {"tokenizer_model": "gpt2", "tokenizer_pre": "default", "token_merges": merges}
    else:
        settings["tokenizer_model"] = "llama"
    ends = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    return settings | {name: token for name, token in ends.items() if token is not None}


def interleave_rotary(weight: Tensor, head_size: int) -> Tensor:
    """Reorders a query or key projection for llama.cpp, which rotates neighbours where transformers rotates halves."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
