"""The four parts of a round, and what they hand to one another."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from selfspec.adapter.config import Exit
from selfspec.adapter.files import Adapter
from selfspec.engine.text import Source, Text
from selfspec.engine.tree import PassLayout, Tree
from selfspec.models.parts import ModelParts


@dataclass(frozen=True)
class Draft:
    tree: Tree
    depth: int  # a bound on the tree's, known without reading the device
    nodes_done: int = 0  # the first so many have been through the trunk
    levels: int = 0  # calls of the head
    copied: Sequence[Sequence[int]] = ()  # each row's copied chain, if one was on offer
    proposals: Sequence[Any] = ()  # of a sampled draft: each row's Proposal...
    places: Sequence[list[int]] = ()  # ...and the tree's node for each of its nodes
    source: Source = Source.HEAD  # of the tokens that are no copy


@dataclass(frozen=True)
class Accepted:
    tokens: list[list[int]]  # that each row has emitted
    paths: Tensor | None  # [rows, count]: the accepted nodes, or None if they already follow the root


@dataclass(frozen=True)
class Traits:
    free_host_reads: bool  # otherwise a draft cannot stop early, and matching should stay on the device
    same_bits_in_any_tree: bool  # only then may the clock shape drafts, which elsewhere could tip a near-tie
    calls_every_module: bool  # then hooks may come and go
    tuning_key: tuple[Hashable, ...]


class Cache(Protocol):
    """Keys, values and the states that heads read. A row's committed tokens come first, and then the round's tree."""

    keeps_shapes: bool  # whether a new shape is dear, so that finished rows had better stay
    first: list[int]  # where each row's states start; a caller's cache brings none

    def reserve(self, lengths: list[int], nodes: int) -> None:
        """Starts a round of at most `nodes` nodes, after each row's committed tokens."""

    def keep(self, paths: Tensor | None) -> None:
        """Commits the root and these nodes."""

    def keep_rows(self, places: list[int]) -> None: ...

    def provisionally(self) -> AbstractContextManager[None]:
        """What the rounds inside it commit is taken back at its end."""

    def launch(self, step: Callable[..., Any], *inputs: Any, reach: int) -> Any:
        """`step(cache, *inputs)`: called, compiled or replayed. Its result holds until that step next runs.

        Unless the host reads for free, a step reads no value. It writes within `reach` slots of each row's length.
        """

    def replay(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """The same for a function that has no use for the cache."""


class Heads(Protocol):
    """Some of an adapter's heads, ready to draft."""

    exits: list[Exit]
    taps: list[int]  # a cache for them records the states after so many layers
    runs_trunk: bool  # otherwise no layer of the model sees a draft until it is verified
    vocabulary: Any
    prefix_only: bool

    def logits(self, tree: Tree, cache: Any, start: int, redo: int) -> list[Tensor]:
        """Takes the nodes from `start` on through the trunk and each head. The root takes `redo` tokens along."""

    def catch_up(self, cache: Any, count: int) -> None:
        """Shows the heads the last `count` committed tokens."""


class LowBit(Protocol):
    """A rougher and faster copy of the model, over the same cache."""

    def in_use(self) -> AbstractContextManager[None]:
        """Within it, the backend and the heads run the copy."""

    def likeliest(self, logits: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
        """The `count` largest probabilities after each node, [nodes, count], and their tokens."""


class Backend(Protocol):
    """One model, in one weight format, on its devices. It takes only the caches that it made."""

    parts: ModelParts
    traits: Traits
    low_bit: LowBit | None

    @property
    def notice(self) -> str | None:
        """Why it is slower than it could be, for the user."""

    def new_cache(self, rows: int, slots: int, exits: Sequence[int] = (), heads: bool = True) -> Any:
        """For rounds of any shape. It records the states at `exits`, and has a layer for each one's head."""

    def lend_cache(
        self, rows: int, slots: int, exits: Sequence[int] = (), trial: bool = False
    ) -> AbstractContextManager[Any]:
        """For rounds of a few shapes, and kept with what it has recorded. One for a trial is not, nor compiles."""

    def load_heads(self, adapter: Adapter, exits: Sequence[int], prefix_only: bool = False) -> Heads: ...

    def release(self) -> None:
        """Frees its heads, kept caches and graphs. A later call makes them again."""

    def read(self, texts: list[list[int]], starts: list[int], cache: Any) -> Tensor:
        """Runs each row's text from its start on. Returns the last layer's output at its end, [rows, 1, width]."""

    def verify(self, tree: Tree, cache: Any, nodes_done: int = 0) -> Tensor:
        """The logits after every node, [rows, nodes, vocabulary]."""

    def run(self, tokens: Tensor, layout: PassLayout, cache: Any) -> Tensor:
        """The last layer's output for any pass."""

    def logits(self, final: Tensor) -> Tensor: ...

    def autograd_off(self) -> AbstractContextManager[None]: ...


class Drafter(Protocol):
    """Made for each call."""

    max_nodes: int  # the root included
    exits: Sequence[int] = ()  # the taps of the heads that it uses
    has_few_shapes: bool = True

    def draft(self, text: Text, cache: Cache) -> Draft:
        """A tree for each of `text.rows`. Plain decoding drafts the root alone."""

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        """`seconds` went into drafting and verifying."""
        return None


class Acceptor(Protocol):
    """Made for each call."""

    picker: Any = None  # the work that it does on the device, for the planner to time
    notice: str | None = None  # for the user

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: Cache) -> Accepted:
        """Emits each row's accepted tokens and one more, one at a time."""
