"""The model cut at its exits: the trunk, then the rest. Each records the states that the exit heads read."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from selfspec.runtime.native import NativeRunner
from selfspec.runtime.store import Span, Store

CHUNK = 512  # tokens of a prompt read at a time, so that masks grow linearly with the context
GPU_CHUNK = 2048  # a smaller pass takes longer to launch than to run
FINAL = 0  # the store's state for the last layer's output; state 1 + i is that of exits[i]


class Passes:
    def __init__(self, runner: NativeRunner, exits: Sequence[int]) -> None:
        self.runner, self.exits = runner, list(exits)
        self.states = 1 + len(exits)
        cuts = [0, *sorted(exits)]
        self._trunk = [(runner.stack(a, b), 1 + self.exits.index(b)) for a, b in itertools.pairwise(cuts)]
        self._rest = runner.stack(cuts[-1], runner.depth)

    def trunk(self, tokens: Tensor, span: Span, store: Store) -> Tensor:
        hidden = self.runner.embed(tokens, span.positions)
        for layers, state in self._trunk:
            hidden = layers(hidden, span, store)
            store.write_state(state, span.slots, hidden)
        return hidden

    def rest(self, hidden: Tensor, span: Span, store: Store) -> Tensor:
        """Returns the last layer's output, before the final norm."""
        hidden = self._rest(hidden, span, store)
        store.write_state(FINAL, span.slots, hidden)
        return hidden

    def run(self, tokens: Tensor, span: Span, store: Store) -> Tensor:
        return self.rest(self.trunk(tokens, span, store), span, store)

    def read(self, tokens: Tensor, starts: list[int], store: Store) -> None:
        """Runs plain text, [batch, count], whose rows begin at the positions `starts`."""
        origin = torch.tensor(starts, device=tokens.device)[:, None]
        size = GPU_CHUNK if tokens.is_cuda else CHUNK
        for first in range(0, tokens.shape[1], size):
            chunk = tokens[:, first : first + size]
            end = first + chunk.shape[1]
            positions = origin + torch.arange(first, end, device=tokens.device)
            span = replace(Span.causal(positions, max(starts) + end), ends_the_text=len(set(starts)) == 1)
            self.run(chunk, span, store)
