"""A cache as the cache manager lends it: with what it was made for, and the text that it holds."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.runtime.stores import BLOCK

Keys = list[Hashable]  # a text: each token, or the token with a salt


@dataclass(frozen=True)
class CacheKind:
    """A call may go on in the cache of another only if the two are of one kind."""

    backend: Backend
    loras: Hashable  # the model, and which of its LoRAs are active
    taps: tuple[int, ...]
    has_few_shapes: bool
    in_inference_mode: bool
    finishes_prompts: bool = False  # whether every token of a prompt has its last state


class Lease:
    """It stays with its cache while that is lent, is the latest conversation's, or lies idle."""

    def __init__(self, cache: KVCache, kind: CacheKind) -> None:
        self.cache = cache
        self.kind = kind
        # With other taps a cache holds other states. A head's own layer comes along, though the head redoes it.
        shapes = tuple((len(tensor), tensor.shape[2], tensor.shape[4]) for tensor in cache.tensors)
        self.layout = (kind.loras, kind.taps, kind.finishes_prompts, shapes)
        self.held: Keys = []  # the text that a cache of one row holds for good
        self.turn_start = 0  # a text that shares so much of it is its next turn
        self.is_forgotten = False  # it was lent before a `forget`, so no other call may see its text
        self.measure()

    def measure(self) -> None:
        """Notes the cache's present size, in slots and in bytes."""
        self.capacity = self.cache.capacity
        self.size = self.cache.nbytes

    @property
    def text_size(self) -> int:
        """Counts the bytes that `held` takes."""
        return len(self.held) * self.cache.token_size

    def row(self, place: int) -> list[Tensor]:
        return [tensor[:, place] for tensor in self.cache.tensors]

    def rewind(self, length: int) -> None:
        """Keeps only the first `length` tokens of its text."""
        for tensor in self.cache.tensors:  # a mask does not hide what is not a number
            tensor[..., length : len(self.held) + BLOCK, :] = 0
        del self.held[length:]
