"""The round: a Drafter gives a tree, the Backend verifies it, an Acceptor picks a path, and the cache keeps that."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Protocol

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
    sizes: Sequence[int] = ()  # each row's own nodes, where the tree pads some rows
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
    sharing: int = 1  # calls whose trees go through the model in one pass, this one included

    def draft(self, text: Text, cache: KVCache) -> Draft:
        """Returns a tree for each of `text.rows`. Plain decoding drafts the root alone."""

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        """Learns from a round. `seconds` went into drafting and verifying, and are 0 if it shared its pass."""
        return None


class Acceptor(Protocol):
    """Decides which guesses stand. Each call has its own."""

    picker: Picker | None = None  # the work that it does on the device, for the planner to time
    notice: str | None = None  # for the user

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        """Emits each row's accepted tokens and one more, one at a time."""


@dataclass(eq=False)
class Decoder:
    """Holds all that the rounds of one text need."""

    backend: Backend
    cache: KVCache
    text: Text
    drafter: Drafter
    acceptor: Acceptor

    def step(self) -> None:
        """Runs a round with a pass of its own."""
        run_round([self])


Guard = Callable[[Decoder], AbstractContextManager[object]]


def run_round(decoders: Sequence[Decoder], guard: Guard = nullcontext, piece: Piece | None = None) -> bool:
    """Drafts a tree for each decoder, verifies them all on their one backend, and keeps what each accepts.

    A decoder's own work runs inside `guard(decoder)`. If that swallows a failure, the others go on without it.
    The `piece` of a prompt joins the pass, and the result says whether it was filled in.
    """
    backend = decoders[0].backend
    drafts: dict[Decoder, Draft] = {}
    sharing = len(decoders) + bool(piece)
    seconds = 0.0
    with backend.autograd_off():
        for decoder in decoders:
            with guard(decoder):
                decoder.drafter.sharing = sharing
                decoder.cache.reserve(decoder.text.lengths, decoder.drafter.max_nodes)
                start = time.perf_counter()
                drafts[decoder] = decoder.drafter.draft(decoder.text, decoder.cache)
        shared = _verify_together(backend, drafts, piece)
        verified = shared or _verify_apart(backend, drafts, guard)
    if sharing == 1 and verified:  # a shared pass says nothing of one tree's cost
        seconds = time.perf_counter() - start
    for decoder, logits in verified.items():
        with guard(decoder):
            _accept(decoder, drafts[decoder], logits, seconds)
    return bool(piece and shared)


def _verify_together(backend: Backend, drafts: dict[Decoder, Draft], piece: Piece | None) -> dict[Decoder, Tensor]:
    """Returns the logits after each draft's nodes, or nothing if there is no pass to share."""
    if len(drafts) + bool(piece) > 1:
        trees = [(draft.tree, decoder.cache, draft.exited) for decoder, draft in drafts.items()]
        with suppress(Exception):  # each then tries alone, so that only the one at fault fails
            return dict(zip(drafts, backend.verify_each(trees, piece), strict=True))
    return {}


def _verify_apart(backend: Backend, drafts: dict[Decoder, Draft], guard: Guard) -> dict[Decoder, Tensor]:
    """The nodes that have exited resume from their exit states."""
    logits = {}
    for decoder, draft in drafts.items():
        with guard(decoder):
            logits[decoder] = backend.verify(draft.tree, decoder.cache, draft.exited)
    return logits


def _accept(decoder: Decoder, draft: Draft, logits: Tensor, seconds: float) -> None:
    sizes = list(draft.sizes) or [draft.tree.size] * len(logits)
    decoder.text.count_round(sizes, draft.levels)
    accepted = decoder.acceptor.accept(draft, logits, decoder.text, decoder.cache)
    decoder.cache.keep(accepted.paths)
    decoder.drafter.observe(draft, accepted, seconds)
