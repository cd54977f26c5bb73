"""An adapter in memory, and as a folder of JSON and safetensors files."""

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
from selfspec.adapter.config import EXIT_FORMAT, FORMAT_VERSION, AdapterConfig, Base, Exit
from selfspec.adapter.moving import present_name, seen_from
from selfspec.errors import SelfSpecError, describe_invalid
from selfspec.heads.exit import FUSE, PEFT_PREFIX, lora_settings, with_third_input
from selfspec.system.atomic import write_files

CONFIG_FILE = "selfspec_config.json"
VOCABULARY_FILE = "vocabulary.safetensors"
MAX_CONFIG_BYTES = 1 << 20
RESTORE = "Download or copy the adapter again, or make a new one with `selfspec train`."


@dataclass(frozen=True)
class Adapter:
    config: AdapterConfig
    heads: dict[int, dict[str, Tensor]]  # exit layer -> tensors, under peft's names or else the engines'
    token_counts: Tensor  # [vocabulary size]: how often each token occurred in the training text
    native: Any = None  # the checkpoint's own MTP head, if that is all that it stands for; it has no files then
    card: bytes | None = None  # if a person wrote or edited it
    moved_from: str | None = None  # where its local base lay before the two were moved

    @property
    def exits(self) -> list[Exit]:
        """The default exit first."""
        return sorted(self.config.exits, key=lambda exit: exit.layer != self.config.default_exit)

    def with_vocabulary(self, size: int) -> "Adapter":
        """For a fine-tune that has added tokens. No tensor of a head depends on their number."""
        config = self.config.model_dump()
        config["base"]["fingerprint"]["architecture"]["vocab_size"] = size
        counts = F.pad(self.token_counts, (0, size - len(self.token_counts)))
        return replace(self, config=AdapterConfig.model_validate(config), token_counts=counts)

    def without_local_path(self) -> "Adapter":
        """For other people's eyes."""
        if not self.config.base.is_local:
            return self
        base = self.config.base.model_copy(update=dict.fromkeys(("name", "relative", "stamp")))
        return replace(self.with_base(base), moved_from=None)

    def with_base(self, base: Base) -> "Adapter":
        return replace(self, config=self.config.model_copy(update={"base": base}))


def _head_file(layer: int) -> str:
    return f"exit-{layer}/adapter_model.safetensors" if layer else "eagle3.safetensors"


def data_files(config: AdapterConfig) -> list[str]:
    """What loading needs besides the config."""
    return [VOCABULARY_FILE, *(_head_file(exit.layer) for exit in config.exits)]


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def adapter_files(adapter: Adapter) -> dict[str, bytes]:
    """Every file by its relative path. The config comes last, since it marks a folder as a finished adapter."""
    from peft import LoraConfig

    tensors = {_head_file(layer): head for layer, head in adapter.heads.items()}
    tensors[VOCABULARY_FILE] = {"token_counts": adapter.token_counts}
    files = {name: save(content, {"format": "pt"}) for name, content in tensors.items()}
    for exit in [] if adapter.config.is_eagle3 else adapter.config.exits:
        names = (name.removeprefix(PEFT_PREFIX) for name in adapter.heads[exit.layer] if ".lora_A" in name)
        targets = sorted(name.removesuffix(".lora_A.weight") for name in names)
        lora = LoraConfig(**lora_settings(exit.rank, targets), base_model_name_or_path=adapter.config.base.name)
        files[f"exit-{exit.layer}/adapter_config.json"] = _json(lora.to_dict() | {"target_modules": targets})
    checksums = {name: {key: checksum(t) for key, t in sorted(content.items())} for name, content in tensors.items()}
    config = adapter.config.model_dump() | {"checksums": checksums}
    files[CONFIG_FILE] = _json(
        config | {"format_version": FORMAT_VERSION if adapter.config.is_eagle3 else EXIT_FORMAT}
    )
    return files


def _json(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def save_adapter(adapter: Adapter, folder: Path) -> None:
    card = {CARD_FILE: adapter.card or model_card(adapter.config).encode()} if may_write_card(folder) else {}
    write_files(folder, card | adapter_files(adapter.with_base(seen_from(folder, adapter.config.base))))


def may_write_card(folder: Path) -> bool:
    """Never over what a person wrote."""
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
    depth = config.base.fingerprint.architecture.get("num_hidden_layers")
    for exit in config.exits:
        if isinstance(depth, int) and not exit.design:
            check_exit_layer(exit.layer, depth)
    heads = {exit.layer: _load_tensors(folder, _head_file(exit.layer), config) for exit in config.exits}
    counts = _load_tensors(folder, VOCABULARY_FILE, config).get("token_counts")
    if counts is None or counts.shape != (config.base.fingerprint.architecture.get("vocab_size"),):
        raise SelfSpecError(f"{folder / VOCABULARY_FILE} does not fit the adapter's vocabulary size. {RESTORE}")
    if config.format_version == 1:
        for head in heads.values():
            if FUSE in head:  # a missing tensor is reported when the head is built
                head[FUSE] = with_third_input(head[FUSE])
    name, card = present_name(folder, config.base), folder / CARD_FILE
    base = config.base.model_copy(update={"name": name, "relative": None, "stamp": None})
    return Adapter(
        config.model_copy(update={"format_version": FORMAT_VERSION, "base": base}),
        heads,
        counts,
        card=card.read_bytes() if card.is_file() and not is_unedited(card.read_bytes(), config) else None,
        moved_from=config.base.name if name != config.base.name else None,
    )


def check_exit_layer(layer: int, depth: int) -> None:
    if not 1 <= layer < depth:
        raise SelfSpecError(
            f"Exit layer {layer} is out of range: the model has {depth} layers, so choose from 1 to {depth - 1}."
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
