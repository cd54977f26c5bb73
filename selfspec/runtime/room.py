"""What a call's cache takes, and the error for a call that does not fit in memory."""

import errno
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from selfspec.decoding.backend import Backend
from selfspec.errors import SelfSpecError

# How torch's allocators for a CPU and for MPS, and CUDA's own libraries, word it in a plain RuntimeError.
EXHAUSTED = re.compile("can't allocate memory|not enough memory|bad_alloc|out of memory|ALLOC_FAILED")


class NoMemoryError(SelfSpecError, torch.OutOfMemoryError, MemoryError):
    """A program that catches torch's error or Python's, to try a smaller batch, catches this too."""

    @classmethod
    def because(cls, cause: str) -> "NoMemoryError":
        return cls(
            f"There is not enough memory for this call: {cause.rstrip('.')}. "
            "Answer fewer prompts at once, shorten them, or lower max_new_tokens."
        )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(EXHAUSTED.search(str(error)))


class CacheSize(NamedTuple):
    """Gives the bytes that a cache takes for each row and for each token."""

    row: int  # a hybrid's recurrent states, and their copy for drafting or for a checkpoint
    token: int

    @classmethod
    def measure(cls, backend: Backend, taps: Sequence[int]) -> "CacheSize":
        probe = backend.new_cache(1, 1, taps)
        states = probe.recurrent.states.values()
        return cls(2 * sum(state.value.nbytes for state in states), probe.token_size)

    def of(self, lengths: Sequence[int]) -> int:
        return self.row * len(lengths) + self.token * sum(lengths)
