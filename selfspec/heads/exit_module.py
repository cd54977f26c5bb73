"""The weights of an exit head, and the forward that training and drafting share.

    states = [exit state of a token ; last-layer state of the one before]
    found  = the model's own attention, for queries that are guessed from the states
    y      = fuse([states ; found])

A larger head goes on through a draft layer: the model's last layer plus LoRA, with a cache layer of its own. Its
`fuse` also reads the exit state of the token before, so that this attention can repeat what followed an earlier token.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from selfspec.heads.base import HeadSpec
from selfspec.heads.borrowing import BorrowedAttention, Read, Rotations
from selfspec.heads.learning.batches import unit
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_last_layer, head_like, linear_names, plain_linear

QUERY = "attention.query"


class ExitModule(nn.Module):
    """peft wraps this for training. The stored tensors follow its names."""

    def __init__(self, parts: ModelParts, spec: HeadSpec) -> None:
        super().__init__()
        width = parts.config.hidden_size
        self.attention = BorrowedAttention(parts, spec.borrowed, 2 * width) if spec.borrowed else None
        self.twin = copy_last_layer(parts) if spec.has_layer else None  # the draft layer, under its stored name
        found = len(self.attention.gain) if self.attention else 0
        self.fuse = plain_linear(head_like(parts).new_zeros(width, (3 if self.twin else 2) * width + found))
        self.lora_targets = [f"twin.{name}" for name in linear_names(self.twin)] if self.twin else []
        if self.attention:
            self.lora_targets.append(QUERY)

    def inputs(
        self, exits: Tensor, finals_before: Tensor, exits_before: Tensor, lender: tuple[Rotations, Read]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the states and what was found, both [rows, tokens, features]."""
        read = [exits, finals_before, exits_before] if self.twin else [exits, finals_before]
        states = unit(torch.stack(read, -2)).flatten(-2)
        if not self.attention:
            return states, None
        return states, self.attention(states[..., : 2 * exits.shape[-1]], *lender)

    def forward(self, states: Tensor, found: Tensor | None, run_layer: Callable[[Tensor], Tensor]) -> Tensor:
        """`run_layer` brings the draft layer's mask and cache."""
        fused = self.fuse(states if found is None else torch.cat([states, found.to(states.dtype)], -1))
        return run_layer(fused) if self.twin else fused
