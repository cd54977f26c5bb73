"""The export of an EAGLE-3 head: load the model for its LM head, write, and read back."""

import importlib.util
from pathlib import Path
from typing import Any

from selfspec.adapter.card import CARD_FILE, export_card
from selfspec.adapter.engines import serving_commands
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import check_architecture
from selfspec.adapter.hub import find_adapter, find_base, open_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.errors import SelfSpecError
from selfspec.exports.folder import folder_files, read_folder
from selfspec.exports.head import StandaloneHead
from selfspec.exports.staging import reading_back, staging
from selfspec.loading import load_base, load_tokenizer
from selfspec.models.fine_tunes import unwrap
from selfspec.quoting import shell
from selfspec.system.cores import fit_threads


def export_head(output: Path, format: str, name: str, adapter: str | None, **loader: Any) -> str:
    """Returns the commands that serve it. `format` is "eagle3" or "gguf"."""
    if format == "gguf" and not importlib.util.find_spec("gguf"):
        raise SelfSpecError("--format gguf needs: pip install gguf")
    fit_threads()
    head = _open_head(name, adapter, format)
    base, place = (name, {}) if adapter else find_base(head, name)
    loader |= place
    with staging(output, is_folder=format != "gguf") as staged:
        model, tuned = unwrap(load_base(base, pack=False, **loader))
        check_architecture(head.config.base, model.config)
        standalone = StandaloneHead.of(head, choose_backend(model).parts, load_tokenizer(base, **loader))
        if format == "gguf":
            _write_file(standalone, staged)
        else:
            _write_folder(standalone, export_card(head.config), staged)
    source = f"--model {shell(name)}" + (f" --adapter {shell(adapter)}" if adapter else "")
    if tuned is None:
        return serving_commands(head.config, base, source, {format: str(output)})
    merged = f"{Path(base).resolve().name}-merged"
    return (
        "# The head drafts for the fine-tune, and the engines need that as a whole model.\n"
        f"selfspec export {shell(merged)} {source} --merge\n"
        + serving_commands(head.config, merged, source, {format: str(output)})
    )


def _write_file(head: StandaloneHead, path: Path) -> None:
    from selfspec.exports.gguf_file import read_gguf, write_gguf

    write_gguf(head, path)
    with reading_back():
        head.check(read_gguf(path))


def _write_folder(head: StandaloneHead, card: str, folder: Path) -> None:
    folder.mkdir()
    for file, content in (folder_files(head) | {CARD_FILE: card.encode()}).items():
        (folder / file).write_bytes(content)
    with reading_back():
        head.check(read_folder(folder))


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
