"""Tells a model by its files, so that one that was trained again under the same name is another."""

import hashlib
from pathlib import Path
from typing import Any

from selfspec.loading.fine_tunes import fine_tune_config, of_base
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import locate

# The weights, the configs, the tokenizer and the chat template.
PATTERNS = ("*.safetensors", "*model*.bin", "*config.json", "tokenizer*", "chat_template.*")
BLOCK = 1 << 20


def files_digests(name: str, **arguments: Any) -> list[str]:
    """Returns one for a model, and one more for the base of a fine-tune. It takes transformers' arguments."""
    digests = [_digest(name, arguments)]
    config = fine_tune_config(name, arguments)
    if config:
        digests.append(_digest(*of_base(config, arguments)))
    return digests


def _digest(name: str, arguments: dict[str, Any]) -> str:
    """A Hub model's is its commit."""
    if Path(name).is_file():
        return _hash([Path(name)])
    snapshot = locate("/".join(name.split("/")[:2]) if is_gguf(name) else name, **arguments)
    if not Path(name).is_dir():
        return snapshot.root.name
    return _hash([snapshot.folder / file for file in snapshot.matching(*PATTERNS)])


def _hash(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                digest.update(block)
    return digest.hexdigest()
