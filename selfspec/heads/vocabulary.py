"""The tokens that the head chooses from: the commonest of its training text, plus those of the current context.

The full LM head is a fifth of a small model's weights, far too much to read for each draft level.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.backends.cpu.readout import packed_readout
from selfspec.backends.readout import Readout
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like, row_reader
from selfspec.utils.machine import upload

CONTEXT_SLOTS = 768


def commonest(counts: Tensor, size: int) -> Tensor:
    """Ties go to the lower id, which tokenizers give to the commoner token."""
    return counts.argsort(descending=True, stable=True)[:size]


class DraftVocabulary:
    """It has a fixed number of slots, so that compiled rounds never change shape."""

    def __init__(self, parts: ModelParts, counts: Tensor, size: int, bits: int = 8) -> None:
        self.like = head_like(parts)
        self.shape_logits = parts.shape_logits
        self.read = row_reader(parts.lm_head, self.like)
        common = commonest(counts, size)
        self.common = set(common.tolist())
        self.common_slots = len(common)
        self.full_size = len(counts)
        self.spare = min(CONTEXT_SLOTS, len(counts))
        self.tokens = F.pad(common, (0, self.spare)).to(self.like.device)
        self.bias = torch.zeros_like(self.tokens, dtype=torch.float32)  # minus infinity for an empty slot
        weights = self.read(self.tokens)
        self.weights = packed_readout(parts, weights, bits) or Readout(weights.to(self.like.dtype))
        self._served: Callable[[], object] = lambda: None
        self._put_aside = weakref.WeakKeyDictionary[object, tuple[dict[int, int], list[Tensor]]]()
        self.clear()

    def clear(self) -> None:
        self._slot_of: dict[int, int] = {}  # oldest first
        self.bias[self.common_slots :] = -torch.inf

    def serve(self, call: object) -> None:
        """Gives a call back the context's slots as it left them, if others have drafted since. A new one gets none."""
        last = self._served()
        if last is call:
            return
        first = self.common_slots
        slots = [self.tokens[first:], self.bias[first:], *self.weights.storage_from(first)]
        if last is not None:
            self._put_aside[last] = self._slot_of, [part.clone() for part in slots]
        self.clear()
        self._slot_of, kept = self._put_aside.pop(call, ({}, []))
        for part, saved in zip(slots, kept, strict=False):
            part.copy_(saved)
        self._served = weakref.ref(call)

    def serve_crowd(self) -> None:
        """Offers no context's tokens. How well a request's drafts fare must not tell what the others' texts hold."""
        self.serve(self)

    def admit(self, tokens: Iterable[int]) -> None:
        """Gives each rare token a slot, taking the oldest one's when none is free."""
        changes: dict[int, int] = {}
        for token in tokens:
            if token not in self.common and token not in self._slot_of:
                slot = self._free_slot()
                self._slot_of[token] = slot
                changes[slot] = token
        if changes:
            slots, ids = upload([list(changes), list(changes.values())], self.like.device)
            self.tokens[slots] = ids
            self.bias.index_fill_(0, slots, 0)
            self.weights.set_rows(slots, self.read(ids))

    def _free_slot(self) -> int:
        if len(self._slot_of) < self.spare:
            return self.common_slots + len(self._slot_of)
        oldest = next(iter(self._slot_of))
        return self._slot_of.pop(oldest)

    def logits(self, normed: Tensor) -> Tensor:
        return self.shape_logits(self.weights(normed)) + self.bias

    def likeliest(self, logits: Tensor, sharpness: float, count: int) -> tuple[Tensor, Tensor]:
        """Returns the `count` largest probabilities after each node, and their tokens."""
        return self.weights.likeliest(logits, self.tokens, min(count, self.common_slots), sharpness)
