"""A hybrid's states under recorded graphs. Its logs stay in place, and the accepted path never leaves the device."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.backends.cuda.graphs import Graphs, Region
from selfspec.decoding.recurrent import RecurrentPart, State
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import upload


class StaticRecurrentPart(RecurrentPart):
    def __init__(self, parts: ModelParts, rows: int, graphs: Graphs | None) -> None:
        super().__init__(parts, rows)
        self._device = parts.device
        self._graphs = graphs
        self._room = 0  # nodes in each log
        self._is_logging = False  # a replay runs no Python, so the logs cannot tell whether they are this round's

    def begin_round(self, lengths: list[int], nodes: int) -> None:
        super().begin_round(lengths, nodes)
        if nodes > self._room:
            self._room = 1 << (nodes - 1).bit_length()
            for state in self.states.values():
                state.log = {}
                state.room = self._room
            if self._graphs:
                self._graphs.clear()
        self._is_logging = True

    @torch.no_grad()
    def _commit(self, counts: list[int]) -> None:
        states = list(self.states.values())
        if not (self._is_logging and any(counts) and all(state.log for state in states)):
            return

        def region() -> Region:
            every_row = torch.arange(len(counts), device=self._device)  # unlike a slice, it reads a copy
            return Region([state.value for state in states], (every_row,))

        commit = partial(_commit_paths, states)
        inputs = (upload([[count] for count in counts], self._device), self._paths)
        if self._graphs:
            self._graphs.run(_commit_paths, commit, inputs, region=region)
        else:
            commit(*inputs)

    def _forget_round(self) -> None:
        self._paths = None
        self._is_logging = False


def _commit_paths(states: list[State], counts: Tensor, paths: Tensor | None) -> None:
    """Adds the first `counts`, [rows, 1], of the root and the nodes on `paths`. With no paths, nodes go in order."""
    nodes = torch.arange(states[0].room, device=counts.device)
    if paths is None:
        kept = nodes < counts
    else:
        is_counted = torch.arange(1 + paths.shape[1], device=counts.device) < counts
        kept = ((F.pad(paths, (1, 0))[..., None] == nodes) & is_counted[..., None]).any(1)
    for state in states:
        state.commit(kept.to(state.value.device))
