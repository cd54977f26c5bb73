"""The prefix cache: a prompt that starts like an earlier text is prefilled only from where the two part.

The latest conversation stays in the very cache that it was written in, and its next turn goes on there. Older texts
move to the stores, within a budget. So a conversation lies in memory once, however long it is.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from selfspec.decoding.cache import KVCache
from selfspec.decoding.recurrent import HybridCache
from selfspec.runtime.room import is_out_of_memory
from selfspec.runtime.stores import BLOCK, BlockTrie, Checkpoints
from selfspec.runtime.stores import shared_length as shared_length

BUDGET_VARIABLE = "SELFSPEC_PREFIX_CACHE_MB"
OPENER = 32  # tokens: no chat template takes more to open the assistant's turn
LEAST_CHECKPOINTS = 6  # enough for the latest conversation

Keys = list[Hashable]  # a text: each token, or the token with a salt


@dataclass(frozen=True)
class Scope:
    """Whose texts a call may reuse. With no salts, it shares everything with its owner's other calls.

    A text is filed under its `keys`, and two texts share no state from the first key on in which they differ.
    """

    owner: Hashable = None
    salts: Mapping[int, Hashable] = field(default_factory=dict)  # by position in the text

    @property
    def shares_answers(self) -> bool:
        """As drafts. A draft is taken token by token, so it could be guessed token by token."""
        return not self.salts

    def keys(self, text: Sequence[int]) -> list[Hashable]:
        keys: list[Hashable] = list(text)
        for position, salt in self.salts.items():
            if position < len(keys):
                keys[position] = (salt, keys[position])
        return [(self.owner, first) for first in keys[:1]] + keys[1:]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the calls of `generate` within."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope | None:
    return _CURRENT.get()


class Lease:
    """A cache that one call holds, until `close`."""

    def __init__(self, lent: AbstractContextManager[KVCache], kind: Hashable = None, adapters: Hashable = ()) -> None:
        """A call may go on in another's cache only if the two are of one `kind`."""
        self._stack = ExitStack()
        self.kind = kind
        self.cache = self._stack.enter_context(lent)
        # With other taps a cache holds other states. A head's own layer comes along, though the head redoes it.
        self.layout = (adapters, tuple(self.cache.taps), tuple(map(len, self.cache.tensors)))
        self.held: Keys = []  # the text that a cache of one row holds for good
        self.turn_start = 0  # a text that shares so much of it is its next turn

    def row(self, place: int) -> list[Tensor]:
        return [tensor[:, place] for tensor in self.cache.tensors]

    def close(self) -> None:
        self._stack.close()


class PrefixCache:
    def __init__(self, budget: int, is_limit: bool, is_hybrid: bool, notice: Callable[[str], None]) -> None:
        """The latest conversation may exceed the `budget` of bytes, unless that `is_limit`."""
        self.budget = budget
        self.is_limit = is_limit
        self.notice = notice
        self._checkpoints = Checkpoints(budget // 2 * is_hybrid, 0 if is_limit else LEAST_CHECKPOINTS)
        self._blocks = BlockTrie(budget - self._checkpoints.budget)
        self._latest: Lease | None = None
        self._running: list[Lease] = []

    @property
    def size(self) -> int:
        return self._blocks.size + self._checkpoints.size + self.latest_size

    @property
    def latest_size(self) -> int:
        return len(self._latest.held) * self._latest.cache.token_size if self._latest else 0

    @torch.inference_mode()
    def take_latest(self, texts: list[Keys], kind: Hashable) -> Lease | None:
        """The latest conversation's lease, for a text that goes on from it. Otherwise that conversation gives way."""
        if not (latest := self._latest):
            return None
        room = self._blocks.budget // latest.cache.token_size
        shared = shared_length(latest.held, texts[0]) if len(texts) == 1 and latest.kind == kind else 0
        if shared and shared >= min(latest.turn_start, room):
            self._latest = None
            for tensor in latest.cache.tensors:  # a mask does not hide what is not a number
                tensor[..., shared : len(latest.held) + BLOCK, :] = 0
            del latest.held[shared:]
            return latest
        if len(latest.held) <= room or sum(map(len, texts)) > room:  # a short text does not displace a long one
            self.release_latest()
        return None

    def release_latest(self) -> None:
        """Frees its cache. The stores keep as much of its start as they can."""
        if latest := self._latest:
            self._latest = None
            try:
                self.store(latest, [latest.held])
            finally:
                latest.close()

    def clear(self) -> None:
        """Frees all but the caches of the calls that are under way."""
        self._blocks.trim(0)
        self._checkpoints.trim(0)
        if latest := self._latest:
            self._latest = None
            latest.close()

    @torch.inference_mode()
    def load(self, lease: Lease, texts: list[Keys]) -> list[int]:
        """Fills in the longest known start of each row. Returns how many tokens' keys and values each then has."""
        known = [self._load_row(lease, place, text) for place, text in enumerate(texts)]
        if len(texts) == 1:
            lease.held = texts[0][: known[0]]
            self._blocks.discard(lease.held, lease.layout)
            self._running += [lease] * (lease not in self._running)
        return known

    @torch.inference_mode()
    def restore(self, lease: Lease, texts: list[Keys]) -> list[int]:
        """Gives each row of a hybrid the last states that were kept along its text, and returns their lengths."""
        cache = lease.cache
        assert isinstance(cache, HybridCache)
        found = [self._checkpoints.find(text, lease.layout) for text in texts]
        cache.settle([0] * len(texts))  # which drops what the last round has logged
        for place, checkpoint in enumerate(found):
            for index, state in enumerate(cache.recurrences.values()):
                state.value[place] = checkpoint.states[index] if checkpoint else 0
        cache.settle(lengths := [len(checkpoint.text) if checkpoint else 0 for checkpoint in found])
        return lengths

    def checkpoint(self, lease: Lease, place: int, text: Keys) -> None:
        """Keeps the states of a hybrid's row, which hold all of `text`."""
        assert isinstance(lease.cache, HybridCache)
        with self._storing():
            states = [state.value[place] for state in lease.cache.recurrences.values()]
            self._checkpoints.store(text, states, lease.layout)

    def store(self, lease: Lease, texts: list[Keys]) -> None:
        """Copies each row's text to the stores."""
        with self._storing():
            fit = [self._blocks.store(text, lease.row(place), lease.layout) for place, text in enumerate(texts)]
            if not all(fit) and (self.is_limit or len(texts) > 1):
                self.notice(
                    f"A text outgrew the prefix cache's {self.budget / 1e6:.0f} MB, so only its start is kept. "
                    f"Set {BUDGET_VARIABLE} to raise that."
                )

    def keep(self, lease: Lease) -> None:
        """Takes over the lease of a call that has ended."""
        self._running = [other for other in self._running if other is not lease]
        if not (lease.held and lease.cache.is_whole):
            lease.close()
            return
        size = len(lease.held) * lease.cache.token_size
        budget = self._blocks.budget
        if size <= budget < self.latest_size or (self.is_limit and size > budget):
            try:
                self.store(lease, [lease.held])
            finally:
                lease.close()
            return
        self.release_latest()
        self._latest = lease
        if self.is_limit:
            self._blocks.trim(budget - size)

    def _load_row(self, lease: Lease, place: int, text: Keys) -> int:
        tensors = lease.row(place)
        known = len(lease.held)
        for other in (self._latest, *self._running):
            if other and other.layout == lease.layout and (shared := shared_length(other.held, text)) > known:
                for target, source in zip(tensors, other.row(0), strict=True):
                    target[..., known:shared, :] = source[..., known:shared, :]
                known = shared
        return self._blocks.load(text, tensors, lease.layout, known)

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._blocks = BlockTrie(self._blocks.budget)  # it was left half changed
            if not is_out_of_memory(error):  # which is not worth a finished answer
                raise
            self.notice(f"The prefix cache ran out of memory, and was emptied. Lower {BUDGET_VARIABLE}.")


def message_ends(prompt: list[int], ends: Collection[int]) -> list[int]:
    """The lengths at which a chat's messages end, each with one of the tokens that would end an answer."""
    return [length for length, token in enumerate(prompt, 1) if token in ends]


def turn_start(prompt: list[int], ends: Collection[int]) -> int:
    """Where the assistant's turn opens. A template may write all from there otherwise, once it is an earlier turn."""
    return next((end for end in message_ends(prompt, ends)[-1:] if len(prompt) - end <= OPENER), len(prompt))


def checkpoint_places(prompt: list[int], ends: Collection[int], start: int, shared: int) -> set[int]:
    """Where a hybrid's prefill from `start` should keep its states. An earlier text parted from it at `shared`."""
    places = {*message_ends(prompt, ends)[:1], turn := turn_start(prompt, ends)}
    if turn == len(prompt) > 2 * OPENER:  # no message's end is in sight, so keep one from before any opener
        places.add(turn - OPENER)
    if shared - start >= BLOCK:
        places.add(shared)
    return {place for place in places if place > start}
