"""A head borrows some of the model's own attention, which knows already what to fetch from the text.

The keys and values lie in the model's cache. Only the queries are missing, and one matrix guesses them all. A drafted
token has no keys in those layers, so every node of a tree reads the committed text alone.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from selfspec.errors import SelfSpecError
from selfspec.hf.attention import additive_mask, grouped_attention
from selfspec.hf.parts import ModelParts
from selfspec.hf.rope import ROPES, rotate
from selfspec.hf.weights import head_like, plain_linear
from selfspec.utils.files import Record

MAX_HEADS = 256  # of one layer, and of one group
LEAST_VARIANCE = 0.01  # of its layer's; a head that always finds the same would only have its rounding blown up

Rotations = Callable[[int], Any]  # gives what a layer of the model takes to turn its queries
Read = Callable[[int, Tensor, Tensor], Tensor]  # takes a layer, its key heads and their queries


class Borrowed(Record):
    """Names the attention that a head borrows from one layer."""

    layer: int = Field(ge=0)
    key_heads: list[Annotated[int, Field(ge=0)]] = Field(min_length=1, max_length=MAX_HEADS)
    group: int = Field(ge=1, le=MAX_HEADS)  # queries for each key head
    rope: str | None  # how the layer turns its queries, if it does

    @field_validator("rope")
    @classmethod
    def _is_known(cls, rope: str | None) -> str | None:
        if rope is not None and rope not in ROPES:
            raise ValueError(f"there is no rope named {rope}")
        return rope

    @property
    def heads(self) -> int:
        return len(self.key_heads) * self.group


def widths(parts: ModelParts, borrowed: Borrowed) -> tuple[int, int]:
    """Counts the features of its queries, and of what they find."""
    shape = parts.kinds[borrowed.layer].shape if borrowed.layer < parts.depth else None
    if shape is None or max(borrowed.key_heads) >= shape.heads:
        raise SelfSpecError(
            f"The adapter reads attention in layer {borrowed.layer} that this model does not have. "
            "Use the adapter with the model it was made for, or make a new one with `selfspec train`."
        )
    return borrowed.heads * shape.key_size, borrowed.heads * shape.value_size


class BorrowedAttention(nn.Module):
    def __init__(self, parts: ModelParts, borrowed: Sequence[Borrowed], inputs: int) -> None:
        super().__init__()
        like = head_like(parts)
        self.borrowed = list(borrowed)
        self.key_heads = [torch.tensor(each.key_heads, device=like.device) for each in borrowed]
        self.query_widths = [widths(parts, each)[0] for each in borrowed]
        self.found_widths = [widths(parts, each)[1] for each in borrowed]
        self.query = plain_linear(like.new_zeros(sum(self.query_widths), inputs))
        # Values differ a hundredfold in size between layers, and lie far from zero. These two even that out.
        self.centre = nn.Parameter(like.new_zeros(sum(self.found_widths)), requires_grad=False)
        self.gain = nn.Parameter(like.new_zeros(sum(self.found_widths)), requires_grad=False)

    def forward(self, states: Tensor, rotations: Rotations, read: Read) -> Tensor:
        """Takes and returns [rows, tokens, features]."""
        found = self.find(self.query(states), rotations, read)
        return (found - self.centre.to(found.dtype)) * self.gain.to(found.dtype)

    def even_out(self, found: Tensor, total: Callable[[Tensor], Tensor]) -> None:
        """Gives each head's features a mean of 0 and a variance of 1 together. `total` sums over the processes."""
        found = found.float()
        count = total(found.new_tensor(len(found)))
        self.centre.copy_(total(found.sum(0)) / count)
        variances = total((found - self.centre).square().sum(0)) / count
        layers = zip(
            self.borrowed, variances.split(self.found_widths), self.gain.split(self.found_widths), strict=True
        )
        for each, own, gain in layers:
            by_head = own.view(each.heads, -1).mean(1, keepdim=True)
            gain.view(each.heads, -1).copy_((by_head + LEAST_VARIANCE * by_head.mean()).clamp(min=1e-8).rsqrt())

    def find(self, queries: Tensor, rotations: Rotations, read: Read) -> Tensor:
        found = []
        for each, key_heads, own in zip(
            self.borrowed, self.key_heads, queries.split(self.query_widths, -1), strict=True
        ):
            by_head = own.unflatten(-1, (each.heads, -1)).transpose(1, 2)
            if each.rope:
                by_head = rotate(by_head, rotations(each.layer), each.rope)
            found.append(read(each.layer, key_heads, by_head).transpose(1, 2).flatten(2))
        return torch.cat(found, -1)


def read_up_to(last: Tensor, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each token attends to the slots up to its `last`, [rows, tokens]. The rest are [rows, head, token, size]."""
    behind = last.clamp(min=0)[..., None] - torch.arange(keys.shape[2], device=last.device)
    sees = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    mixed, _ = grouped_attention(None, queries.to(keys), keys, values, additive_mask(sees, keys))
    return mixed.transpose(1, 2).to(queries)
