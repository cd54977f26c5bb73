"""A run starts from the adapter or the published head that `--init` names, or from the model's or its base's own."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from transformers import PreTrainedConfig
from yaml import YAMLError

from selfspec.adapter.bases import Place
from selfspec.adapter.card import CARD_FILE
from selfspec.adapter.config import (
    AdapterConfig,
    Base,
    Fingerprint,
    Lineage,
    architecture,
    check_architecture,
    sample_linears,
)
from selfspec.adapter.files import Adapter, checksum
from selfspec.adapter.hub import IsPublished, NotAnAdapter
from selfspec.adapter.published import PublishedHead
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadSpec, Tensors
from selfspec.heads.kinds import HEADS, foreign_settings
from selfspec.heads.learning.recipe import Recipe, usual_vocabulary
from selfspec.hf.parts import ModelParts
from selfspec.loading.base import load_config
from selfspec.loading.fine_tunes import fine_tune_config, is_fine_tune, of_base
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import HUB_ARGUMENTS, MODEL_CONFIGS, explained, locate, pick
from selfspec.training.checkpoint import open_initial
from selfspec.utils.quoting import shell

INDEX_FILE = "model.safetensors.index.json"
MAX_ANCESTORS = 4  # cards may name each other
BASE_KEYS = "_name_or_path model_name"  # under which some trainers record the base in config.json


def open_start(name: str, model: PreTrainedConfig, loader: dict[str, Any]) -> Adapter:
    """Opens what `--init` names, for a model of this config."""
    try:
        return open_initial(name)
    except IsPublished:
        published = PublishedHead.open(locate(name, **_elsewhere(loader)))
        spec = published.spec(model.get_text_config(decoder=True))
        if spec.kind not in HEADS:
            raise SelfSpecError(
                f"{name} is a kind of head that selfspec cannot fit. Draft with it as it is: --adapter {shell(name)}."
            ) from None
        return _untrained(name, model, spec, published.read())
    except NotAnAdapter:
        place = _elsewhere(loader)
        if not Path(name).is_file() and any(map(locate(name, **place).has, MODEL_CONFIGS)):
            config = load_config(name, **place)
            for kind in HEADS.values():
                found = kind.may_ship_with(config) and _inherited_head(kind, name, place)
                if found:
                    return found
        raise


def find_start(
    model: str, loader: dict[str, Any], recipe: Recipe, named: str | None, say: Callable[[str], None]
) -> Adapter | None:
    """Finds the model's own head, unless the user has `named` another kind or set what only other kinds take."""
    config = load_config(model, **loader)
    for kind in (kind for kind in HEADS.values() if kind.is_shipped and named in (None, kind.kind)):
        if not named and (foreign_settings(recipe, kind) or not kind.may_ship_with(config)):
            continue
        try:
            found = _inherited_head(kind, model, loader)
            if found:
                if not is_fine_tune(model, **loader):
                    check_architecture(found.config.base, config, free=["vocab_size"])
                return found
            cause = f"{model} holds no {kind.title}, and records no base that does."
        except SelfSpecError as error:
            cause = f"No {kind.title} could be read for {model}. {error}"
        remedy = "If it is a fine-tune, name the model that has the head with --init BASE."
        if named:
            raise SelfSpecError(f"{cause} {remedy} Otherwise choose another --head.")
        say(f"{cause} {remedy} This run trains a new head of the default kind.")
    return None


def recorded_name(model: str) -> str:
    """An absolute path is found from any folder, and is never mistaken for a Hub id."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def describe_fine_tune(model: str, loader: dict[str, Any], parts: ModelParts) -> Lineage | None:
    """Returns what a head records if `model` is a peft fine-tune."""
    config = fine_tune_config(model, loader)
    if not config:
        return None
    return Lineage(
        name=Path(model).resolve().name if Path(model).exists() else model,
        base=recorded_name(config.base_model_name_or_path),
        is_on_a_copy=bool(loader.get("base")),
        untuned_weights=sample_linears(parts, is_untuned=True),
    )


def _inherited_head(kind: type[Head], model: str, loader: dict[str, Any]) -> Adapter | None:
    """Returns the nearest head in the model's line, as if it were an adapter that has had no training."""
    for name, place in _lineage(model, loader):
        config = load_config(name, **place)
        with explained(name):
            is_worth_a_look = kind.may_ship_with(config) or Path(name).is_dir()  # a download may be large
            found = is_worth_a_look and _read_head(kind, name, place, config)
        if found:
            return _untrained(name, config, *found)
    return None


def _untrained(name: str, config: PreTrainedConfig, spec: HeadSpec, tensors: Tensors) -> Adapter:
    fingerprint = Fingerprint(architecture=architecture(config), plain_weights=[], linear_weights=None)
    stored = AdapterConfig(
        base=Base(name=name, origin=recorded_name(name), fingerprint=fingerprint),
        exits=[spec],
        default_exit=spec.layer,
        vocabulary=usual_vocabulary(config.get_text_config(decoder=True).vocab_size),
        checksums={spec.kind: {key: checksum(tensor) for key, tensor in sorted(tensors.items())}},
    )
    return Adapter(stored, {spec.layer: tensors}, torch.zeros(0, dtype=torch.long))


def _read_head(
    kind: type[Head], name: str, place: dict[str, Any], config: PreTrainedConfig
) -> tuple[HeadSpec, Tensors] | None:
    """Of a model in shards, only those that hold the head are downloaded."""
    snapshot = locate(name, **place)
    depth = config.get_text_config(decoder=True).num_hidden_layers
    files = {"model.safetensors", f"{kind.kind}.safetensors"}
    if snapshot.has(INDEX_FILE):
        shards = json.loads((snapshot.fetch(INDEX_FILE) / INDEX_FILE).read_bytes()).get("weight_map", {})
        files |= {file for key, file in shards.items() if kind.is_shipped_tensor(key, depth)}
    return kind.shipped_with(snapshot.fetch(*filter(snapshot.has, sorted(files))), depth)


def _lineage(name: str, place: dict[str, Any]) -> Iterator[Place]:
    """Yields the model, the base that it records, that one's base, and so on. A LoRA's own files hold no head."""
    for _ in range(1 + MAX_ANCESTORS):
        if is_gguf(name):
            return
        lora = fine_tune_config(name, place)
        if lora:
            name, place = of_base(lora, place)
        yield name, place
        base = _recorded_base(name, place)
        if not base or base == name:
            return
        name = base
        place = _elsewhere(place)


def _recorded_base(name: str, place: dict[str, Any]) -> str | None:
    """Trainers write it into the model card, and some into the config."""
    snapshot = locate(name, **place)
    with explained(name):
        config = json.loads((snapshot.fetch("config.json") / "config.json").read_bytes())
        card = ""
        if snapshot.has(CARD_FILE):
            card = (snapshot.fetch(CARD_FILE) / CARD_FILE).read_text("utf-8-sig", "replace")
        try:
            named = ModelCard(card, ignore_metadata_errors=True).data.get("base_model") if "base_model" in card else []
        except YAMLError as error:
            raise ValueError(f"the header of its {CARD_FILE} is not YAML") from error
    records = [*(named if isinstance(named, list) else [named]), *map(config.get, BASE_KEYS.split())]
    return next((record for record in records if record and isinstance(record, str)), None)


def _elsewhere(loader: dict[str, Any]) -> dict[str, Any]:
    """A revision belongs to one model, and so does the trust in its code."""
    return pick(loader, HUB_ARGUMENTS)
