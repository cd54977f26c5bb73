"""A hybrid's cache for recorded graphs. Its logs stay in place, and the accepted path never leaves the device."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.backends.cuda.cache import StaticCache
from selfspec.backends.cuda.graphs import Recorder, Region
from selfspec.decoding.cache import KVCache
from selfspec.decoding.recurrent import HybridCache, State
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import upload


class StaticHybridCache(StaticCache, HybridCache):
    def __init__(
        self, parts: ModelParts, rows: int, slots: int, taps: Sequence[int], recorder: Recorder | None
    ) -> None:
        super().__init__(parts, rows, slots, taps, recorder)
        self._room = 0  # nodes in each log
        self._is_logging = False  # a replay runs no Python, so the logs cannot tell whether they are this round's

    def empty(self) -> None:
        super().empty()
        for tensor in (*self._recurrent_tensors(), self.settled):
            tensor.zero_()
        self.forget_log()

    def _recurrent_tensors(self) -> list[Tensor]:
        return [tensor for state in self.recurrences.values() for tensor in (state.value, *state.log.values())]

    def reserve(self, lengths: list[int], nodes: int) -> None:
        self.settle(lengths)
        if nodes > self._room:
            self._room = 1 << (nodes - 1).bit_length()
            for state in self.recurrences.values():
                state.log = {}
                state.room = self._room
            if self.graphs:
                self.graphs.clear()
        super().reserve(lengths, nodes)
        self._is_logging = True

    def keep(self, paths: Tensor | None) -> None:
        KVCache.keep(self, paths)
        self._paths = paths

    def settle(self, lengths: list[int]) -> None:
        counts = [[length - settled] for length, settled in zip(lengths, self.settled.tolist(), strict=True)]
        states = list(self.recurrences.values())
        if self._is_logging and max(counts) > [0] and all(state.log for state in states):
            commit = partial(_commit, states)
            inputs = (upload(counts, self.rows.device), self._paths)
            region = partial(Region, [state.value for state in states], (self.rows[:, 0],))
            with torch.no_grad():
                self.graphs.run(_commit, commit, inputs, region=region) if self.graphs else commit(*inputs)
        self.settled[:] = torch.tensor(lengths, device="cpu")
        self.forget_log()

    def forget_log(self) -> None:
        self._is_logging = False
        self._paths = None


def _commit(states: list[State], counts: Tensor, paths: Tensor | None) -> None:
    """Adds the first `counts`, [rows, 1], of the root and the nodes on `paths`. With no paths, nodes go in order."""
    nodes = torch.arange(states[0].room, device=counts.device)
    if paths is None:
        kept = nodes < counts
    else:
        is_counted = torch.arange(1 + paths.shape[1], device=counts.device) < counts
        kept = ((F.pad(paths, (1, 0))[..., None] == nodes) & is_counted[..., None]).any(1)
    for state in states:
        state.commit(kept.to(state.value.device))
