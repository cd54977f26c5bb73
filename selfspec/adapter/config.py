"""`selfspec_config.json` describes the heads, and recognises their base across dtypes, quantisation and moves."""

import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, model_validator
from transformers import PreTrainedConfig

from selfspec.backends.cpu.packing import is_quantized
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadSpec
from selfspec.heads.kinds import HEADS, head_type
from selfspec.heads.learning.recipe import MAX_EXITS
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_norm, head_like, linear_names, read_weight
from selfspec.utils.files import Record

FORMAT_VERSION = 6  # the newest that is read. A file gets its kind's `format_version`.
SHAPE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SAMPLE = 24  # weights taken from each tensor
ROUNDING = 0.01  # above bfloat16's relative step, so a change of dtype passes
TUNED = 0.5  # relative distance of embeddings; unrelated ones lie 1.4 apart
STAMP_BYTES = 1 << 16  # bytes of each file


class Fingerprint(Record):
    architecture: dict[str, Any]
    plain_weights: list[float]  # from tensors that quantisation leaves alone
    linear_weights: list[float] | None  # None for a quantised model


class Lineage(Record):
    """This much is known of a peft fine-tune even where its files are not."""

    name: str  # its Hub id, or the last part of its path
    base: str | None  # what it lay on in training: a Hub id or a folder
    is_on_a_copy: bool = False  # whether the user named that in place of its own
    untuned_weights: list[float] | None = None  # the fingerprint's `linear_weights`, without the fine-tune


class Base(Record):
    name: str | None  # a Hub id or a folder
    revision: str | None = None
    commit: str | None = None  # that the head was trained on; loading follows `revision`
    license: str | None = None
    is_fine_tune: bool = False  # of peft, which lies apart from its own base
    fine_tune: Lineage | None = None
    relative: str | None = None  # a local base's path from the adapter's folder
    stamp: int | None = None  # a CRC-32 of samples of a local base's files
    origin: str | None = None  # the model with which the head came, if it was only tuned
    fingerprint: Fingerprint

    @property
    def is_local(self) -> bool:
        return is_path(self.name)


def is_path(name: str | None) -> bool:
    """Folders are recorded as absolute paths, of any system."""
    return bool(name and (name.startswith("/") or "\\" in name or Path(name).is_absolute()))


class Training(Record):
    """The budget is summed over all runs that this adapter continues."""

    tokens: int = 0
    minutes: float = 0
    hardware: str = ""
    recipe: dict[str, Any] = Field(default={})


class Speed(Record):
    """Speed is measured at the end of training, greedy, on held-out prompts."""

    tokens_per_round: float
    over_plain: float  # which includes the gain from n-gram lookup
    over_no_head: float | None = None  # the head's own gain
    hardware: str


class AdapterConfig(Record):
    format_version: int = FORMAT_VERSION
    base: Base
    exits: list[HeadSpec] = Field(min_length=1, max_length=MAX_EXITS)  # the heads, all of one kind
    default_exit: int  # the layer of one of them
    vocabulary: int = Field(ge=1)  # how many of the commonest tokens the heads choose from
    training: Training = Training()
    speed: Speed | None = None
    checksums: dict[str, dict[str, int]] = Field(default={})  # file -> tensor -> CRC-32

    @model_validator(mode="after")
    def _is_sound(self) -> "AdapterConfig":
        if self.default_exit not in [spec.layer for spec in self.exits]:
            raise ValueError(f"default_exit {self.default_exit} is not among the exits")
        if len({spec.layer for spec in self.exits}) < len(self.exits):
            raise ValueError("an exit is listed twice")
        if len({spec.kind for spec in self.exits}) > 1:
            raise ValueError("the heads are of several kinds")
        depth = self.base.fingerprint.architecture.get("num_hidden_layers")
        for spec in self.exits:
            if spec.kind in HEADS:  # an unknown one is no damage
                self.kind.check_spec(spec, depth if isinstance(depth, int) else None)
        return self

    @property
    def kind(self) -> type[Head]:
        return head_type(self.exits[0].kind)


def architecture(config: PreTrainedConfig) -> dict[str, object]:
    text = config.get_text_config(decoder=True)
    return {name: getattr(text, name, None) for name in SHAPE}


@torch.no_grad()
def take_fingerprint(parts: ModelParts) -> Fingerprint:
    plain = [_embedding(parts, parts.config.vocab_size), *copy_norm(parts).parameters()]
    linear = sample_linears(parts)
    return Fingerprint(architecture=architecture(parts.config), plain_weights=_sample(plain), linear_weights=linear)


def sample_linears(parts: ModelParts, is_untuned: bool = False) -> list[float] | None:
    """Returns the first weights of three matrices in the middle layer, or None for a quantised model."""
    if is_quantized(parts.model):
        return None
    layer = parts.layers[parts.depth // 2]
    linears = [layer.get_submodule(name) for name in linear_names(layer)[:3]]
    if is_untuned:
        linears = [getattr(linear, "base_layer", linear) for linear in linears]
    return _sample([read_weight(linear, head_like(parts))[0] for linear in linears])


def _embedding(parts: ModelParts, vocabulary_size: int) -> torch.Tensor:
    return parts.embedding(torch.tensor([vocabulary_size // 3], device=parts.device))


@torch.no_grad()
def is_related(theirs: Fingerprint, parts: ModelParts) -> bool:
    """Tells whether the model is theirs or a fine-tune of it, which may have added tokens."""
    ours = architecture(parts.config)
    size = theirs.architecture["vocab_size"]
    if ours | {"vocab_size": size} != theirs.architecture or parts.config.vocab_size < size:
        return False
    before = torch.tensor(theirs.plain_weights[:SAMPLE])
    now = torch.tensor(_sample([_embedding(parts, size)]))
    return bool((now - before).norm() <= TUNED * before.norm())


def _sample(tensors: list[torch.Tensor]) -> list[float]:
    return [float(f"{value:.5g}") for tensor in tensors for value in tensor.flatten()[:SAMPLE].tolist()]


def check_architecture(base: Base, config: PreTrainedConfig, free: Collection[str] = ()) -> None:
    theirs = base.fingerprint.architecture
    ours = {key: size for key, size in architecture(config).items() if key not in free}
    differences = [f"{key} {theirs.get(key)}, not {ours[key]}" for key in ours if theirs.get(key) != ours[key]]
    if differences:
        raise SelfSpecError(
            f"The adapter was made for {base.name or 'another model'}, whose architecture differs "
            f"({'; '.join(differences)}). Use it with that model, or make one for this model with `selfspec train`."
        )


def same_weights(theirs: Fingerprint, ours: Fingerprint) -> bool:
    pairs = [(theirs.plain_weights, ours.plain_weights), (theirs.linear_weights, ours.linear_weights)]
    slack = 1e-5
    if theirs.linear_weights is None or ours.linear_weights is None:  # the embedding may be in 8 bits
        slack += 2 * ROUNDING * max(map(abs, ours.plain_weights[:SAMPLE]), default=0)
    return theirs.architecture == ours.architecture and all(
        len(a) == len(b) and torch.allclose(torch.tensor(a), torch.tensor(b), rtol=ROUNDING, atol=slack)
        for a, b in pairs
        if a is not None and b is not None
    )


def seen_from(folder: Path, base: Base) -> Base:
    """Returns the base as `folder` stores it, so that a local one is found again after the two have been moved."""
    path = Path(str(base.name))
    if base.is_local and path.exists():
        with suppress(OSError, ValueError):  # Windows has no path from one drive to another
            relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
            return base.model_copy(update={"relative": relative, "stamp": _stamp(path)})
    return base


def present_name(folder: Path, base: Base) -> str | None:
    """If a model lies both beside the head and at the recorded path, its stamp tells which is the base."""
    if not (base.is_local and base.relative):
        return base.name
    with suppress(OSError, ValueError):
        places = [path for path in ((folder / base.relative).resolve(), Path(str(base.name))) if path.exists()]
        return str(min(places, key=lambda path: _stamp(path) != base.stamp))
    return base.name


def _stamp(model: Path) -> int:
    stamp = 0
    files = [model] if model.is_file() else sorted([*model.glob("*.safetensors"), *model.glob("*model*.bin")])
    for path in files:
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            stamp = zlib.crc32(file.read(STAMP_BYTES), stamp)
    return stamp
