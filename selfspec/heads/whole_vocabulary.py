"""The draft vocabulary of a head that has had no text to count: every token of its LM head, or the model's.

Tokenizers give their lowest ids to common English tokens, and high ones to scripts such as Chinese. So while a text
keeps to the low ids, the CPU kernel reads only those rows and the text's own, and otherwise it reads them all.
"""

import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from selfspec.backends.cpu.readout import packed_readout, shared_readout
from selfspec.backends.readout import COMMON, SPECIAL, Readout
from selfspec.heads.vocabulary import DraftVocabulary
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like, read_weight

RECENT = 32  # tokens
MOST_RARE = 1 / 6  # this share of them may have high ids. In English about 4% do.


@dataclass
class _Seen:
    """It notes which tokens of one call's text have high ids."""

    rare: set[int] = field(default_factory=set)
    recent: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT))


class WholeVocabulary(DraftVocabulary):
    def __init__(self, parts: ModelParts, own: tuple[Tensor, Tensor] | None = None) -> None:
        """`own` is the head's LM head, if it has one: the tokens, and their rows."""
        self.like = head_like(parts)
        self.shape_logits = (lambda logits: logits.float()) if own else parts.shape_logits
        self.full_size = parts.vocabulary_size
        self.tokens = (own[0] if own else torch.arange(self.full_size)).to(self.like.device)
        self.common_slots = len(self.tokens)
        self.bias = torch.zeros_like(self.tokens, dtype=torch.float32)
        readout = None if own else shared_readout(parts)
        if readout is None:
            weights = own[1] if own else read_weight(parts.lm_head, self.like)
            readout = packed_readout(parts, weights) or Readout(weights.to(self.like))
        is_whole = self.common_slots == self.full_size  # so that a slot is its token
        self._narrows = is_whole and self.full_size >= 2 * COMMON and readout.can_narrow
        self.weights = readout
        self._calls = weakref.WeakKeyDictionary[object, _Seen]()
        self._rare: frozenset[int] | None = None  # that are on offer beside the low ids; None if all are
        self.clear()

    def clear(self) -> None:
        self._seen = _Seen()
        self._narrow()

    def serve(self, call: object) -> None:
        self._seen = self._calls.setdefault(call, _Seen())
        self._narrow()

    def serve_crowd(self) -> None:
        """Offers every token, as if the text were all rare ones."""
        self._seen = _Seen(recent=deque([True]))
        self._narrow()

    def admit(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            is_rare = COMMON <= token < self.full_size - SPECIAL
            self._seen.recent.append(is_rare)
            if is_rare:
                self._seen.rare.add(token)
        self._narrow()

    def _narrow(self) -> None:
        """Offers only the low ids and the text's own tokens, where that pays. For a small vocabulary it does not."""
        recent = self._seen.recent
        rare = None if recent.count(True) > MOST_RARE * len(recent) else frozenset(self._seen.rare)
        if rare == self._rare or not self._narrows:
            return
        self._rare = rare
        self.bias.zero_()
        if rare is None:
            self.weights.narrow(None)
        else:
            self.bias[COMMON:-SPECIAL] = -torch.inf
            self.bias[list(rare)] = 0
            self.weights.narrow(self.tokens[self.bias == 0])
