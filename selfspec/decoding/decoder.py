"""The round: a Drafter gives a tree, the Backend verifies it, an Acceptor picks a path, and the cache keeps that."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from selfspec.decoding.backend import Backend, Piece
from selfspec.decoding.cache import KVCache
from selfspec.decoding.picking import Picker
from selfspec.decoding.text import Source, Text
from selfspec.decoding.tree import Tree


@dataclass(frozen=True)
class Draft:
    """Holds the guesses of one round."""

    tree: Tree
    depth: int  # a bound on the tree's, known without reading the device
    exited: int = 0  # the first so many nodes have run the trunk, and verifying resumes from their exit states
    levels: int = 0  # calls of the head
    copied: Sequence[Sequence[int]] = ()  # what n-gram lookup offered for each row, if anything
    sizes: Sequence[int] = ()  # how many nodes each row really has, where padding lies among them
    source: Source = Source.HEAD  # of the other tokens


@dataclass(frozen=True)
class Accepted:
    """Holds what one round has added to the text."""

    tokens: list[list[int]]  # that each row has emitted
    paths: Tensor | None  # [rows, count]: the accepted nodes, or None if they already follow the root


class Drafter(Protocol):
    """Guesses the next tokens. Each call has its own."""

    max_nodes: int  # the root included
    taps: tuple[int, ...] = ()  # of the heads that it uses
    has_few_shapes: bool = True

    def draft(self, text: Text, cache: KVCache) -> Draft:
        """Returns a tree for each of `text.rows`. Plain decoding drafts the root alone."""

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        """Learns from a round. `seconds` went into drafting and verifying, and are 0 if a prompt rode along."""
        return None

    def catch_up(self, text: Text, cache: KVCache) -> None:
        """Does now what its next draft would do for the text so far."""
        return None


class Acceptor(Protocol):
    """Decides which guesses stand. Each call has its own."""

    picker: Picker | None = None  # the work that it does on the device, for the planner to time
    notice: str | None = None  # for the user

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        """Emits each row's accepted tokens and one more, one at a time."""


class Verified(NamedTuple):
    draft: Draft
    logits: Tensor
    seconds: float


@dataclass(eq=False)
class Decoder:
    """Holds all that the rounds of one text need."""

    backend: Backend
    cache: KVCache
    text: Text
    drafter: Drafter
    acceptor: Acceptor

    def step(self) -> None:
        """Runs a round."""
        self.accept(self.verify())

    def verify(self, piece: Piece | None = None) -> Verified:
        """Drafts a tree and verifies it, which commits nothing. The `piece` of another prompt joins the pass."""
        with self.backend.autograd_off():
            self.cache.reserve(self.text.lengths, self.drafter.max_nodes)
            start = time.perf_counter()
            draft = self.drafter.draft(self.text, self.cache)
            if piece:  # then the time says nothing of the tree's cost
                return Verified(draft, self.backend.verify_beside(piece, draft.tree, self.cache, draft.exited), 0.0)
            logits = self.backend.verify(draft.tree, self.cache, draft.exited)
        return Verified(draft, logits, time.perf_counter() - start)

    def accept(self, verified: Verified) -> None:
        """Emits the tokens that stand, and keeps their entries."""
        draft, logits, seconds = verified
        self.text.count_round(list(draft.sizes or draft.tree.row_sizes), draft.levels)
        accepted = self.acceptor.accept(draft, logits, self.text, self.cache)
        self.cache.keep(accepted.paths)
        self.drafter.observe(draft, accepted, seconds)

    def catch_up(self) -> None:
        with self.backend.autograd_off():
            self.cache.reserve(self.text.lengths, self.drafter.max_nodes)
            self.drafter.catch_up(self.text, self.cache)
