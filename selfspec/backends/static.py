"""A cache that stays in place and shows a few shapes, as recorded graphs and compilers need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from selfspec.backends.cache import SlotCache
from selfspec.backends.graphs import Graphs, Region
from selfspec.backends.recording import Recorder
from selfspec.engine.tree import bucket
from selfspec.models.parts import ModelParts

MARGIN = 8  # slots past the extent; a slice of the whole would be a case of its own for a compiler
USUAL_SLOTS = 2048  # over all rows: a cache has room for so many, since growing it outdates every graph
MOST_SLACK = 4  # a kept cache that is this many times too large gives its memory back


class StaticCache(SlotCache):
    keeps_shapes = True
    gap: torch.Tensor

    @torch.inference_mode(False)  # the next call may be outside it
    def __init__(
        self, parts: ModelParts, rows: int, slots: int, exits: Sequence[int], recorder: Recorder | None
    ) -> None:
        super().__init__(parts, rows, _capacity(rows, slots), exits)
        self.graphs = recorder and Graphs(recorder)
        self.gap = torch.zeros_like(self.rows[:, 0])

    def reuse(self, rows: int, slots: int) -> bool:
        """Empties the cache for another call, if it suits that."""
        wanted = _capacity(rows, slots)
        if len(self.rows) != rows or not wanted <= self.capacity <= MOST_SLACK * wanted:
            return False
        for tensor in self.tensors:
            tensor.zero_()  # a mask does not hide what is not a number
        self.set_first([0] * rows)
        return True

    def reserve(self, lengths: list[int], nodes: int) -> None:
        self.grow(slots := max(lengths) + nodes)
        self.extent = bucket(slots)
        self.lengths.copy_(torch.tensor([[length] for length in lengths]), non_blocking=self.lengths.is_cuda)

    def launch(self, step: Callable[..., Any], *inputs: Any, reach: int) -> Any:
        def work(*inputs: Any) -> Any:
            return self._run(step, *inputs)

        def region() -> Region:
            slots = self.lengths + torch.arange(-reach, reach + 1, device=self.lengths.device)
            return Region(self.tensors, (slice(None), self.rows, slice(None), slots.clamp(0, self.capacity - 1)))

        return self.graphs.run(step, work, inputs, self.extent, region) if self.graphs else work(*inputs)

    def replay(self, function: Callable[..., Any], *inputs: Any) -> Any:
        return self.graphs.run(function, function, inputs) if self.graphs else function(*inputs)

    def set_first(self, first: list[int]) -> None:
        if first != self.first:
            self.first = first
            self.gap.copy_(torch.tensor(first))

    def grow(self, slots: int) -> None:
        if bucket(slots) + MARGIN > self.capacity:
            if self.graphs:
                self.graphs.clear()
            with torch.inference_mode(False):
                self._resize(bucket(slots) + MARGIN)

    def _run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        return step(self, *inputs)


def _capacity(rows: int, slots: int) -> int:
    return bucket(max(slots, USUAL_SLOTS // rows)) + MARGIN
