"""The exit head:  y = twin(fuse([exit state of a token ; last-layer state of the one before ; its exit state])).

The twin is the model's last layer plus LoRA. `y` goes through the model's own norm and LM head, and stands
in for the last-layer state where a token is not verified yet.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.heads.loading import check_shapes, for_drafting
from selfspec.models.packing import is_packed
from selfspec.models.parts import ModelParts
from selfspec.models.weights import copy_last_layer, head_like, linear_names, plain_linear

PEFT_PREFIX = "base_model.model."
FUSE = f"{PEFT_PREFIX}fuse.weight"


def unit(states: Tensor) -> Tensor:
    """The head sees only a state's direction: its length varies a hundredfold between tokens."""
    return F.rms_norm(states, states.shape[-1:], eps=1e-6)


class ExitHead(nn.Module):
    """The modules that peft wraps for training, and whose names the saved tensors follow."""

    def __init__(self, parts: ModelParts) -> None:
        super().__init__()
        width = parts.config.hidden_size
        self.fuse = plain_linear(head_like(parts).new_zeros(width, 3 * width))
        self.twin = copy_last_layer(parts)

    def forward(
        self, exits: Tensor, finals_before: Tensor, exits_before: Tensor, run_twin: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Training and drafting differ only in `run_twin`, which brings the twin's mask and cache."""
        return run_twin(self.fuse(unit(torch.stack([exits, finals_before, exits_before], -2)).flatten(-2)))

    @property
    def lora_targets(self) -> list[str]:
        return [f"twin.{name}" for name in linear_names(self.twin)]

    def check(self, rank: int, tensors: dict[str, Tensor]) -> None:
        """peft only warns about a missing tensor, and would leave it at its random start."""
        expected = {FUSE: tuple(self.fuse.weight.shape)}
        for name in self.lora_targets:
            outputs, inputs = self.get_parameter(f"{name}.weight").shape
            expected[f"{PEFT_PREFIX}{name}.lora_A.weight"] = (rank, inputs)
            expected[f"{PEFT_PREFIX}{name}.lora_B.weight"] = (outputs, rank)
        check_shapes(expected, tensors)

    @torch.no_grad()
    def merged(self, parts: ModelParts, tensors: dict[str, Tensor]) -> "ExitHead":
        """Made ready for drafting: LoRA is merged into a copy of the layer."""
        like, packed = head_like(parts), is_packed(parts.model)
        dtype = torch.bfloat16 if packed else like.dtype  # rounding the head changes only drafts
        self.fuse = plain_linear(tensors[FUSE].to(like.device, dtype))
        for name in self.lora_targets:
            a, b = (tensors[f"{PEFT_PREFIX}{name}.lora_{part}.weight"].to(like.device, torch.float32) for part in "AB")
            linear: Any = self.get_submodule(name)
            merged = linear.weight.to(torch.float32, copy=True).addmm_(b, a)
            self.set_submodule(name, plain_linear(merged.to(dtype), linear.bias))
        return for_drafting(self, parts)


def lora_settings(rank: int, targets: list[str]) -> dict[str, Any]:
    """Arguments for peft's LoraConfig. Alpha equals the rank, so a layer's change is plain B @ A."""
    return {"r": rank, "lora_alpha": rank, "target_modules": targets, "modules_to_save": ["fuse"]}


def with_third_input(fuse: Tensor) -> Tensor:
    """Format 1 had only the first two inputs. Zeros for the third leave the head's output as it was."""
    return F.pad(fuse, (0, fuse.shape[-1] // 2)) if fuse.ndim else fuse
