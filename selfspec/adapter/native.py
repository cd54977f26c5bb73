"""Stands a checkpoint's own MTP head in the place of an adapter."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from selfspec.adapter.config import AdapterConfig, Base, Exit
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import take_fingerprint
from selfspec.adapter.snapshots import cached_root
from selfspec.errors import first_line
from selfspec.heads.mtp import MtpHead, read_tensors
from selfspec.models.parts import ModelParts

logger = logging.getLogger(__name__)

VOCABULARY = 32768  # with no text to count, these are the lowest ids, which tokenizers give to common tokens
# Assumed, not measured: llama.cpp's tests expect 2.78 tokens a round from three drafts of Qwen3.5-4B's head.
RATES = [0.75, 0.1, 0.04, 0.02]


def find_native(parts: ModelParts, place: dict[str, Any]) -> Adapter | None:
    """`place` has the arguments with which the model's files were found."""
    folder = _folder(parts.model.name_or_path, place)
    try:
        if not (folder and (tensors := read_tensors(folder, parts.depth))):
            return None
        with torch.inference_mode(False):  # later calls may be outside it
            head = MtpHead(parts, tensors)
    except (KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        logger.warning("The MTP head in %s cannot be used (%s), so it is left out.", folder, first_line(error))
        return None
    # Never stored, so it lies outside what the stored format's checks allow.
    exit = Exit.model_construct(kind="mtp", layer=0, rank=0, greedy_rates=RATES, sampled_rates=RATES)
    base, size = Base(name=None, fingerprint=take_fingerprint(parts)), parts.vocabulary_size
    config = AdapterConfig.model_construct(base=base, exits=[exit], default_exit=0, vocabulary=min(VOCABULARY, size))
    return Adapter(config, {}, torch.zeros(size, dtype=torch.long), head)


def copy_native(parts: ModelParts, place: dict[str, Any], output: Path) -> None:
    """Beside weights that transformers has saved, which leaves the head out."""
    if folder := _folder(parts.model.name_or_path, place):
        save_file(read_tensors(folder, parts.depth), output / "mtp.safetensors")


def _folder(name: str, place: dict[str, Any]) -> Path | None:
    """Where the model's files lie. Nothing is downloaded."""
    if not name or Path(name).is_file():
        return None
    root = Path(name) if Path(name).is_dir() else cached_root(name, place.get("revision"), place.get("cache_dir"))
    return root / (place.get("subfolder") or "") if root else None
