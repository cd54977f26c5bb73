"""The prefix cache: a prompt that starts like an earlier text is prefilled only from where the two part.

It copies texts between leased caches and its two stores. The cache manager decides when, and how much it may hold.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from selfspec.runtime.leases import Keys, Lease
from selfspec.runtime.room import is_out_of_memory
from selfspec.runtime.stores import BlockTrie, Checkpoints, shared_length

LIMIT_VARIABLE = "SELFSPEC_PREFIX_CACHE_MB"
LEAST_CHECKPOINTS = 6  # enough for the latest conversation


@dataclass(frozen=True)
class Scope:
    """Says whose texts a call may reuse. With no salts, it shares everything with its owner's other calls.

    A text is filed under its `keys`, and two texts share no state from the first key on in which they differ.
    """

    owner: Hashable = None
    salts: Mapping[int, Hashable] = field(default_factory=dict)  # by position in the text

    @property
    def shares_answers(self) -> bool:
        """Says whether earlier answers may be its drafts. A draft could be guessed token by token."""
        return not self.salts

    def keys(self, text: Sequence[int]) -> Keys:
        keys: Keys = list(text)
        for position, salt in self.salts.items():
            if position < len(keys):
                keys[position] = (salt, keys[position])
        return [(self.owner, first) for first in keys[:1]] + keys[1:]


class PrefixCache:
    """Holds the texts that no longer lie in a cache of their own."""

    def __init__(self, share: int, is_firm: bool, is_hybrid: bool, notice: Callable[[str], None]) -> None:
        """It may hold `share` bytes. Unless that `is_firm`, the latest conversation is kept whole beside them."""
        self.is_firm = is_firm
        self.notice = notice
        self._is_hybrid = is_hybrid
        self._checkpoints = Checkpoints(0, least=0 if is_firm else LEAST_CHECKPOINTS)
        self._blocks = BlockTrie(0)
        self.resize(share)

    @property
    def size(self) -> int:
        return self._blocks.size + self._checkpoints.size

    @property
    def room(self) -> int:
        """It holds at most so many bytes of keys and values."""
        return self._blocks.budget

    def resize(self, share: int) -> None:
        self.share = share
        self._checkpoints.budget = share // 2 if self._is_hybrid else 0
        self._blocks.budget = share - self._checkpoints.budget
        self.trim(share)

    def trim(self, size: int) -> None:
        """Drops the least recently used texts. The latest conversation's checkpoints stay, whatever their size."""
        self._blocks.trim(size - self._checkpoints.size)
        self._checkpoints.trim(size - self._blocks.size, self._checkpoints.least)

    def leave_room(self, size: int) -> None:
        """Counts so many bytes of keys and values, which lie elsewhere, against its share."""
        self._blocks.trim(self.room - size)

    def clear(self) -> None:
        self._blocks.trim(0)
        self._checkpoints.trim(0)

    @torch.inference_mode()
    def load(self, lease: Lease, texts: list[Keys], others: list[Lease]) -> list[int]:
        """Fills in the longest start of each row that it or one of the `others` holds, and returns their lengths."""
        known = [self._load_row(lease, place, text, others) for place, text in enumerate(texts)]
        if len(texts) == 1:
            lease.held = texts[0][: known[0]]
            self._blocks.discard(lease.held, lease.layout)
        return known

    @torch.inference_mode()
    def restore(self, lease: Lease, texts: list[Keys]) -> list[int]:
        """Gives each row of a hybrid the last states that were kept along its text, and returns their lengths."""
        recurrent = lease.cache.recurrent
        found = [self._checkpoints.find(text, lease.layout) for text in texts]
        recurrent.settle([0] * len(texts))  # which drops what the last round has logged
        for place, checkpoint in enumerate(found):
            for index, state in enumerate(recurrent.states.values()):
                state.value[place] = checkpoint.states[index] if checkpoint else 0
        lengths = [len(checkpoint.text) if checkpoint else 0 for checkpoint in found]
        recurrent.settle(lengths)
        return lengths

    def checkpoint(self, lease: Lease, place: int, text: Keys) -> None:
        """Keeps the states of a hybrid's row, which hold all of `text`."""
        with self._storing():
            states = [state.value[place] for state in lease.cache.recurrent.states.values()]
            self._checkpoints.store(text, states, lease.layout)

    def store(self, lease: Lease, texts: list[Keys]) -> None:
        """Copies each row's text to the stores."""
        with self._storing():
            fit = [self._blocks.store(text, lease.row(place), lease.layout) for place, text in enumerate(texts)]
            if not all(fit) and (self.is_firm or len(texts) > 1):
                self.notice(
                    f"A text outgrew the prefix cache's {self.share / 1e6:.0f} MB, so only its start is kept. "
                    f"Set {LIMIT_VARIABLE} to raise that."
                )

    def _load_row(self, lease: Lease, place: int, text: Keys, others: Iterable[Lease]) -> int:
        tensors = lease.row(place)
        known = len(lease.held)
        for other in others:
            shared = shared_length(other.held, text) if other.layout == lease.layout else 0
            if shared > known:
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
            self.notice(f"The prefix cache ran out of memory, and was emptied. Lower {LIMIT_VARIABLE}.")
