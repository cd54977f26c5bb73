"""The one key-value cache that drafting and verifying share.

Each row holds its tokens without padding, so a committed token's slot is its position. A round's tree
follows in the next slots, and `keep` moves the accepted path together.
"""

import copy
import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from selfspec.decoding.recurrent import RecurrentPart
from selfspec.hf.kinds import LayerShape
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import free_memory, upload

GROWTH = 256  # slots
MAPPED = 1 << 20  # bytes; a larger tensor on a CPU gets pages of its own
FINAL = 0  # the state for the last layer's output; those of the taps follow it, and then the tail's input

Result = TypeVar("Result")
AnyCache = TypeVar("AnyCache", bound="KVCache")


class Taps(tuple[int, ...]):
    """These are the places whose states a cache records for heads, with what else the heads need of it."""

    layers: Sequence[tuple[int, int]] | None = None  # the key heads and their size, for each spare layer
    block = 0  # the slots past the text that a head writes, however small the tree


class KVCache:
    """Holds keys, values and hidden states, all shaped [layer, row, head, slot, size], and a recurrent part.

    It records each token's state after the last layer and at each tap, a tap being a number of layers. With `heads`
    it also has spare layers of keys and values: those that `Taps` asks for, or one like the model's last for each tap.

    The tail is the last layers, from which no later token needs more than the cache has. It also records their input,
    so that a prefill can stop there, and go on later for the few tokens whose last state is read.
    """

    keeps_shapes = False  # whether a new shape is dear, so that finished rows had better stay
    is_whole = True  # unless its growth was interrupted
    stacks_layers = True  # neighbouring layers that are alike share a tensor, so that one operation moves them all

    def __init__(self, parts: ModelParts, rows: int, capacity: int, taps: Sequence[int], heads: bool = True) -> None:
        def zeros(count: int, heads: int, size: int, like: LayerShape) -> Tensor:
            return self._zeros((count, rows, heads, capacity, size), like.dtype, like.device)

        self.taps = list(taps)
        self.tail = self.first_of_tail(parts, taps)
        self.has_tail = self.tail < parts.depth
        self.tail_state = 1 + len(taps) if self.has_tail else FINAL  # the tail's input
        last = parts.shapes[-1]
        room = taps if isinstance(taps, Taps) else Taps(taps)
        self.block = room.block
        spares = [last] * len(taps) if heads else []
        if heads and room.layers is not None:
            spares = [replace(last, heads=count, key_size=size, value_size=size) for count, size in room.layers]
        spare_layers = range(parts.depth, parts.depth + len(spares))
        shapes = parts.shapes + spares
        runs = [list(run) for _, run in groupby(shapes)] if self.stacks_layers else [[shape] for shape in shapes]
        places = [(block, offset) for block, run in enumerate(runs) for offset in range(len(run))]
        self.address = dict(zip([*parts.keyed, *spare_layers], places, strict=True))
        self.keys = [zeros(len(run), run[0].heads, run[0].key_size, run[0]) for run in runs]
        self.values = [zeros(len(run), run[0].heads, run[0].value_size, run[0]) for run in runs]
        self.states = [zeros(1, 1, parts.config.hidden_size, last) for _ in range(1 + len(taps) + self.has_tail)]
        self.recurrent = self._new_recurrent(parts, rows)
        self.rows = torch.arange(rows, device=parts.device)[:, None]
        self.lengths = torch.zeros_like(self.rows)  # of the committed tokens
        self.extent = capacity  # no slot of this round reaches it
        self._longest = capacity  # of the lengths
        self.first = [0] * rows  # where each row's states start; a caller's cache brings none
        self.gap: Tensor | None = None  # `first` on the device, or None if it is all zeros

    @classmethod
    def first_of_tail(cls, parts: ModelParts, taps: Sequence[int]) -> int:
        """Most models have no tail. Gemma 4's is the layers that share the keys of earlier ones."""
        return max([parts.last_stateful + 1, *taps])

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[3]

    @property
    def tensors(self) -> list[Tensor]:
        """These have a slot for each token, which those of the recurrent part have not."""
        return [*self.keys, *self.values, *self.states]

    @property
    def head_states(self) -> list[Tensor]:
        """These are the states that a head may read: the last layer's, and each tap's, though it be listed twice."""
        return [self.states[self.state_index(tap)] for tap in (None, *self.taps)]

    @property
    def token_size(self) -> int:
        """Counts the bytes of one slot of one row."""
        return sum(tensor.nbytes // (tensor.shape[1] * tensor.shape[3]) for tensor in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.tensors, *self.recurrent.tensors))

    def suits(self, rows: int, slots: int, taps: Sequence[int]) -> bool:
        """Says whether another call had better empty this cache than make a new one."""
        return False  # it has recorded nothing

    def empty(self) -> None:
        """Makes it as good as new, for another call."""
        for tensor in self.tensors:
            tensor.zero_()  # a mask does not hide what is not a number
        self.recurrent.empty()
        self.set_first([0] * len(self.rows))

    def reserve(self, lengths: list[int], nodes: int) -> None:
        """Starts a round of at most `nodes` nodes, after each row's committed tokens."""
        if self.recurrent:
            self.recurrent.begin_round(lengths, nodes)
        self._reserve_slots(lengths, max(nodes, self.block))

    def extent_for(self, nodes: int) -> int:
        """A tree is often far smaller than the round had room for, and attention pays for every slot that it masks."""
        return self.extent if self.keeps_shapes else min(self.extent, self._longest + nodes)

    def keep(self, paths: Tensor | None) -> None:
        """Commits the root and these nodes. None means that the accepted nodes already follow the root."""
        if paths is not None:
            self._move(paths)
        if self.recurrent:
            self.recurrent.keep(paths)

    def keep_rows(self, places: list[int]) -> None:
        self._replace(lambda tensor: tensor[:, places].contiguous())
        self.recurrent = self.recurrent.of_rows(places)
        self.rows = self.rows[: len(places)]
        self.set_first([self.first[place] for place in places])

    def provisionally(self) -> AbstractContextManager[None]:
        """What the rounds inside it commit is taken back at its end. Later rounds simply write over the slots."""
        return self.recurrent.provisionally() if self.recurrent else nullcontext()

    def launch(self, step: Callable[..., Result], *inputs: object, reach: int) -> Result:
        """Calls, compiles or replays `step(cache, *inputs)`. Its result holds until that step next runs.

        Unless the host reads for free, a step reads no value. It writes within `reach` slots of each row's length.
        """
        return step(self, *inputs)

    def replay(self, function: Callable[..., Result], *inputs: object) -> Result:
        """Does the same for a function that has no use for the cache."""
        return function(*inputs)

    def set_first(self, first: list[int]) -> None:
        self.first = first
        self.gap = upload(first, self.rows.device) if any(first) else None

    def grow(self, slots: int) -> None:
        if slots > self.capacity:
            self._resize(slots + max(GROWTH, self.capacity // 4))

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Returns the layer's keys and values, [row, head, slot, size]."""
        block, offset = self.address[index]
        return self.keys[block][offset], self.values[block][offset]

    def write(self, index: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        block, offset = self.address[index]
        rows = self.rows.to(keys.device)
        slots = slots.to(keys.device)
        layer = torch.full_like(rows, offset)  # a number would make a view, which a compiler updates by copying it
        for target, source in ((self.keys[block], keys), (self.values[block], values)):
            target[layer, rows, :, slots] = source.transpose(1, 2).to(target.dtype)

    def state_index(self, tap: int | None) -> int:
        """No tap means the last layer."""
        return FINAL if tap is None else 1 + self.taps.index(tap)

    def write_state(self, index: int, slots: Tensor, states: Tensor) -> None:
        target = self.states[index]
        rows = self.rows.to(target.device)
        target[:, rows, :, slots.to(target.device)] = states.to(target)[:, :, None, None]

    def read_state(self, index: int, slots: Tensor) -> Tensor:
        source = self.states[index]
        return source[0, self.rows.to(source.device), 0, slots.to(source.device)]

    def row(self: AnyCache, row: int) -> AnyCache:
        return self.of_rows(slice(row, row + 1))

    def of_rows(self: AnyCache, rows: slice) -> AnyCache:
        """Returns a cache that shares this one's memory, and so must not grow."""
        view = copy.copy(self)
        view._replace(lambda tensor: tensor[:, rows])
        view.recurrent = self.recurrent.of_rows(rows)
        view.first = self.first[rows]
        view.rows = self.rows[: len(view.first)]
        return view

    @torch.inference_mode()  # in which either cache may have been made
    def copy_row(self, row: int, source: "KVCache", source_row: int, length: int, written: int = 0) -> None:
        """Takes the first `length` tokens of a cache with the same taps, and clears the row's rest up to `written`."""
        is_alike = self.stacks_layers == source.stacks_layers
        ours, others = (cache.tensors if is_alike else cache._by_layer() for cache in (self, source))
        for own, theirs in zip(ours, others, strict=True):
            own[:, row, :, :length] = theirs[:, source_row, :, :length]
            own[:, row, :, length:written] = 0  # a mask does not hide what is not a number
        self.recurrent.copy_row(row, source.recurrent, source_row)

    def _by_layer(self) -> list[Tensor]:
        return [layer for tensor in self.tensors for layer in tensor.split(1)]

    def _new_recurrent(self, parts: ModelParts, rows: int) -> RecurrentPart:
        return RecurrentPart(parts, rows)

    def _reserve_slots(self, lengths: list[int], nodes: int) -> None:
        self._longest = max(lengths)
        self.extent = self._longest + nodes
        self.grow(self.extent)
        self.lengths = upload([[length] for length in lengths], self.rows.device)

    def _move(self, paths: Tensor) -> None:
        self.launch(_move_paths, paths, reach=paths.shape[1])

    def _resize(self, capacity: int) -> None:
        def longer(old: Tensor) -> Tensor:
            new = self._zeros((*old.shape[:3], capacity, old.shape[4]), old.dtype, old.device)
            for layer in range(len(old)):
                new[layer, :, :, : old.shape[3]] = old[layer]
                _free_start(old, (layer + 1) * old[layer].nbytes)
            return new

        added = (capacity - self.capacity) * len(self.rows) * self.token_size
        if self.rows.is_cpu and added > free_memory(self.rows.device):  # it would be granted, and the process killed
            raise MemoryError(f"The cache must grow by {added / 1e6:.0f} MB.")
        self.is_whole = False
        self._replace(longer)
        self.is_whole = True

    @torch.inference_mode(False)  # a cache may grow inside it, and is written outside it too
    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Mapped pages cost nothing until they are written, and go back to the system as soon as they are freed."""
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or self.keeps_shapes or size < MAPPED:
            return torch.zeros(shape, dtype=dtype, device=device)
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
        vars(tensor)["pages"] = pages
        return tensor

    def _replace(self, change: Callable[[Tensor], Tensor]) -> None:
        self.keys = [change(tensor) for tensor in self.keys]
        self.values = [change(tensor) for tensor in self.values]
        self.states = [change(tensor) for tensor in self.states]


def _free_start(tensor: Tensor, size: int) -> None:
    """Gives up a mapped tensor's first `size` bytes, so that a growing cache never lies in memory twice."""
    pages = vars(tensor).get("pages")
    if pages is not None and hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED, 0, size - size % mmap.PAGESIZE)


def _move_paths(cache: KVCache, paths: Tensor) -> None:
    sources = cache.lengths + paths
    targets = cache.lengths + torch.arange(1, paths.shape[1] + 1, device=paths.device)
    for tensor in cache.tensors:
        rows = cache.rows.to(tensor.device)
        tensor[:, rows, :, targets.to(tensor.device)] = tensor[:, rows, :, sources.to(tensor.device)]
