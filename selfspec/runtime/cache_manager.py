"""The one owner of a model's caches. It lends them, takes them back, and evicts them, within one budget of memory.

Lent caches come first. What is merely kept gives way to them, in this order:

1. idle caches, which are kept for the graphs that they have recorded, except for the last one;
2. older texts, which lie in the prefix cache;
3. the latest conversation, which stays in the very cache that it was written in, and so lies in memory once;
4. the last idle cache.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts
from selfspec.runtime.leases import CacheKind, Keys, Lease
from selfspec.runtime.prefix_cache import LIMIT_VARIABLE, PrefixCache
from selfspec.runtime.room import CacheSize, NoMemoryError
from selfspec.runtime.stores import shared_length
from selfspec.utils.machine import free_memory

HOST_TEXTS = 512_000_000  # the most bytes of older texts, except on CUDA
SMALL_CACHE = 16_000_000  # bytes; for a smaller one it is not worth asking how much memory is free
MOST_IDLE = 32  # caches


class CacheManager:
    """All sizes are in bytes."""

    def __init__(
        self, parts: ModelParts, keeps_texts: bool, notice: Callable[[str], None], budget: int | None = None
    ) -> None:
        """By default the budget is half of the free memory."""
        self._device = parts.device
        self._is_hybrid = parts.is_hybrid
        self._notice = notice
        self._text_limit = _chosen_text_limit() if keeps_texts else 0
        self._lent: list[Lease] = []
        self._latest: Lease | None = None
        self._idle: list[Lease] = []  # the least recently used first
        self._cache_sizes: dict[tuple[int, ...], CacheSize] = {}  # by the taps
        self.prefixes = self._new_prefix_cache(0)
        self.set_budget(budget)

    def set_budget(self, budget: int | None) -> None:
        self.budget = self._affordable(free_memory(self._device)) if budget is None else budget
        self.prefixes.resize(self._share_of_texts())
        self._evict_all_over(self.budget)

    @property
    def keeps_texts(self) -> bool:
        return self._text_limit != 0

    @property
    def size(self) -> int:
        return sum(lease.size for lease in self._lent) + self.kept_size

    @property
    def kept_size(self) -> int:
        """Counts the bytes of all that no call is using."""
        return self.prefixes.size + self.latest_size + sum(lease.size for lease in self._idle)

    @property
    def latest_size(self) -> int:
        if not self._latest:
            return 0
        if self._latest.cache.keeps_shapes:
            return self._latest.size
        return self._latest.text_size  # any other cache takes memory only as it is written

    def available(self) -> int:
        """Returns the most that the machine could give to a new cache."""
        return free_memory(self._device) + self.kept_size

    def is_short(self) -> bool:
        """Says whether something else has taken memory that the budget counts on."""
        return free_memory(self._device) + self.size < self.budget

    def cache_size(self, backend: Backend, taps: Sequence[int]) -> CacheSize:
        key = tuple(taps)
        if key not in self._cache_sizes:
            self._cache_sizes[key] = CacheSize.measure(backend, taps)
        return self._cache_sizes[key]

    def leases_with_texts(self) -> list[Lease]:
        """Returns those from which a prompt may copy its start."""
        leases = (self._latest, *self._lent)
        return [lease for lease in leases if lease and lease.held and not lease.is_forgotten]

    def lend(
        self, kind: CacheKind, rows: int, slots: int, prompts: list[Keys] | None = None, copied: int = 0
    ) -> Lease:
        """Lends the latest conversation's cache if `prompts` continue it, or else an idle cache or a new one.

        At its end, the call will copy `copied` slots of each row to a cache of the caller's, which needs room too.
        """
        lease = self._continue_latest(kind, prompts) if prompts else None
        if lease is None:
            lease = self._reuse_idle(kind, rows, slots)
        if lease is None:
            self._make_room(self.cache_size(kind.backend, kind.taps).of([slots + copied] * rows))
            lease = Lease(self._new_cache(kind, rows, slots), kind)
            self._evict_all_over(self.budget - lease.size)  # one that keeps its shapes is larger than was asked for
        self._lent.append(lease)
        return lease

    def follow_growth(self, lease: Lease) -> None:
        """Makes room for what a lent cache has grown by."""
        if lease.cache.capacity != lease.capacity:
            lease.measure()
            self._evict_all_over(self.budget)

    def take_back(self, lease: Lease) -> None:
        """Keeps the text that it holds, or else the graphs that it has recorded, or else nothing."""
        self._lent.remove(lease)
        if lease.is_forgotten or not lease.cache.is_whole:
            return
        lease.measure()
        if not lease.held:
            self._retire(lease)
        elif self._may_be_latest(lease):
            self._store_latest()
            self._latest = lease
            if self.prefixes.is_firm:
                self.prefixes.leave_room(lease.text_size)
        else:
            self._store(lease)
        self._evict_older_over(self.budget)

    def forget(self) -> None:
        """Drops every text. Calls that are under way go on, and leave nothing."""
        self.prefixes = self._new_prefix_cache(self.prefixes.share)
        for lease in self._lent:
            lease.is_forgotten = True
        if self._latest:
            self._retire(self._latest)
            self._latest = None

    def release(self, backend: Backend) -> None:
        """Frees what a backend holds between calls, and its idle caches."""
        self._idle = [lease for lease in self._idle if lease.kind.backend is not backend]
        backend.release()

    def clear(self) -> None:
        """Frees all but the lent caches."""
        self.prefixes.clear()
        self._latest = None
        self._idle.clear()

    @torch.inference_mode()
    def _continue_latest(self, kind: CacheKind, prompts: list[Keys]) -> Lease | None:
        """Returns the latest conversation's lease to a text that goes on from it. To any other it may give way."""
        latest = self._latest
        if not latest:
            return None
        room = self.prefixes.room // latest.cache.token_size
        if len(prompts) == 1 and latest.kind == kind:
            shared = shared_length(latest.held, prompts[0])
            if shared and shared >= min(latest.turn_start, room):
                self._latest = None
                latest.rewind(shared)
                return latest
        if len(latest.held) <= room or sum(map(len, prompts)) > room:  # a short text does not displace a long one
            self._store_latest()
        return None

    def _reuse_idle(self, kind: CacheKind, rows: int, slots: int) -> Lease | None:
        if not kind.has_few_shapes:
            return None
        for idle in reversed(self._idle):
            if idle.kind.backend is kind.backend and idle.cache.suits(rows, slots, kind.taps):
                self._idle.remove(idle)
                idle.cache.empty()
                return Lease(idle.cache, kind)
        return None

    def _new_cache(self, kind: CacheKind, rows: int, slots: int) -> KVCache:
        make = kind.backend.cache_for_rounds if kind.has_few_shapes else kind.backend.new_cache
        with suppress(torch.OutOfMemoryError):
            return make(rows, slots, kind.taps)
        self.clear()
        return make(rows, slots, kind.taps)

    def _may_be_latest(self, lease: Lease) -> bool:
        room = self.prefixes.room
        if lease.text_size > room:
            return not self.prefixes.is_firm
        return not self._latest or self._latest.text_size <= room  # a short text does not displace a long one

    def _store_latest(self) -> None:
        latest = self._latest
        self._latest = None
        if latest:
            self._store(latest)

    def _store(self, lease: Lease) -> None:
        """Moves as much of its text's start to the prefix cache as that holds."""
        try:
            self.prefixes.store(lease, [lease.held])
        finally:
            self._retire(lease)

    def _retire(self, lease: Lease) -> None:
        lease.held = []
        if lease.cache.keeps_shapes:
            self._idle.append(lease)
            del self._idle[:-MOST_IDLE]

    def _make_room(self, needed: int) -> None:
        """Evicts for a new cache. It may exceed the budget, as long as the machine can hold it."""
        if needed < SMALL_CACHE:
            self._evict_all_over(self.budget - needed)
            return
        free = free_memory(self._device)
        # A system grants more pages than it has, and kills the process that uses them.
        if self._device.type == "cpu" and needed > free + self.kept_size:
            raise NoMemoryError.because(f"its cache takes {needed / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free")
        limit = min(self.budget, self._affordable(free), free + self.size)  # others may have taken memory since
        self._evict_all_over(limit - needed)

    def _evict_older_over(self, limit: int) -> None:
        """Spares the latest conversation and the last idle cache."""
        while len(self._idle) > 1 and self.size > limit:
            del self._idle[0]
        others = self.size - self.prefixes.size
        self.prefixes.trim(limit - others)

    def _evict_all_over(self, limit: int) -> None:
        self._evict_older_over(limit)
        latest = self._latest
        if latest and self.size > limit:
            self._latest = None
            fitting = (limit - self.size) // latest.cache.token_size
            if fitting > 0:
                self.prefixes.store(latest, [latest.held[:fitting]])
        if self.size > limit:
            self._idle.clear()

    def _affordable(self, free: int) -> int:
        """Returns what all caches may take by default: half of the memory, or more if the user asks it for texts."""
        return max((free + self.size) // 2, self._text_limit or 0)

    def _share_of_texts(self) -> int:
        """Returns the part of the budget that older texts may take while nothing else needs it."""
        if self._text_limit is not None:
            return min(self._text_limit, self.budget)
        if self._device.type == "cuda":
            return self.budget // 5
        return min(HOST_TEXTS, self.budget // 2)

    def _new_prefix_cache(self, share: int) -> PrefixCache:
        return PrefixCache(share, self._text_limit is not None, self._is_hybrid, self._notice)


def _chosen_text_limit() -> int | None:
    chosen = os.environ.get(LIMIT_VARIABLE)
    if not chosen:
        return None
    if not chosen.isdecimal():
        raise SelfSpecError(f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {chosen!r}.")
    return int(chosen) * 1_000_000
