"""The cache as the kernel sees it, and the part of it that a draft attends to."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.interface import ENUMS, check, count_threads, ffi, pointer
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.programs import Program
from selfspec.decoding.cache import KVCache
from selfspec.decoding.recurrent import HybridCache
from selfspec.hf.parts import ModelParts
from selfspec.utils.compat import calls_function

# From VIEW_FROM tokens on, the low-bit draft attends to the last RECENT and to one span's worth of the others.
VIEW_FROM = 640
RECENT = 128
VIEW_BLOCKS = ENUMS.SPAN // ENUMS.BLOCK


class KernelCache(KVCache):
    """It notes where each layer's attention went in the last pass, so that a draft can look at those blocks alone."""

    def __init__(self, parts: ModelParts, rows: int, capacity: int, taps: Sequence[int], heads: bool = True) -> None:
        super().__init__(parts, rows, capacity, taps, heads)
        self.committed = [0] * rows  # `lengths`, as a list
        self.recent = 0  # in a draft, the slot from which it sees everything
        size = (parts.depth, rows, max(shape.heads for shape in parts.shapes))
        self._masses = torch.zeros(*size, capacity, 1, dtype=torch.float32, device="cpu")  # one place for each block
        self._view = self._masses.new_zeros(*size, VIEW_BLOCKS)
        self._tables: dict[Program, Any] = {}

    def reserve(self, lengths: list[int], nodes: int) -> None:
        super().reserve(lengths, nodes)
        self.committed = lengths

    def keep(self, paths: Tensor | None) -> None:
        if paths is not None:
            rows = len(self.rows)
            paths = paths.contiguous()
            moves = pointer(self.lengths, (rows, 1), torch.long), pointer(paths, (rows, paths.shape[1]), torch.long)
            for tensor in self.tensors:
                load_library().keep(pointer(tensor, tensor.shape), *tensor.shape, *moves, paths.shape[1])

    @contextmanager
    def provisionally(self) -> Iterator[None]:
        if min(self.committed) >= VIEW_FROM:
            blocks = (min(self.committed) - RECENT) // ENUMS.BLOCK
            masses = self._masses[..., :blocks, 0]
            masses[..., 0] = torch.inf  # most heads rest on the first token, and are lost without it
            self._view[:, : len(self.rows)] = masses.topk(VIEW_BLOCKS, sorted=False).indices
            self.recent = blocks * ENUMS.BLOCK
        try:
            yield
        finally:
            self.recent = 0

    def buffers(self, program: Program, nodes: int = 0) -> Any:
        """Those that the program names, for C. `nodes` is the size of the tree, and 0 for plain text."""
        if program not in self._tables:
            tensors = map(self._buffer, program.buffers)
            described = [(ffi.cast("float *", part.data_ptr()), *part.stride()[:2]) for part in tensors]
            self._tables[program] = ffi.new("Buffer[]", described)
        return self._tables[program]

    def _buffer(self, name: Any) -> Tensor:
        """[row, head, ...]"""
        role, index = name
        if role in ("keys", "values"):
            return self.layer(index)[role == "values"]
        return self.states[index][0] if role == "state" else (self._masses if role == "masses" else self._view)[index]

    def _replace(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._replace(change)
        self._masses = change(self._masses)
        self._tables = {}


class HybridKernelCache(HybridCache, KernelCache):
    """The kernel logs a tree's nodes, and adds the accepted ones to the recurrent states."""

    def __init__(self, parts: ModelParts, rows: int, capacity: int, taps: Sequence[int], heads: bool = True) -> None:
        super().__init__(parts, rows, capacity, taps, heads)
        for (index, slot), state in self.recurrences.items():
            forwards = (type(part).forward for part in parts.layers[index].modules())
            if slot is not None or any(calls_function(forward, "mamba2_scan_forward") for forward in forwards):
                state.value = state.value.mT.contiguous().mT  # shaped as in transformers, laid out for the kernel
        self._logs: dict[Hashable, Tensor] = {}
        self._logged: dict[Program, int] = {}  # how many nodes each has logged in this round
        self._most_nodes = 0
        self._described = self.recurrences

    def reserve(self, lengths: list[int], nodes: int) -> None:
        super().reserve(lengths, nodes)
        if nodes > self._most_nodes:
            self._most_nodes = nodes
            self._logs = {}
            self._tables = {}

    def commit(self, paths: list[list[int]]) -> None:
        logged = self._logged
        self._logged = {}
        for program, nodes in logged.items():
            kept = [ffi.new("i64[]", [n for n in path if n < nodes]) for path in paths]
            buffers = self.buffers(program)
            rows = [{"buffers": buffers, "row": n, "nodes": len(path), "tokens": path} for n, path in enumerate(kept)]
            check(load_library().commit(program.struct, rows, len(rows), count_threads()))

    def forget_log(self) -> None:
        self._logged = {}

    def buffers(self, program: Program, nodes: int = 0) -> Any:
        if nodes > self._most_nodes:
            raise RuntimeError("The tree does not fit the cache.")  # C would not notice
        if self._described is not self.recurrences:  # a draft works on copies
            self._described = self.recurrences
            self._tables = {}
        if nodes and program.is_recurrent:
            self._logged[program] = nodes
        return super().buffers(program)

    def _buffer(self, name: Any) -> Tensor:
        role, key, *size = name
        if role == "log" and key not in self._logs:
            self._logs[key] = torch.empty(len(self.rows), self._most_nodes, *size, dtype=torch.float32, device="cpu")
        if role in ("log", "recurrence"):
            return self._logs[key] if role == "log" else self.recurrences[key].value
        return super()._buffer(name)

    def _narrow(self, rows: slice | list[int]) -> None:
        super()._narrow(rows)
        self._logs, self._logged = {key: log[rows] for key, log in self._logs.items()}, dict(self._logged)


def kernel_cache(parts: ModelParts, rows: int, capacity: int, taps: Sequence[int], heads: bool = True) -> KernelCache:
    return (HybridKernelCache if parts.is_hybrid else KernelCache)(parts, rows, capacity, taps, heads)
