"""Gives a crowd one cache, with a row for each member.

The CPU kernel reads each member's own cache where it lies. PyTorch's attention needs the rows in one tensor, so on
other backends a member's cache is copied into a row when it joins, and back when it leaves.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import GROWTH, KVCache
from selfspec.decoding.crowd import row_bucket
from selfspec.decoding.decoder import Decoder
from selfspec.runtime.cache_manager import CacheManager
from selfspec.runtime.leases import CacheKind, Lease
from selfspec.runtime.room import NoMemoryError

SHORT = 2048  # tokens; texts up to this length are of one class
CLASS_RATIO = 4  # between the longest texts of one class and of the next


def length_class(backend: Backend, length: int) -> int:
    """In one tensor every row is as long as the longest, so only texts of like length share one."""
    if backend.traits.reads_rows_apart or length <= SHORT:
        return 0
    return 1 + length_class(backend, length // CLASS_RATIO)


def copied_lengths(backend: Backend, lengths: Sequence[int]) -> list[int]:
    """Returns the lengths of the rows that texts of these lengths need besides their own caches, to share rounds."""
    if backend.traits.reads_rows_apart:
        return []
    classes = defaultdict(list)
    for length in lengths:
        classes[length_class(backend, length)].append(length)
    shared = [alike for alike in classes.values() if len(alike) > 1]
    return [max(alike) for alike in shared for _ in range(row_bucket(len(alike)))]


class Seating(Protocol):
    """It changes only between rounds."""

    seated: list[Decoder]  # in the order of their rows

    def add(self, members: list[Decoder]) -> None: ...

    def remove(self, member: Decoder, goes_on: bool) -> None:
        """If the member `goes_on`, its own cache is brought up to date."""

    def cache(self, nodes: int) -> KVCache:
        """Returns the cache for a round of so many nodes. It may have more rows than there are members."""


def new_seating(kind: CacheKind, caches: CacheManager) -> Seating:
    return InPlace(kind.backend) if kind.backend.traits.reads_rows_apart else Copied(kind, caches)


class InPlace:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.seated: list[Decoder] = []

    def add(self, members: list[Decoder]) -> None:
        self.seated += members

    def remove(self, member: Decoder, goes_on: bool) -> None:
        self.seated.remove(member)

    def cache(self, nodes: int) -> KVCache:
        return self.backend.join([member.cache for member in self.seated])


class Copied:
    """The members have the first rows of a cache that the manager lends. The last moves up when another leaves."""

    def __init__(self, kind: CacheKind, caches: CacheManager) -> None:
        self.seated: list[Decoder] = []
        self._kind = replace(kind, has_few_shapes=True)
        self._caches = caches
        self._lease: Lease | None = None
        self._in_use: KVCache | None = None  # what the rounds since the last change have run on
        self._written = 0  # no slot that a round has written reaches it

    @property
    def _whole(self) -> KVCache:
        assert self._lease is not None
        return self._lease.cache

    def add(self, members: list[Decoder]) -> None:
        self._settle()
        everyone = [*self.seated, *members]
        try:
            if not self._lease or len(self._whole.rows) < len(everyone):
                self._move_house(everyone)
            self._whole.grow(max(map(_length, members)))
            for member in members:
                member.cache.recurrent.settle(member.text.lengths)
                self._whole.copy_row(len(self.seated), member.cache, 0, _length(member), self._written)
                self.seated.append(member)
        finally:
            self._give_back_if_empty()

    def remove(self, member: Decoder, goes_on: bool) -> None:
        self._settle()
        whole = self._whole
        row = self.seated.index(member)
        if goes_on:
            _check(whole)
            member.cache.grow(_length(member) + 1)
            member.cache.copy_row(0, whole, row, _length(member))
        last = self.seated.pop()
        if last is not member:
            self.seated[row] = last
            whole.copy_row(row, whole, len(self.seated), _length(last), self._written)
        self._give_back_if_empty()

    def cache(self, nodes: int) -> KVCache:
        """Where a new shape is dear, the rows fill a bucket. Elsewhere a row costs arithmetic, so none is spare."""
        count = len(self.seated)
        if self._whole.keeps_shapes and len(self._whole.rows) > _room_for(count):
            self._move_house(self.seated)
        whole = self._whole
        _check(whole)
        slots = max(map(_length, self.seated)) + max(nodes, whole.block)
        self._written = max(self._written, slots)
        if slots > whole.capacity:
            self._settle()
        whole.grow(slots)
        assert self._lease is not None
        self._caches.follow_growth(self._lease)
        if self._in_use is None:
            self._in_use = whole if whole.keeps_shapes else whole.of_rows(slice(count))
        return self._in_use

    def _settle(self) -> None:
        """A hybrid's states take in the last round's tokens only now, and must before their rows move."""
        cache, self._in_use = self._in_use, None
        if cache and cache.recurrent:
            spare = [0] * (len(cache.rows) - len(self.seated))
            cache.recurrent.settle([*map(_length, self.seated), *spare])

    def _move_house(self, everyone: list[Decoder]) -> None:
        self._settle()
        if self._lease:
            _check(self._whole)
        lease = self._caches.lend(self._kind, _room_for(len(everyone)), max(map(_length, everyone)) + GROWTH)
        try:
            for row, member in enumerate(self.seated):
                lease.cache.copy_row(row, self._whole, row, _length(member))
        except BaseException:
            self._caches.take_back(lease)
            raise
        if self._lease:
            self._caches.take_back(self._lease)
        self._lease = lease

    def _give_back_if_empty(self) -> None:
        if self._lease and not self.seated:
            self._caches.take_back(self._lease)
            self._lease = None


def _room_for(members: int) -> int:
    """A cache of one row would be taken from the pool of lone requests, and bring no graphs for a crowd."""
    return max(2, row_bucket(members))


def _length(member: Decoder) -> int:
    return member.text.lengths[0]


def _check(cache: KVCache) -> None:
    if not cache.is_whole:
        raise NoMemoryError.because("the cache that it shared with other requests could not grow")
