"""The state of an unfinished run, in two safetensors files: what changes, and the whiteners that never do."""

import json
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from selfspec.adapter.head import with_third_input
from selfspec.errors import SelfSpecError
from selfspec.runtime.atomic import write_files

FORMAT_VERSION = 3
CHECKPOINT_FILE = "checkpoint.safetensors"
WHITENERS_FILE = "whiteners-{}.safetensors"
START_AGAIN = "pass --overwrite to start again, or choose another --output"


class Sizes(BaseModel):
    """Fitted to the memory that was free at the start, and then kept, since they shape the result."""

    teacher_rows: int
    buffer_tokens: int
    step_tokens: int


class Progress(BaseModel):
    format_version: int = FORMAT_VERSION
    identity: dict[str, Any]  # what must be the same for a command to continue this run
    chosen: list[str] = []  # the settings that its command gave; the others were the defaults of their day
    sizes: Sizes
    buffers: int = 0
    tokens: int = 0
    steps: int = 0
    scripts: list[int]  # taken by each process
    seconds: float = 0
    teacher_share: float = 0.4  # of the time that a buffer takes
    # Names the run's own file, so that a run which replaces it leaves it whole until the last moment.
    whiteners: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")


def save_checkpoint(
    folder: Path, progress: Progress, tensors: dict[str, Tensor], whiteners: dict[str, Tensor]
) -> None:
    files = {}
    if progress.whiteners is None:
        progress.whiteners = uuid.uuid4().hex
        files[WHITENERS_FILE.format(progress.whiteners)] = _encode(whiteners, {"format_version": str(FORMAT_VERSION)})
    write_files(folder, files | {CHECKPOINT_FILE: _encode(tensors, {"progress": progress.model_dump_json()})})
    _remove_whiteners(folder, keep=progress.whiteners)


def remove_checkpoint(folder: Path) -> None:
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    _remove_whiteners(folder)


def _encode(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, metadata)


def _remove_whiteners(folder: Path, keep: str | None = None) -> None:
    for path in folder.glob(WHITENERS_FILE.format("[0-9a-f]" * 32) + "*"):  # a killed run leaves a partial one
        if path.name != WHITENERS_FILE.format(keep):
            path.unlink()


def read_progress(
    folder: Path, identity: dict[str, Any], overwrite: bool, defaults: Collection[str] = ()
) -> Progress | None:
    """The progress of the run to continue, if there is one. A default may have changed since it began."""
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            content = json.loads(file.metadata()["progress"])
        fault = f"has format {content['format_version']}, which needs a newer selfspec"
        if content["format_version"] <= FORMAT_VERSION:
            progress = Progress.model_validate(content | {"format_version": FORMAT_VERSION})
            unstated = set(defaults) - set(progress.chosen)
            theirs = {key: value for key, value in progress.identity.items() if key not in unstated}
            changed = [
                f"{key} was {theirs[key]}" for key in theirs if key in identity and theirs[key] != identity[key]
            ]
            if not changed:
                if progress.whiteners:
                    safe_open(folder / WHITENERS_FILE.format(progress.whiteners), "pt")
                return progress
            fault = f"belongs to a run with other settings ({'; '.join(changed)}). Repeat that command to finish it"
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        fault = f"is damaged ({error})"
    if overwrite:
        return None
    raise SelfSpecError(f"{path} {fault}. Otherwise {START_AGAIN}.")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Up to format 2, the one file held the whiteners too."""
    with safe_open(folder / CHECKPOINT_FILE, "pt") as file:
        progress = json.loads(file.metadata()["progress"])
    names = [CHECKPOINT_FILE]
    if whiteners := progress.get("whiteners"):
        names.append(WHITENERS_FILE.format(whiteners))
    tensors = {key: tensor.clone() for name in names for key, tensor in load_file(folder / name).items()}
    return _from_format_1(tensors) if progress["format_version"] == 1 else tensors


def _from_format_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The run goes on as it began: with no third input for `fuse`, and no whitening for LoRA."""
    widths = {len(tensor) for name, tensor in tensors.items() if "/fuse." in name}
    for name, tensor in list(tensors.items()):
        if "/fuse." in name:
            tensors[name] = with_third_input(tensor)
        elif name.endswith("/whitener"):
            tensors[name] = F.pad(with_third_input(tensor), (0, 0, 0, len(tensor) // 2))
        elif ".lora_A" in name and tensor.shape[-1] in widths:
            tensors[name.partition(".lora_A")[0] + ".whitener"] = torch.eye(tensor.shape[-1])
    return tensors
