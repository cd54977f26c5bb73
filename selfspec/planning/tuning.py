"""Keeps what `selfspec tune` found, and for a while the costs that a load has measured."""

import logging
import time
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import torch
from pydantic import ValidationError, model_validator

from selfspec.adapter.config import Record
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import architecture
from selfspec.engine.protocols import Backend
from selfspec.errors import SelfSpecError
from selfspec.models.packing import is_packed, is_quantized, packed_modules
from selfspec.planning.costs import Costs
from selfspec.planning.plan import MAX_DRAFT_SIZE, Plan
from selfspec.system.atomic import write_files
from selfspec.system.machine import cache_folder, describe, digest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
COSTS_LAST = 7 * 24 * 3600  # seconds; a load may have met a busy machine


class Tuning(Record):
    format_version: int = FORMAT_VERSION
    costs: Costs
    exit_layer: int  # 0 without a head
    plan: Plan | None = None  # the fastest fixed shape at batch 1, where one was measured

    @model_validator(mode="after")
    def _is_sound(self) -> "Tuning":
        if any(min(c.reading, c.attending, c.head, c.layer) < 0 for c in (self.costs, self.costs.low_bit) if c):
            raise ValueError("a cost is negative")
        if self.plan and not 1 <= min(self.plan.width, self.plan.size) <= max(astuple(self.plan)) <= MAX_DRAFT_SIZE:
            raise ValueError("the plan is out of range")
        return self


def tuning_keys(backend: Backend, adapter: Adapter | None) -> list[str]:
    """Best first. The later ones tell fewer widths of weights apart; released versions stored tunings under them."""
    parts, model = backend.parts, backend.parts.model
    weights = (parts.dtype, is_packed(model), str(getattr(model.config, "quantization_config", None)))
    placement = (describe(parts.device), str(getattr(model, "hf_device_map", None)), *backend.traits.tuning_key)
    heads = adapter and [(exit.layer, exit.rank, exit.agreement) for exit in adapter.config.exits]
    shared = digest(architecture(model.config), weights, placement, heads, adapter and adapter.config.vocabulary)
    if not (bits := {part.matrix.bits for part in packed_modules(model)}):
        return [shared]
    keys, blind = [digest(shared, sorted(bits))], []
    if not is_quantized(model):
        keys.append(digest(shared, sorted({2 if size <= 16 else 4 for size in bits})))
        blind.append(shared)
    return [*(digest(key, "low-bit") for key in keys if backend.low_bit), *keys, *blind]


def tuning_path(key: str) -> Path:
    return cache_folder() / f"tuning-{key}.json"


def save_tuning(key: str, tuning: Tuning) -> Path:
    try:
        path = tuning_path(key)
    except OSError as error:
        raise SelfSpecError(f"The tuning cannot be stored: {error}. Set SELFSPEC_CACHE to a folder.") from error
    _write(path, tuning)
    return path


def find_tuning(keys: list[str], exits: list[int]) -> Tuning | None:
    """What `selfspec tune` stored, or else what a recent load measured."""
    with suppress(OSError):  # a machine may have no cache folder
        for path in filter(Path.exists, map(tuning_path, keys)):
            if tuning := _read(path, exits):
                return tuning
            logger.warning("%s cannot be used, so costs are measured afresh. Run `selfspec tune` to replace it.", path)
        path, now = _costs_path(keys[0]), time.time()
        installed = max(Path(file).stat().st_mtime for file in (__file__, torch.__file__))  # new code has new costs
        if max(installed, now - COSTS_LAST) < path.stat().st_mtime < now + COSTS_LAST:
            return _read(path, exits)
    return None


def keep_costs(key: str, measured: Tuning) -> Tuning:
    """Returns `measured`. Where it cannot be written, the next load measures too."""
    with suppress(OSError, SelfSpecError):
        _write(_costs_path(key), measured)
    return measured


def _costs_path(key: str) -> Path:
    return cache_folder() / f"costs-{key}.json"


def _write(path: Path, tuning: Tuning) -> None:
    write_files(path.parent, {path.name: tuning.model_dump_json(indent=2).encode()})


def _read(path: Path, exits: list[int]) -> Tuning | None:
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    return tuning if tuning.format_version == FORMAT_VERSION and tuning.exit_layer in (exits or [0]) else None
