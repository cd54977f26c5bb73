"""The same round in a few shapes, over a cache that stays in place, as compilers and recorded graphs need."""

import torch

from selfspec.decoding.round import Round
from selfspec.runtime.store import Store

SMALLEST_BUCKET = 256  # slots
MARGIN = 8  # slots past the extent; a slice of the whole would be a case of its own for a compiler
USUAL_SLOTS = 2048  # over all rows: a kept cache has room for so many, since growing it outdates every graph
MOST_SLACK = 4  # a kept cache that is this many times too large gives its memory back


def bucket(slots: int) -> int:
    """256, 384, 512, 768, 1024, ..."""
    power = max(SMALLEST_BUCKET, 1 << (slots - 1).bit_length())
    return power * 3 // 4 if power > SMALLEST_BUCKET and slots <= power * 3 // 4 else power


class StaticRound(Round):
    keeps_shapes = True

    def __init__(self, eager: Round) -> None:
        super().__init__(eager.passes, eager.drafter)
        self._store: Store | None = None

    def keeps_store(self, batch: int, slots: int) -> bool:
        kept, wanted = self._store, _capacity(batch, slots)
        return kept is not None and len(kept.rows) == batch and wanted <= kept.capacity <= MOST_SLACK * wanted

    def has_room(self, store: Store, slots: int) -> bool:
        return bucket(slots) + MARGIN <= store.capacity

    @torch.inference_mode(False)  # the next call may be outside it
    def new_store(self, batch: int, slots: int, stacked: bool = True) -> Store:
        if not self.keeps_store(batch, slots):
            self._store = None  # first, or both would be held
        self._store = self._store or super().new_store(batch, _capacity(batch, slots), stacked)
        for tensor in self._store.tensors:
            tensor.zero_()  # a mask does not hide what is not a number
        return self._store

    def begin(self, store: Store, slots: int) -> int:
        if not self.has_room(store, slots):
            kept, self._store = self._store, None  # one that runs out of memory halfway is not used again
            with torch.inference_mode(False):
                store.resize(bucket(slots) + MARGIN)
            self._store = kept
        return bucket(slots) if self.runner.reads_whole_extent else store.capacity


def _capacity(batch: int, slots: int) -> int:
    return bucket(max(slots, USUAL_SLOTS // batch)) + MARGIN
