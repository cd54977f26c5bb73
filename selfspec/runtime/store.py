"""The one key-value cache that drafting and verifying share.

Each row holds its tokens without padding, so a committed token's slot is its position. A round's tree
follows in the next slots, and `move` closes up the accepted path.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

GROWTH = 256  # slots


@dataclass(frozen=True)
class Span:
    """The tokens of one pass: where each is written, and what each sees."""

    positions: Tensor  # [batch, tokens]
    slots: Tensor  # [batch, tokens]
    prefix: Tensor  # [batch, tokens]: a token sees the slots below this...
    branch: Tensor | None  # [batch, tokens, nodes]: ...and slot prefix + n where this is true
    extent: int  # no slot reaches this, known without reading the device
    first: Tensor | None = None  # [batch]: slots below this are empty
    ends_the_text: bool = False  # every row is plain text whose last token has the last slot of the extent

    @classmethod
    def causal(cls, positions: Tensor, extent: int, first: Tensor | None = None) -> "Span":
        return cls(positions, positions, positions + 1, None, extent, first)


@dataclass(frozen=True)
class Layout:
    """What one layer stores for a token."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Region:
    """The same part of several tensors, to be saved and put back."""

    tensors: Sequence[Tensor] = ()
    index: tuple[slice | Tensor, ...] = ()

    def read(self) -> list[Tensor]:
        return [tensor[self.index] for tensor in self.tensors]

    def write(self, saved: list[Tensor]) -> None:
        for tensor, part in zip(self.tensors, saved, strict=True):
            tensor[self.index] = part


class Store:
    """Keys, values and hidden states, all shaped [layer, batch, head, slot, size].

    Neighbouring layers that are alike share a tensor, so that one operation moves them all. Compiled
    rounds want `stacked=False`, because a compiler may copy a whole tensor to update a part of it.
    """

    def __init__(
        self, layouts: Sequence[Layout], batch: int, capacity: int, *, states: int, width: int, stacked: bool = True
    ) -> None:
        def zeros(count: int, heads: int, size: int, like: Layout) -> Tensor:
            return torch.zeros(count, batch, heads, capacity, size, dtype=like.dtype, device=like.device)

        runs = [list(run) for _, run in groupby(layouts)] if stacked else [[layout] for layout in layouts]
        self.address = [(block, offset) for block, run in enumerate(runs) for offset in range(len(run))]
        self.keys = [zeros(len(run), run[0].heads, run[0].key_size, run[0]) for run in runs]
        self.values = [zeros(len(run), run[0].heads, run[0].value_size, run[0]) for run in runs]
        self.states = [zeros(1, 1, width, layouts[-1]) for _ in range(states)]
        self.rows = torch.arange(batch, device=layouts[0].device)[:, None]

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[3]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.keys, *self.values, *self.states]

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Keys and values, [batch, head, slot, size]."""
        block, offset = self.address[index]
        return self.keys[block][offset], self.values[block][offset]

    def write(self, index: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        block, offset = self.address[index]
        rows, slots = self.rows.to(keys.device), slots.to(keys.device)
        layer = torch.full_like(rows, offset)  # a number would make a view, which a compiler updates by copying it
        for target, source in ((self.keys[block], keys), (self.values[block], values)):
            target[layer, rows, :, slots] = source.transpose(1, 2).to(target.dtype)

    def write_state(self, index: int, slots: Tensor, states: Tensor) -> None:
        target = self.states[index]
        target[0, self.rows.to(target.device), 0, slots.to(target.device)] = states.to(target)

    def read_state(self, index: int, slots: Tensor) -> Tensor:
        source = self.states[index]
        return source[0, self.rows.to(source.device), 0, slots.to(source.device)]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copies slots to slots, both [batch, count], in every layer."""
        for tensor in self.tensors:
            rows = self.rows.to(tensor.device)
            tensor[:, rows, :, targets.to(tensor.device)] = tensor[:, rows, :, sources.to(tensor.device)]

    def reserve(self, slots: int) -> None:
        if slots > self.capacity:
            self.resize(slots + max(GROWTH, self.capacity // 4))

    def resize(self, capacity: int) -> None:
        extra = capacity - self.capacity
        self._replace(lambda tensor: torch.nn.functional.pad(tensor, (0, 0, 0, extra)))

    def around(self, lengths: Tensor, reach: int) -> Region:
        """The slots within `reach` of each row's length, [batch, 1]."""
        slots = lengths + torch.arange(-reach, reach + 1, device=lengths.device)
        return Region(self.tensors, (slice(None), self.rows, slice(None), slots.clamp(0, self.capacity - 1)))

    def keep_rows(self, rows: list[int]) -> None:
        self._replace(lambda tensor: tensor[:, rows].contiguous())
        self.rows = self.rows[: len(rows)]

    def row(self, row: int) -> "Store":
        """One row, sharing this store's memory."""
        view = copy.copy(self)
        view._replace(lambda tensor: tensor[:, row : row + 1])
        view.rows = self.rows[:1]
        return view

    def _replace(self, change: Callable[[Tensor], Tensor]) -> None:
        self.keys = [change(tensor) for tensor in self.keys]
        self.values = [change(tensor) for tensor in self.values]
        self.states = [change(tensor) for tensor in self.states]
