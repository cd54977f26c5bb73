"""Writes a head for another engine: alone, or back in its model. What the files hold is up to its kind."""

import importlib.util
from pathlib import Path
from typing import Any

from selfspec.adapter.bases import find_base
from selfspec.adapter.card import CARD_FILE, export_card, serving_commands
from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter
from selfspec.adapter.hub import find_adapter, open_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.errors import SelfSpecError
from selfspec.export.model import write_with_head
from selfspec.heads.base import ExportSource, Head
from selfspec.heads.kinds import HEADS
from selfspec.loading.base import load_base, load_tokenizer
from selfspec.loading.fine_tunes import unwrap
from selfspec.utils.files import staging
from selfspec.utils.machine import fit_threads
from selfspec.utils.quoting import shell


def export_head(output: Path, format: str, name: str, adapter: str | None, merges: bool = False, **loader: Any) -> str:
    """Returns the commands that serve it."""
    if format == "gguf" and not importlib.util.find_spec("gguf"):
        raise SelfSpecError("--format gguf needs: pip install gguf")
    kind = _kind_of(format)
    if not kind.is_shipped and (merges or loader.get("quantize") or loader.get("dtype")):
        raise SelfSpecError(
            f"--format {format} writes the head alone, in bfloat16. Leave out --dtype, --quantize and --merge."
        )
    if loader.get("quantize"):
        raise SelfSpecError(f"--format {format} writes plain weights, for engines to quantise. Leave out --quantize.")
    fit_threads()
    head = _open_head(name, adapter, format)
    options = {"--model": name, "--adapter": adapter, "--base": loader.get("base")}
    source = " ".join(f"{flag} {shell(value)}" for flag, value in options.items() if value)
    base = name
    if not adapter:
        base, place = find_base(head, name, loader.pop("base", None))
        loader |= place
    if kind.is_shipped:
        with staging(output) as staged:
            write_with_head(staged, format, base, head, merges, loader)
            (staged / CARD_FILE).write_bytes(export_card(head.config, format).encode())
        return serving_commands(head.config, base, source, {format: str(output)})
    with staging(output, is_folder=format != "gguf") as staged:
        model, tuned = unwrap(load_base(base, pack=False, **loader))
        check_architecture(head.config.base, model.config)
        (spec,) = head.config.exits
        tokenizer = load_tokenizer(base, **loader)
        content = ExportSource(head.heads[spec.layer], head.token_counts, head.config.vocabulary, tokenizer)
        head.config.kind(choose_backend(model).parts, spec).export(format, staged, content)
        if staged.is_dir():
            (staged / CARD_FILE).write_bytes(export_card(head.config, format).encode())
    if tuned is None:
        return serving_commands(head.config, base, source, {format: str(output)})
    merged = f"{Path(base).resolve().name}-merged"
    return (
        "# The head drafts for the fine-tune, and the engines need that as a whole model.\n"
        f"selfspec export {shell(merged)} {source} --merge\n"
        + serving_commands(head.config, merged, source, {format: str(output)})
    )


def _kind_of(format: str) -> type[Head]:
    """Returns the first kind that has it. They agree on whether it holds the model too."""
    kind = next((kind for kind in HEADS.values() if format in kind.export_formats), None)
    if kind is None:
        formats = dict.fromkeys(format for kind in HEADS.values() for format in kind.export_formats)
        raise SelfSpecError(f"There is no --format {format!r}. Choose from: {', '.join(formats)}.")
    return kind


def _open_head(name: str, adapter: str | None, format: str) -> Adapter:
    kind = _kind_of(format)
    head = open_adapter(adapter) if adapter else find_adapter(name)
    if head and format in head.config.kind.export_formats:
        return head
    if head and head.config.kind.is_published:
        raise SelfSpecError(
            f"{adapter or name} is written back only in the layout that it came in. "
            f"Use --format {', '.join(head.config.kind.export_formats)}, which prints each engine's commands."
        )
    base = name
    found = f"{name} is not a head"
    if head:
        found = f"{adapter or name} is an {head.config.kind.title}"
        if not head.config.kind.export_formats:
            found += ", which only selfspec runs"
        if not adapter:
            base = head.config.base.name or "MODEL"
    wanted = f"a fitted {kind.title}" if kind.is_published else f"an {kind.title}"
    option = "--init PUBLISHED" if kind.is_published else f"--head {kind.kind}"
    raise SelfSpecError(
        f"{found}. --format {format} needs {wanted}: train one with "
        f"`selfspec train --model {shell(base)} {option}`, and give its folder as --model."
    )
