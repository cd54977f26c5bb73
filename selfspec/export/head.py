"""A head alone, in a format that another engine loads. What the files hold is up to its kind."""

import importlib.util
from pathlib import Path
from typing import Any

from selfspec.adapter.card import CARD_FILE, export_card, serving_commands
from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter
from selfspec.adapter.hub import find_adapter, find_base, open_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.errors import SelfSpecError
from selfspec.heads import HEADS
from selfspec.heads.base import ExportSource
from selfspec.loading.base import load_base, load_tokenizer
from selfspec.loading.fine_tunes import unwrap
from selfspec.utils.files import staging
from selfspec.utils.machine import fit_threads
from selfspec.utils.quoting import shell


def export_head(output: Path, format: str, name: str, adapter: str | None, **loader: Any) -> str:
    """Returns the commands that serve it."""
    if format == "gguf" and not importlib.util.find_spec("gguf"):
        raise SelfSpecError("--format gguf needs: pip install gguf")
    fit_threads()
    head = _open_head(name, adapter, format)
    base, place = (name, {}) if adapter else find_base(head, name)
    loader |= place
    with staging(output, is_folder=format != "gguf") as staged:
        model, tuned = unwrap(load_base(base, pack=False, **loader))
        check_architecture(head.config.base, model.config)
        (spec,), tokenizer = head.config.exits, load_tokenizer(base, **loader)
        content = ExportSource(head.heads[spec.layer], head.token_counts, head.config.vocabulary, tokenizer)
        head.config.kind(choose_backend(model).parts, spec).export(format, staged, content)
        if staged.is_dir():
            (staged / CARD_FILE).write_bytes(export_card(head.config, format).encode())
    source = f"--model {shell(name)}" + (f" --adapter {shell(adapter)}" if adapter else "")
    if tuned is None:
        return serving_commands(head.config, base, source, {format: str(output)})
    merged = f"{Path(base).resolve().name}-merged"
    return (
        "# The head drafts for the fine-tune, and the engines need that as a whole model.\n"
        f"selfspec export {shell(merged)} {source} --merge\n"
        + serving_commands(head.config, merged, source, {format: str(output)})
    )


def _open_head(name: str, adapter: str | None, format: str) -> Adapter:
    kinds = {format: kind for kind in HEADS.values() for format in kind.export_formats}
    if format not in kinds:
        raise SelfSpecError(f"There is no --format {format!r}. Choose from: {', '.join(kinds)}.")
    head = open_adapter(adapter) if adapter else find_adapter(name)
    if head and format in head.config.kind.export_formats:
        return head
    found = f"{adapter or name} is an {head.config.kind.title}" if head else f"{name} is not a head"
    found += ", which only selfspec runs" if head and not head.config.kind.export_formats else ""
    base = name if adapter or not head else head.config.base.name or "MODEL"
    raise SelfSpecError(
        f"{found}. --format {format} needs an {kinds[format].title}: train one with "
        f"`selfspec train --model {shell(base)} --head {kinds[format].kind}`, and give its folder as --model."
    )
