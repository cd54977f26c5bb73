"""An adapter is saved as a folder of JSON and safetensors files, and loaded from one."""

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from selfspec.adapter.card import CARD_FILE, is_unedited, model_card
from selfspec.adapter.config import FORMAT_VERSION, AdapterConfig, Base, is_path, present_name, seen_from
from selfspec.errors import SelfSpecError, describe_invalid
from selfspec.heads.base import Head, HeadSpec, Tensors
from selfspec.heads.drafting import HeadSet
from selfspec.heads.vocabulary import commonest
from selfspec.hf.parts import ModelParts
from selfspec.utils.files import json_bytes, write_files

CONFIG_FILE = "selfspec_config.json"
VOCABULARY_FILE = "vocabulary.safetensors"
MAX_CONFIG_BYTES = 1 << 20
RESTORE = "Download or copy the adapter again, or make a new one with `selfspec train`."


@dataclass(frozen=True)
class Adapter:
    config: AdapterConfig
    heads: dict[int, Tensors]  # by each head's layer
    token_counts: Tensor  # [vocabulary size]: how often each token occurred in training, or once stored, its tier
    card: bytes | None = None  # if a person wrote or edited it
    moved_from: str | None = None  # where its local base lay before the two were moved

    @property
    def head_set(self) -> HeadSet:
        config = self.config
        return HeadSet(
            config.exits, config.default_exit, self.token_counts, config.vocabulary, self._load_head, config.kind
        )

    def _load_head(self, parts: ModelParts, spec: HeadSpec) -> Head:
        head = self.config.kind(parts, spec)
        head.load(self.heads[spec.layer])
        return head

    def check(self, parts: ModelParts) -> None:
        """Checks that every tensor fits this model."""
        for spec in self.config.exits:
            self.config.kind(parts, spec).check(self.heads[spec.layer])

    def with_vocabulary(self, size: int) -> "Adapter":
        """Suits it to a fine-tune that has added tokens. No tensor of a head depends on their number."""
        config = self.config.model_dump()
        config["base"]["fingerprint"]["architecture"]["vocab_size"] = size
        counts = F.pad(self.token_counts, (0, size - len(self.token_counts)))
        return replace(self, config=AdapterConfig.model_validate(config), token_counts=counts)

    def without_local_path(self) -> "Adapter":
        """Returns a copy that is fit for other people's eyes."""
        base = self.config.base
        if base.is_local:
            base = base.model_copy(update={"name": None, "relative": None, "stamp": None})
        if is_path(base.origin):
            base = base.model_copy(update={"origin": None})
        if base.fine_tune and is_path(base.fine_tune.base):
            base = base.model_copy(update={"fine_tune": base.fine_tune.model_copy(update={"base": None})})
        exits = [spec.model_copy(update={"design": _without_paths(spec.design)}) for spec in self.config.exits]
        return replace(self, config=self.config.model_copy(update={"base": base, "exits": exits}), moved_from=None)

    def with_base(self, base: Base) -> "Adapter":
        return replace(self, config=self.config.model_copy(update={"base": base}))


def _without_paths(value: Any) -> Any:
    """A published head's config may say where its model lay."""
    if isinstance(value, dict):
        return {key: _without_paths(part) for key, part in value.items()}
    return None if isinstance(value, str) and is_path(value) else value


def data_files(config: AdapterConfig) -> list[str]:
    """Lists what loading needs besides the config."""
    return [VOCABULARY_FILE, *map(config.kind.tensor_file, config.exits)]


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def adapter_files(adapter: Adapter) -> dict[str, bytes]:
    """Returns every file by its relative path.

    The config comes last, since it marks a folder as a finished adapter.
    """
    kind = adapter.config.kind
    specs = adapter.config.exits
    tensors = {kind.tensor_file(spec): adapter.heads[spec.layer] for spec in specs}
    tensors[VOCABULARY_FILE] = {"token_counts": _tiers(adapter)}
    files = {name: save(content, {"format": "pt"}) for name, content in tensors.items()}
    for spec in specs:
        described = kind.json_files(spec, adapter.heads[spec.layer], adapter.config.base.name)
        files |= {name: json_bytes(content) for name, content in described.items()}
    checksums = {name: {key: checksum(t) for key, t in sorted(content.items())} for name, content in tensors.items()}
    config = adapter.config.model_dump() | {"checksums": checksums, "format_version": kind.format_version}
    return files | {CONFIG_FILE: json_bytes(config)}


def _tiers(adapter: Adapter) -> Tensor:
    """Counts would tell of users' texts. This says only which tokens are drafted, and `commonest` finds those."""
    size = adapter.config.vocabulary
    tiers = torch.zeros(len(adapter.token_counts), dtype=torch.int32)
    for drafted in {size, size * adapter.config.kind.export_width}:
        tiers[commonest(adapter.token_counts, drafted)] += 1
    return tiers


def save_adapter(adapter: Adapter, folder: Path) -> None:
    card = {CARD_FILE: adapter.card or model_card(adapter.config).encode()} if may_write_card(folder) else {}
    write_files(folder, card | adapter_files(adapter.with_base(seen_from(folder, adapter.config.base))))


def may_write_card(folder: Path) -> bool:
    """A card that a person wrote is never overwritten."""
    try:
        return is_unedited((folder / CARD_FILE).read_bytes(), read_config(folder))
    except (FileNotFoundError, NotADirectoryError):
        return True
    except (OSError, SelfSpecError):
        return False


def read_config(folder: Path) -> AdapterConfig:
    path = folder / CONFIG_FILE
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_CONFIG_BYTES >> 20} MB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SelfSpecError(f"{path} cannot be read ({error}). {RESTORE}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise SelfSpecError(f"{path} has no valid format_version. {RESTORE}")
    if version > FORMAT_VERSION:
        raise SelfSpecError(
            f"{path} has format {version}, but this selfspec reads up to {FORMAT_VERSION}. Upgrade it."
        )
    try:
        return AdapterConfig.model_validate(content)
    except ValidationError as error:
        raise SelfSpecError(f"{path} is damaged ({describe_invalid(error)}). {RESTORE}") from error


def load_adapter(folder: Path) -> Adapter:
    config = read_config(folder)
    heads = {}
    for spec in config.exits:
        tensors = _load_tensors(folder, config.kind.tensor_file(spec), config)
        heads[spec.layer] = config.kind.upgrade(tensors, config.format_version)
    counts = _load_tensors(folder, VOCABULARY_FILE, config).get("token_counts")
    if counts is None or counts.shape != (config.base.fingerprint.architecture.get("vocab_size"),):
        raise SelfSpecError(f"{folder / VOCABULARY_FILE} does not fit the adapter's vocabulary size. {RESTORE}")
    name = present_name(folder, config.base)
    card = folder / CARD_FILE
    base = config.base.model_copy(update={"name": name, "relative": None, "stamp": None})
    return Adapter(
        config.model_copy(update={"format_version": config.kind.format_version, "base": base}),
        heads,
        counts,
        card=card.read_bytes() if card.is_file() and not is_unedited(card.read_bytes(), config) else None,
        moved_from=config.base.name if name != config.base.name else None,
    )


def _load_tensors(folder: Path, name: str, config: AdapterConfig) -> dict[str, Tensor]:
    path = folder / name
    try:
        # Cloned, because saving over the folder must not change a loaded adapter.
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise SelfSpecError(f"{path} is missing or damaged ({error}). {RESTORE}") from error
    for key, expected in config.checksums.get(name, {}).items():
        if key not in tensors:
            raise SelfSpecError(f"{path} lacks the tensor {key}. {RESTORE}")
        if checksum(tensors[key]) != expected or not tensors[key].isfinite().all():
            raise SelfSpecError(f"The tensor {key} in {path} is damaged. {RESTORE}")
    return tensors
