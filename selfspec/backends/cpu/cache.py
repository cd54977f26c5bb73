"""The cache as the kernel sees it, and the part of it that a draft attends to."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.interface import ENUMS, check, count_threads, ffi, pointer
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.programs import Program
from selfspec.decoding.cache import KVCache
from selfspec.decoding.recurrent import RecurrentPart, State, StateKey
from selfspec.hf.parts import ModelParts
from selfspec.utils.compat import calls_function

# From VIEW_FROM tokens on, the low-bit draft attends to the last RECENT and to one span's worth of the others.
VIEW_FROM = 640
RECENT = 128
VIEW_BLOCKS = ENUMS.SPAN // ENUMS.BLOCK


class KernelCache(KVCache):
    """It notes where each layer's attention went in the last pass, so that a draft can look at those blocks alone."""

    recurrent: "KernelRecurrentPart"

    def __init__(self, parts: ModelParts, rows: int, capacity: int, taps: Sequence[int], heads: bool = True) -> None:
        super().__init__(parts, rows, capacity, taps, heads)
        self.committed = [0] * rows  # `lengths`, as a list
        self.recent = 0  # in a draft, the slot from which it sees everything
        size = (parts.depth, rows, max(shape.heads for shape in parts.shapes))
        self._masses = torch.zeros(*size, capacity, 1, dtype=torch.float32, device="cpu")  # one place for each block
        self._view = self._masses.new_zeros(*size, VIEW_BLOCKS)
        self._tables: dict[Program, Any] = {}
        self._recurrent_version = self.recurrent.version  # that the tables describe

    @classmethod
    def first_of_tail(cls, parts: ModelParts, taps: Sequence[int]) -> int:
        """A program can stop inside a layer, once that has stored its keys and values."""
        if parts.kinds[parts.last_stateful].states:
            return super().first_of_tail(parts, taps)
        return max([parts.last_stateful, *taps])

    def places(self) -> list[tuple["KernelCache", int]]:
        """Returns the cache in which each row lies, and its row there."""
        return [(self, row) for row in range(len(self.rows))]

    @contextmanager
    def provisionally(self) -> Iterator[None]:
        if min(self.committed) >= VIEW_FROM:
            blocks = (min(self.committed) - RECENT) // ENUMS.BLOCK
            masses = self._masses[..., :blocks, 0]
            masses[..., 0] = torch.inf  # most heads rest on the first token, and are lost without it
            self._view[:, : len(self.rows)] = masses.topk(VIEW_BLOCKS, sorted=False).indices
            self.recent = blocks * ENUMS.BLOCK
        try:
            with super().provisionally():
                yield
        finally:
            self.recent = 0

    def buffers(self, program: Program, nodes: int = 0) -> Any:
        """Describes to C those that the program names. `nodes` is the size of the tree, and 0 for plain text."""
        if program.is_recurrent:
            self.recurrent.expect(program, nodes)
            if self._recurrent_version != self.recurrent.version:
                self._recurrent_version = self.recurrent.version
                self._tables = {}
        if program not in self._tables:
            self._tables[program] = _table(map(self._buffer, program.buffers))
        return self._tables[program]

    def _buffer(self, name: Any) -> Tensor:
        """Returns the tensor of that name, [row, head, ...]."""
        if _is_recurrent(name):
            return self.recurrent.buffer(name)
        role, index = name
        if role in ("keys", "values"):
            keys, values = self.layer(index)
            return keys if role == "keys" else values
        if role == "state":
            return self.states[index][0]
        return self._masses[index] if role == "masses" else self._view[index]

    def _new_recurrent(self, parts: ModelParts, rows: int) -> "KernelRecurrentPart":
        return KernelRecurrentPart(parts, rows)

    def _reserve_slots(self, lengths: list[int], nodes: int) -> None:
        super()._reserve_slots(lengths, nodes)
        self.committed = lengths

    def _move(self, paths: Tensor) -> None:
        rows = len(self.rows)
        count = paths.shape[1]
        paths = paths.contiguous()
        lengths = pointer(self.lengths, (rows, 1), torch.long)
        nodes = pointer(paths, (rows, count), torch.long)
        for tensor in self.tensors:
            load_library().keep(pointer(tensor, tensor.shape), *tensor.shape, lengths, nodes, count)

    def _replace(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._replace(change)
        self._masses = change(self._masses)
        self._tables = {}


class JoinedCache(KernelCache):
    """Several caches of one row pose as its rows. It has no tensors of its own."""

    def __init__(self, caches: Sequence[KernelCache]) -> None:
        first = caches[0]
        self.caches = caches
        self.taps = first.taps
        self.tail = first.tail
        self.has_tail = first.has_tail
        self.tail_state = first.tail_state
        self.first = [cache.first[0] for cache in caches]
        self.rows = torch.arange(len(caches), device="cpu")[:, None]

    def places(self) -> list[tuple[KernelCache, int]]:
        return [(cache, 0) for cache in self.caches]

    def reserve(self, lengths: list[int], nodes: int) -> None:
        for cache, length in zip(self.caches, lengths, strict=True):
            cache.reserve([length], nodes)
        self.committed = lengths
        self.lengths = torch.tensor(lengths, device="cpu")[:, None]

    def keep(self, paths: Tensor | None) -> None:
        for row, cache in enumerate(self.caches):
            cache.keep(None if paths is None else paths[row : row + 1])

    def read_state(self, index: int, slots: Tensor) -> Tensor:
        return torch.cat([cache.read_state(index, own[None]) for cache, own in zip(self.caches, slots, strict=True)])

    def write_state(self, index: int, slots: Tensor, states: Tensor) -> None:
        for cache, own_slots, own_states in zip(self.caches, slots, states, strict=True):
            cache.write_state(index, own_slots[None], own_states[None])


class KernelRecurrentPart(RecurrentPart):
    """The kernel logs a tree's nodes, and adds the accepted ones to the states."""

    def __init__(self, parts: ModelParts, rows: int) -> None:
        super().__init__(parts, rows)
        for (index, slot), state in self.states.items():
            forwards = (type(part).forward for part in parts.layers[index].modules())
            if slot is not None or any(calls_function(forward, "mamba2_scan_forward") for forward in forwards):
                state.value = state.value.mT.contiguous().mT  # shaped as in transformers, laid out for the kernel
        self.version = 0  # it goes up whenever a buffer moves, which outdates every table that points to it
        self._room = 0  # nodes in each log
        self._logs: dict[Hashable, Tensor] = {}
        self._logged: dict[Program, int] = {}  # how many nodes each has logged in this round
        self._tables: dict[Program, Any] = {}

    def begin_round(self, lengths: list[int], nodes: int) -> None:
        super().begin_round(lengths, nodes)
        if nodes > self._room:
            self._room = nodes
            self._logs = {}
            self._outdate_tables()

    def expect(self, program: Program, nodes: int) -> None:
        """Notes that the program is about to log so many nodes."""
        if nodes > self._room:
            raise RuntimeError("The tree does not fit the cache.")  # C would not notice
        if nodes:
            self._logged[program] = nodes

    def buffer(self, name: Any) -> Tensor:
        role, key, *size = name
        if role == "recurrence":
            return self.states[key].value
        if key not in self._logs:
            self._logs[key] = torch.empty(len(self._settled), self._room, *size, dtype=torch.float32, device="cpu")
        return self._logs[key]

    def of_rows(self, rows: slice | list[int]) -> "KernelRecurrentPart":
        part = super().of_rows(rows)
        part._logs = {key: log[rows] for key, log in self._logs.items()}
        part._logged = dict(self._logged)
        return part

    def _use(self, states: dict[StateKey, State]) -> None:
        super()._use(states)
        self._outdate_tables()

    def _outdate_tables(self) -> None:
        self.version += 1
        self._tables = {}

    def _commit(self, counts: list[int]) -> None:
        paths = self._accepted(counts)
        logged = self._logged
        self._logged = {}  # so that none is added twice after an interrupt
        for program, nodes in logged.items():
            buffers = self._own_buffers(program)
            kept = [ffi.new("i64[]", [node for node in path if node < nodes]) for path in paths]
            rows = [{"buffers": buffers, "row": n, "nodes": len(path), "tokens": path} for n, path in enumerate(kept)]
            check(load_library().commit(program.struct, rows, len(rows), count_threads()))

    def _own_buffers(self, program: Program) -> Any:
        """A commit reads only the states and the logs, so the program's other buffers are left empty."""
        if program not in self._tables:
            tensors = [self.buffer(name) if _is_recurrent(name) else None for name in program.buffers]
            self._tables[program] = _table(tensors)
        return self._tables[program]

    def _forget_round(self) -> None:
        self._paths = None
        self._logged = {}


def _is_recurrent(name: Any) -> bool:
    """Says whether the buffer of that name lies in the recurrent part."""
    return name[0] in ("recurrence", "log")


def _table(tensors: Iterable[Tensor | None]) -> Any:
    """Gives C each tensor's address, and its strides over rows and heads."""
    entries = [() if part is None else (ffi.cast("float *", part.data_ptr()), *part.stride()[:2]) for part in tensors]
    return ffi.new("Buffer[]", entries)
