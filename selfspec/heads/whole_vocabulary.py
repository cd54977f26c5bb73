"""The draft vocabulary of a head that has had no text to count: every token, through the model's own LM head.

Tokenizers give their lowest ids to common English tokens, and high ones to scripts such as Chinese. So while a text
keeps to the low ids, the CPU kernel reads only those rows and the text's own, and otherwise it reads them all.
"""

import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from selfspec.backends.cpu.kernel.arena import Arena
from selfspec.backends.cpu.kernel.matrices import KernelMatrix, pack
from selfspec.backends.cpu.low_bit import COMMON, SPECIAL
from selfspec.backends.cpu.packing import is_packed
from selfspec.heads.vocabulary import DraftVocabulary
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like, in_use, read_weight

RECENT, MOST_RARE = 32, 1 / 6  # that share of the last tokens may have high ids. In English about 4% do.


@dataclass
class _Seen:
    """Of one call's text."""

    rare: set[int] = field(default_factory=set)
    recent: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT))


class WholeVocabulary(DraftVocabulary):
    def __init__(self, parts: ModelParts) -> None:
        self.like = head_like(parts)
        self.shape_logits = parts.shape_logits
        self.full_size = self.common_slots = parts.vocabulary_size
        self.tokens = torch.arange(self.full_size, device=self.like.device)
        self.bias = torch.zeros_like(self.tokens, dtype=torch.float32)
        if isinstance(matrix := vars(in_use(parts.lm_head)).get("matrix"), KernelMatrix):
            self.weights = KernelMatrix(matrix.panels, None)  # the same memory, with a choice of rows of its own
        else:
            weights = read_weight(parts.lm_head, self.like)
            packed = pack(weights.bfloat16(), None, Arena(), bits=8) if is_packed(parts.model) else None
            self.weights = packed if isinstance(packed, KernelMatrix) else weights.to(self.like.dtype)
        self._calls = weakref.WeakKeyDictionary[object, _Seen]()
        self._narrowed = ExitStack()
        self._shown = torch.empty(0)
        self._rare: frozenset[int] | None = None  # that are on offer beside the low ids; None if all are
        self.clear()

    def clear(self) -> None:
        self._seen = _Seen()
        self._narrow()

    def serve(self, call: object) -> None:
        self._seen = self._calls.setdefault(call, _Seen())
        self._narrow()

    def admit(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._seen.recent.append(is_rare := COMMON <= token < self.full_size - SPECIAL)
            if is_rare:
                self._seen.rare.add(token)
        self._narrow()

    def _narrow(self) -> None:
        """It would not pay for a small vocabulary."""
        recent = self._seen.recent
        rare = None if sum(recent) > MOST_RARE * len(recent) else frozenset(self._seen.rare)
        if rare == self._rare or self.full_size < 2 * COMMON or not isinstance(self.weights, KernelMatrix):
            return
        self._narrowed.close()
        self._rare = rare
        self.bias.zero_()
        if rare is not None:
            self.bias[COMMON:-SPECIAL] = -torch.inf
            self.bias[list(rare)] = 0
            self._shown = (self.tokens[self.bias == 0] // self.weights.panels.width).unique_consecutive()
            self._narrowed.enter_context(self.weights.only(self._shown))
