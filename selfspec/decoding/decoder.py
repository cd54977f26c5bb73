"""The round: a Drafter gives a tree, the Backend verifies it, an Acceptor picks a path, and the cache keeps that."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.decoding.picking import Picker
from selfspec.decoding.text import Source, Text
from selfspec.decoding.tree import Tree


@dataclass(frozen=True)
class Draft:
    tree: Tree
    depth: int  # a bound on the tree's, known without reading the device
    nodes_done: int = 0  # the first so many have been through the trunk
    levels: int = 0  # calls of the head
    copied: Sequence[Sequence[int]] = ()  # what n-gram lookup offered for each row, if anything
    sizes: Sequence[int] = ()  # each row's own nodes, where the tree pads some rows
    source: Source = Source.HEAD  # of the other tokens


@dataclass(frozen=True)
class Accepted:
    tokens: list[list[int]]  # that each row has emitted
    paths: Tensor | None  # [rows, count]: the accepted nodes, or None if they already follow the root


class Drafter(Protocol):
    """Made for each call."""

    max_nodes: int  # the root included
    taps: Sequence[int] = ()  # of the heads that it uses
    has_few_shapes: bool = True
    sharing: int = 1  # calls whose trees go through the model in one pass, this one included

    def draft(self, text: Text, cache: KVCache) -> Draft:
        """A tree for each of `text.rows`. Plain decoding drafts the root alone."""

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        """`seconds` went into drafting and verifying."""
        return None


class Acceptor(Protocol):
    """Made for each call."""

    picker: Picker | None = None  # the work that it does on the device, for the planner to time
    notice: str | None = None  # for the user

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        """Emits each row's accepted tokens and one more, one at a time."""


@dataclass
class Decoder:
    backend: Backend
    cache: KVCache
    text: Text
    drafter: Drafter
    acceptor: Acceptor

    def step(self) -> None:
        with self.backend.autograd_off():
            draft, seconds = self.draft()
            start = time.perf_counter()
            logits = self.backend.verify(draft.tree, self.cache, draft.nodes_done)
        self.accept(draft, logits, seconds + time.perf_counter() - start)

    def draft(self) -> tuple[Draft, float]:
        """The first half of a round, and the seconds that it took."""
        self.cache.reserve(self.text.lengths, self.drafter.max_nodes)
        start = time.perf_counter()
        return self.drafter.draft(self.text, self.cache), time.perf_counter() - start

    def accept(self, draft: Draft, logits: Tensor, seconds: float) -> None:
        """The second half. `seconds` went into drafting and verifying."""
        self.text.count_round(list(draft.sizes) or [draft.tree.size] * len(logits), draft.levels)
        accepted = self.acceptor.accept(draft, logits, self.text, self.cache)
        self.cache.keep(accepted.paths)
        self.drafter.observe(draft, accepted, seconds)

    def run(self) -> None:
        text = self.text
        while active := [place for place, row in enumerate(text.rows) if text.is_active(row)]:
            self.backend.parts.check_position(max(text.lengths[place] for place in active))
            if len(active) < len(text.rows) and not (text.runs_finished_rows or self.cache.keeps_shapes):
                self.cache.keep_rows(active)
                text.rows = [text.rows[place] for place in active]
            self.step()
