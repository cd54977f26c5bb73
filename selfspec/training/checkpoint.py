"""The state of an unfinished run, in two safetensors files: what changes, and the whiteners that never do."""

import json
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from selfspec.adapter.config import Exit, Fingerprint
from selfspec.adapter.files import checksum
from selfspec.errors import SelfSpecError
from selfspec.heads.exit import with_third_input
from selfspec.system.atomic import write_files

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
    identity: dict[str, Any]  # the run's settings, model and data
    chosen: list[str] = []  # the settings that its command gave; the others were the defaults of their day
    sizes: Sizes
    buffers: int = 0
    tokens: int = 0
    steps: int = 0
    scripts: list[int]  # taken by each process
    seconds: float = 0
    teacher_share: float = 0.4  # of the time that a buffer takes
    # Formats 1 and 2 have none of the rest.
    fingerprint: Fingerprint | None = None
    logits: list[float] | None = None  # the model's, after a fixed text: they depend on all of its weights
    exits: list[Exit] = []  # if there are none, they are exit heads, which their tensors describe
    checksums: dict[str, int] = {}  # tensor -> CRC-32
    # Names the run's own file, so that a run which replaces it leaves it whole until the last moment.
    whiteners: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")


def save_checkpoint(
    folder: Path, progress: Progress, tensors: dict[str, Tensor], whiteners: dict[str, Tensor]
) -> None:
    def checked(content: dict[str, Tensor]) -> dict[str, Tensor]:
        content = {name: tensor.detach().cpu().contiguous() for name, tensor in content.items()}
        progress.checksums = progress.checksums | {name: checksum(tensor) for name, tensor in content.items()}
        return content

    files = {}
    if progress.whiteners is None:
        progress.whiteners = uuid.uuid4().hex
        files[WHITENERS_FILE.format(progress.whiteners)] = save(
            checked(whiteners), {"format_version": str(FORMAT_VERSION)}
        )
    content = checked(tensors)
    write_files(folder, files | {CHECKPOINT_FILE: save(content, {"progress": progress.model_dump_json()})})
    _remove_whiteners(folder, keep=progress.whiteners)


def remove_checkpoint(folder: Path) -> None:
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    _remove_whiteners(folder)


def _remove_whiteners(folder: Path, keep: str | None = None) -> None:
    for path in folder.glob(WHITENERS_FILE.format("[0-9a-f]" * 32) + "*"):  # a killed run leaves a partial one
        if path.name != WHITENERS_FILE.format(keep):
            path.unlink()


def read_checkpoint(folder: Path, whiteners: bool = True) -> tuple[Progress, dict[str, Tensor]]:
    path = folder / CHECKPOINT_FILE
    try:
        with safe_open(path, "pt") as file:
            content = json.loads(file.metadata()["progress"])
        if (version := content["format_version"]) <= FORMAT_VERSION:
            progress = Progress.model_validate(content | {"format_version": FORMAT_VERSION})
            tensors = load_file(path)  # up to format 2, it holds the whiteners too
            if whiteners and progress.whiteners:
                tensors |= load_file(folder / WHITENERS_FILE.format(progress.whiteners))
            for name, tensor in tensors.items():
                if progress.checksums and checksum(tensor) != progress.checksums.get(name):
                    raise ValueError(f"the tensor {name} has changed")
            return progress, _from_format_1(tensors) if version == 1 else tensors
        fault = f"has format {version}, which needs a newer selfspec"
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        fault = f"is damaged ({error})"
    raise SelfSpecError(f"{path} {fault}. Otherwise {START_AGAIN}.")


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
