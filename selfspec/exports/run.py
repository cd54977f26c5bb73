"""A whole export: check all that can fail early, load the model for its LM head, and write."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from selfspec.adapter.card import CARD_FILE, export_card
from selfspec.adapter.engines import serving_commands
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import check_architecture
from selfspec.adapter.hub import find_adapter, open_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.errors import SelfSpecError, first_line
from selfspec.exports.folder import folder_files
from selfspec.exports.head import StandaloneHead
from selfspec.loading import load_base, load_tokenizer
from selfspec.models.fine_tunes import unwrap
from selfspec.quoting import shell


def export_head(output: Path, format: str, name: str, adapter: str | None, **loader: Any) -> str:
    """Returns the commands that serve it. `format` is "eagle3" or "gguf"."""
    _check_output(output, format)
    head = _open_head(name, adapter, format)
    base = name if adapter else head.config.base.name
    if base is None or (Path(base).is_absolute() and not Path(base).is_dir() and not adapter):
        raise SelfSpecError(
            f"The head's base was a local model, which is not here. Pass --model BASE --adapter {shell(name)}."
        )
    if not adapter and head.config.base.revision:
        loader["revision"] = head.config.base.revision
    model, _ = unwrap(load_base(base, pack=False, **loader))
    check_architecture(head.config.base, model.config)
    standalone = StandaloneHead.of(head, choose_backend(model).parts, load_tokenizer(base, **loader))
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.resolve().parent) as scratch:  # so that no half export is left
            staged = Path(scratch, "head")
            if format == "gguf":
                from selfspec.exports.gguf_file import write_gguf

                write_gguf(standalone, staged)
            else:
                staged.mkdir()
                for file, content in (
                    folder_files(standalone) | {CARD_FILE: export_card(head.config).encode()}
                ).items():
                    (staged / file).write_bytes(content)
            staged.replace(output)
    except OSError as error:
        raise SelfSpecError(
            f"Cannot write {output} ({first_line(error)}). Free some space, or choose another place."
        ) from error
    source = f"--model {shell(name)}" + (f" --adapter {shell(adapter)}" if adapter else "")
    return serving_commands(head.config, base, source, {format: str(output)})


def _open_head(name: str, adapter: str | None, format: str) -> Adapter:
    head = open_adapter(adapter) if adapter else find_adapter(name)
    if head and head.config.is_eagle3:
        return head
    found = f"{adapter or name} is an exit head, which only selfspec runs" if head else f"{name} is not a head"
    base = name if adapter or not head else head.config.base.name or "MODEL"
    raise SelfSpecError(
        f"{found}. --format {format} needs an EAGLE-3 head: train one with "
        f"`selfspec train --model {shell(base)} --head eagle3`, and give its folder as --model."
    )


def _check_output(output: Path, format: str) -> None:
    if format == "eagle3":
        if output.exists() and (output.is_file() or any(output.iterdir())):
            raise SelfSpecError(f"{output} is not empty. Choose a new folder.")
    elif output.exists():
        raise SelfSpecError(f"{output} exists. Name a new file, such as head.gguf.")
    elif not importlib.util.find_spec("gguf"):
        raise SelfSpecError("--format gguf needs: pip install gguf")
