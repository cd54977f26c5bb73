"""This file lists the kinds of head. Nothing outside this folder knows one from another."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from selfspec.errors import SelfSpecError, first_line
from selfspec.heads.assistant import AssistantHead
from selfspec.heads.base import Head, HeadSpec, Tensors
from selfspec.heads.block import DFlashHead, DSparkHead
from selfspec.heads.drafting import HeadSet
from selfspec.heads.eagle3 import Eagle3Head
from selfspec.heads.eagle3_published import PublishedEagle3Head
from selfspec.heads.exit import ExitHead
from selfspec.heads.exit_files import read_unlisted_heads
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.mtp import MtpHead
from selfspec.heads.published import Fittable, Published
from selfspec.hf.parts import ModelParts
from selfspec.loading.hub import cached_root

logger = logging.getLogger(__name__)

FITTABLE: tuple[type[Fittable], ...] = (PublishedEagle3Head, DFlashHead, DSparkHead)
PUBLISHED: tuple[type[Published], ...] = (*FITTABLE, AssistantHead)  # that load as others publish them
STORED: tuple[type[Head], ...] = (ExitHead, Eagle3Head, MtpHead, *FITTABLE)  # that an adapter may hold
HEADS = {kind.kind: kind for kind in STORED}


def head_type(kind: str) -> type[Head]:
    if kind not in HEADS:
        raise SelfSpecError(f"The adapter has a head of the kind {kind!r}, which needs a newer selfspec. Upgrade it.")
    return HEADS[kind]


def kind_to_train(recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> type[Head]:
    """Returns the recipe's kind, or that of the initial heads, or the default. It checks the recipe too."""
    inherited = initial[0].kind if initial else None
    name = recipe.head or inherited or ExitHead.kind
    if name not in HEADS:
        choices = ", ".join(kind.kind for kind in HEADS.values() if not kind.is_published)
        raise SelfSpecError(f"There is no kind of head named {name!r}. Choose from: {choices}.")
    kind = HEADS[inherited or name]
    if name != kind.kind and name not in kind.export_formats:  # a published EAGLE-3 head is an eagle3 too
        raise SelfSpecError(f"{initial_name} holds another kind, {inherited}, not {name}. Drop --init or --head.")
    foreign = foreign_settings(recipe, kind)
    if foreign:
        raise SelfSpecError(f"This {kind.title} has no {foreign[0]}. Leave that out, or change --head.")
    kind.check_recipe(recipe, depth, initial, initial_name)
    return kind


def foreign_settings(recipe: Recipe, kind: type[Head]) -> list[str]:
    """Returns the settings that the recipe changes, and that only other kinds take."""
    others = [setting for other in HEADS.values() for setting in other.settings if setting not in kind.settings]
    return recipe.changed(others)


def upgrade_checkpoint(tensors: Tensors, version: int) -> tuple[list[HeadSpec], Tensors]:
    """A checkpoint that does not list its heads is from when all were exit heads."""
    return read_unlisted_heads(tensors, version)


def find_shipped_head(parts: ModelParts, place: dict[str, Any]) -> HeadSet | None:
    """Loads the head among the model's own files. `place` has the arguments with which those were found."""
    folder = _folder(parts.model.name_or_path, place)
    if folder is None:
        return None
    for kind in HEADS.values():
        try:
            found = kind.shipped_with(folder, parts.depth)
            if not found:
                continue
            spec, tensors = found
            with torch.inference_mode(False):  # later calls may be outside it
                head = kind(parts, spec)
                head.load(tensors)
        except (KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
            logger.warning(
                "The %s in %s cannot be used (%s), so it is left out.", kind.title, folder, first_line(error)
            )
        else:
            return set_of(head)
    return None


def set_of(head: Head) -> HeadSet:
    """A head that was trained elsewhere may be large, so every backend shares this one.

    With no text to count, it chooses from every token. The lowest ids would leave out whole scripts, such as Chinese.
    """
    size = head.parts.vocabulary_size
    counts = torch.zeros(size, dtype=torch.long)
    return HeadSet([head.spec], head.spec.layer, counts, size, lambda parts, spec: head, type(head))


def copy_shipped_head(parts: ModelParts, place: dict[str, Any], output: Path) -> None:
    """Puts the model's own head beside weights that transformers has saved, since it leaves the head out."""
    folder = _folder(parts.model.name_or_path, place)
    if folder is None:
        return
    for kind in HEADS.values():
        found = kind.shipped_with(folder, parts.depth)
        if found:
            spec, tensors = found
            save_file(tensors, output / kind.tensor_file(spec))


def _folder(name: str, place: dict[str, Any]) -> Path | None:
    """Finds where the model's files lie. Nothing is downloaded."""
    if not name or Path(name).is_file():
        return None
    root = Path(name) if Path(name).is_dir() else cached_root(name, place.get("revision"), place.get("cache_dir"))
    if not root:
        return None
    return root / (place.get("subfolder") or "")
