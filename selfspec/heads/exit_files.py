"""The names in an exit head's files, and the forms that older files have."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.heads.base import HeadSpec, Tensors

PEFT_PREFIX = "base_model.model."
FUSE = f"{PEFT_PREFIX}fuse.weight"


def read_unlisted_heads(tensors: Tensors, version: int) -> tuple[list[HeadSpec], Tensors]:
    """Finds an old checkpoint's heads from their tensors, and brings those to today's form."""
    ranks = {int(name.partition("/")[0]): len(tensor) for name, tensor in tensors.items() if ".lora_A" in name}
    specs = [HeadSpec(layer=layer, rank=rank) for layer, rank in sorted(ranks.items())]
    if version == 1:  # the run goes on as it began: with no third input for `fuse`, and no whitening for LoRA
        widths = {len(tensor) for name, tensor in tensors.items() if "/fuse." in name}
        for name, tensor in list(tensors.items()):
            if "/fuse." in name:
                tensors[name] = with_third_input(tensor)
            elif name.endswith("/whitener"):
                tensors[name] = F.pad(with_third_input(tensor), (0, 0, 0, len(tensor) // 2))
            elif ".lora_A" in name and tensor.shape[-1] in widths:
                tensors[name.partition(".lora_A")[0] + ".whitener"] = torch.eye(tensor.shape[-1])
    return specs, tensors


def with_third_input(fuse: Tensor) -> Tensor:
    """Format 1 had only the first two inputs. Zeros for the third leave the head's output as it was."""
    return F.pad(fuse, (0, fuse.shape[-1] // 2)) if fuse.ndim else fuse


def lora_settings(rank: int, targets: list[str]) -> dict[str, Any]:
    """Returns the arguments for peft's LoraConfig. Alpha equals the rank, so a layer's change is plain B @ A."""
    return {"r": rank, "lora_alpha": rank, "target_modules": targets, "modules_to_save": ["fuse"]}
