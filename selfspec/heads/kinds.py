"""The kinds of head. Each is one file, and nothing outside this folder knows one from another."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from selfspec.errors import SelfSpecError, first_line
from selfspec.heads.base import Head, HeadSpec
from selfspec.heads.drafting import HeadSet
from selfspec.heads.eagle3 import Eagle3Head
from selfspec.heads.exit import ExitHead
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.mtp import MtpHead
from selfspec.hf.parts import ModelParts
from selfspec.loading.hub import cached_root

logger = logging.getLogger(__name__)

HEADS: dict[str, type[Head]] = {kind.kind: kind for kind in (ExitHead, Eagle3Head, MtpHead)}


def head_type(kind: str) -> type[Head]:
    if kind not in HEADS:
        raise SelfSpecError(f"The adapter has a head of the kind {kind!r}, which needs a newer selfspec. Upgrade it.")
    return HEADS[kind]


def kind_to_train(recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> type[Head]:
    """The recipe's, or that of the heads that the run starts from, or the default. It checks the recipe too."""
    inherited = initial[0].kind if initial else None
    name = recipe.head or inherited or ExitHead.kind
    if name not in HEADS:
        raise SelfSpecError(f"There is no kind of head named {name!r}. Choose from: {', '.join(HEADS)}.")
    if inherited not in (None, name):
        raise SelfSpecError(f"{initial_name} holds an {inherited} head, not an {name} head. Drop --init or --head.")
    if foreign := foreign_settings(recipe, HEADS[name]):
        raise SelfSpecError(f"An {name} head has no {foreign[0]}. Leave that out, or change --head.")
    HEADS[name].check_recipe(recipe, depth, initial, initial_name)
    return HEADS[name]


def foreign_settings(recipe: Recipe, kind: type[Head]) -> list[str]:
    """Those that the recipe changes, and that only other kinds take."""
    others = [setting for other in HEADS.values() for setting in other.settings if setting not in kind.settings]
    return [setting for setting in others if getattr(recipe, setting) != Recipe.model_fields[setting].default]


def find_shipped_head(parts: ModelParts, place: dict[str, Any]) -> HeadSet | None:
    """The head among the model's own files. `place` has the arguments with which those were found."""
    folder = _folder(parts.model.name_or_path, place)
    for kind in HEADS.values():
        try:
            if not (folder and (found := kind.shipped_with(folder, parts.depth))):
                continue
            spec, tensors = found
            with torch.inference_mode(False):  # later calls may be outside it
                (head := kind(parts, spec)).load(tensors)
        except (KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
            logger.warning(
                "The %s in %s cannot be used (%s), so it is left out.", kind.title, folder, first_line(error)
            )
        else:
            return _set_of(head)
    return None


def _set_of(head: Head) -> HeadSet:
    """A shipped head may be large, so every backend shares this one.

    With no text to count, it chooses from every token. The lowest ids would leave out whole scripts, such as Chinese.
    """
    size = head.parts.vocabulary_size
    counts = torch.zeros(size, dtype=torch.long)
    return HeadSet([head.spec], head.spec.layer, counts, size, lambda parts, spec: head)


def copy_shipped_head(parts: ModelParts, place: dict[str, Any], output: Path) -> None:
    """Beside weights that transformers has saved, which leaves the head out."""
    folder = _folder(parts.model.name_or_path, place)
    for kind in HEADS.values():
        if folder and (found := kind.shipped_with(folder, parts.depth)):
            save_file(found[1], output / kind.tensor_file(found[0]))


def _folder(name: str, place: dict[str, Any]) -> Path | None:
    """Where the model's files lie. Nothing is downloaded."""
    if not name or Path(name).is_file():
        return None
    root = Path(name) if Path(name).is_dir() else cached_root(name, place.get("revision"), place.get("cache_dir"))
    return root / (place.get("subfolder") or "") if root else None
