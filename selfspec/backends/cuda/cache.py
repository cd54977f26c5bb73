"""Caches that stay in place and show only a few shapes, as recorded graphs and torch.compile need."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from selfspec.backends.cuda.graphs import Graphs, Recorder, Region
from selfspec.backends.cuda.recurrent import StaticRecurrentPart
from selfspec.decoding.cache import KVCache, Result
from selfspec.decoding.tree import bucket
from selfspec.errors import first_line
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import cpu_features, digest

logger = logging.getLogger(__name__)


MARGIN = 8  # slots past the extent; a slice of the whole would be a case of its own for a compiler
USUAL_SLOTS = 2048  # over all rows: a cache has room for so many, since growing it outdates every graph
MOST_SLACK = 4  # a kept cache that is this many times too large is not lent
SHAPES = 64  # of each step; dynamo's default of 8 is shared by every model in the process


class StaticCache(KVCache):
    """Keeps its tensors in place, and with them the graphs that were recorded over them."""

    keeps_shapes = True
    gap: torch.Tensor

    @torch.inference_mode(False)  # the next call may be outside it
    def __init__(
        self, parts: ModelParts, rows: int, slots: int, taps: Sequence[int], recorder: Recorder | None
    ) -> None:
        self.graphs = Graphs(recorder) if recorder else None
        super().__init__(parts, rows, _capacity(rows, slots), taps)
        self.gap = torch.zeros_like(self.rows[:, 0])

    def suits(self, rows: int, slots: int, taps: Sequence[int]) -> bool:
        wanted = _capacity(rows, slots)
        is_alike = len(self.rows) == rows and self.taps == list(taps)
        return is_alike and wanted <= self.capacity <= MOST_SLACK * wanted

    def launch(self, step: Callable[..., Result], *inputs: object, reach: int) -> Result:
        reach = max(reach, self.block)

        def work(*inputs: Any) -> Any:
            return self._run(step, *inputs)

        def region() -> Region:
            slots = self.lengths + torch.arange(-reach, reach + 1, device=self.lengths.device)
            return Region(self.tensors, (slice(None), self.rows, slice(None), slots.clamp(0, self.capacity - 1)))

        return self.graphs.run(step, work, inputs, self.extent, region) if self.graphs else work(*inputs)

    def replay(self, function: Callable[..., Result], *inputs: object) -> Result:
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

    def _new_recurrent(self, parts: ModelParts, rows: int) -> StaticRecurrentPart:
        return StaticRecurrentPart(parts, rows, self.graphs)

    def _reserve_slots(self, lengths: list[int], nodes: int) -> None:
        slots = max(lengths) + nodes
        self.grow(slots)
        self.extent = bucket(slots)
        self.lengths.copy_(torch.tensor([[length] for length in lengths]), non_blocking=self.lengths.is_cuda)

    def _run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        return step(self, *inputs)


def _capacity(rows: int, slots: int) -> int:
    return bucket(max(slots, USUAL_SLOTS // rows)) + MARGIN


class Compiler:
    """Compiles one model's steps. Once one has failed to compile, none tries again."""

    def __init__(self) -> None:
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._announced: set[tuple[int, int]] = set()
        self._has_failed = False
        # torch's cache ignores the CPU, and loops written for one vector width skip elements on another.
        cpu = digest(torch.backends.cpu.get_cpu_capability(), cpu_features())
        self._tag = torch.compiler.config.cache_key_tag + cpu

    def announce(self, rows: int, nodes: int) -> None:
        if (rows, nodes) not in self._announced and not self._has_failed:
            self._announced.add((rows, nodes))
            logger.warning(
                "Compiling rounds of %d tokens at batch %d. The first time can take minutes; it is cached in %s.",
                nodes,
                rows,
                os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torch's compile cache"),
            )

    def run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        if not self._has_failed:
            if step not in self._compiled:
                self._compiled[step] = torch.compile(step, fullgraph=True, dynamic=False)
            try:
                with (
                    torch._dynamo.config.patch(recompile_limit=SHAPES),
                    torch.compiler.config.patch(cache_key_tag=self._tag),  # type: ignore[attr-defined]
                ):
                    return self._compiled[step](*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers fail in many ways, all before the step has run
                self._has_failed = True
                logger.warning(
                    "Compiling failed (%s), so rounds run eagerly. The output is the same.", first_line(error)
                )
        return step(*inputs)


class CompiledCache(StaticCache):
    """Its steps go through torch.compile. Its size and extent are symbolic, so only a new batch or plan compiles."""

    stacks_layers = False  # a compiler may copy a whole tensor to update a part of it

    def __init__(
        self,
        compiler: Compiler,
        parts: ModelParts,
        rows: int,
        slots: int,
        taps: Sequence[int],
        recorder: Recorder | None,
    ) -> None:
        self.compiler = compiler
        self._extent_tensor = torch.empty(0)
        super().__init__(parts, rows, slots, taps, recorder)

    @property
    def extent(self) -> int:
        """A number would be baked into the compiled code; a tensor's length need not be."""
        return self._extent_tensor.shape[0]

    @extent.setter
    def extent(self, extent: int) -> None:
        if extent != self.extent:
            with torch.inference_mode(False):
                self._extent_tensor = self.rows.new_empty(extent, dtype=torch.bool)
            torch._dynamo.mark_dynamic(self._extent_tensor, 0)

    def _reserve_slots(self, lengths: list[int], nodes: int) -> None:
        super()._reserve_slots(lengths, nodes)
        self.compiler.announce(len(lengths), nodes)
        if not hasattr(self.keys[0], "_dynamo_dynamic_indices"):
            for tensor in self.tensors:
                torch._dynamo.mark_dynamic(tensor, 3)

    def _run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        return self.compiler.run(step, self, *inputs)
