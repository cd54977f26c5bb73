"""Carries a call's text between its cache and the two stores."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from selfspec.engine.text import Text
from selfspec.errors import SelfSpecError
from selfspec.memory.answers import Answers
from selfspec.memory.prefixes import PrefixCache
from selfspec.memory.sharing import current_scope
from selfspec.models.changes import Values
from selfspec.models.parts import ModelParts
from selfspec.system.machine import free_memory

BUDGET_VARIABLE = "SELFSPEC_PREFIX_CACHE_MB"
HOST_BUDGET = 512_000_000  # bytes
ANSWER_TOKENS = 1 << 15  # about 10 MB with their index
ANSWER_STORES = 16  # one for each choice of adapters and each owner


class Memory:
    """For one state of the model's weights. To forget is to make a new one, which no call under way can write to."""

    def __init__(self, parts: ModelParts, remember: bool | None, notice: Callable[[str], None]) -> None:
        """With `remember=None` it keeps answers alone, which no change to the weights can make wrong."""
        self.device, self.notice, self._is_hybrid = parts.device, notice, parts.is_hybrid
        self._adapters: Hashable = ()
        self._answers: dict[Hashable, Answers] | None = None if remember is False else {}  # least recently used first
        self.prefixes = PrefixCache(_budget(parts.device) if remember else 0)
        self._values = Values(parts.model) if self.prefixes.budget else None

    def switch(self, adapters: Hashable) -> None:
        """A call sees only what was left under the same choice of peft's adapters."""
        self._adapters = adapters

    @property
    def answers(self) -> Answers | None:
        if self._answers is None or not (scope := current_scope()).shares_answers:
            return None
        key = (self._adapters, scope.owner)
        answers = self._answers.pop(key, None) or Answers(ANSWER_TOKENS)
        self._answers = dict([*self._answers.items(), (key, answers)][-ANSWER_STORES:])
        return answers

    def is_stale(self) -> bool:
        return self._values is not None and self._values.have_changed()

    def may_reuse(self) -> bool:
        """Whether, in this call, a token's states depend on nothing but the text and the weights."""
        if self._values is None:
            return False
        if self._is_hybrid:
            self.notice(
                "The prefix cache is off for a hybrid. To continue a conversation, pass its cache to generate."
            )
            return False
        if self._values.has_hooks():
            self.notice("A hook may change what the layers compute, so the prefix cache is off until you remove it.")
            return False
        if torch.is_autocast_enabled(self.device.type):
            self.notice("The prefix cache is off under autocast. Load the model with that dtype instead.")
            return False
        return True

    def load_prefixes(self, text: Text, cache: Any) -> list[int]:
        """Returns how many tokens of each row the empty `cache` now holds."""
        texts = map(current_scope().keys, text.texts)
        return [self.prefixes.load(keys, *self._row(cache, row)) for row, keys in enumerate(texts)]

    @contextmanager
    def keeping_prefixes(self, text: Text, cache: Any) -> Iterator[None]:
        """Around the answering of prompts that `cache` holds. However that ends, the prompts are kept."""
        prompts = [list(tokens) for tokens in text.texts]
        if is_batch := len(prompts) > 1:  # a row that ends early leaves the cache
            self._store(prompts, cache)
        try:
            yield
        except BaseException:
            if not is_batch:
                self._store(prompts, cache)
            raise
        self._store([text.texts[row][:-1] for row in text.rows], cache)

    def _store(self, texts: list[list[int]], cache: Any) -> None:
        try:
            keyed = map(current_scope().keys, texts)
            fit = [self.prefixes.store(keys, *self._row(cache, row)) for row, keys in enumerate(keyed)]
        except BaseException as error:
            self.prefixes = PrefixCache(self.prefixes.budget)  # it was left half changed
            if not isinstance(error, torch.OutOfMemoryError):  # which is not worth a finished answer
                raise
            self.notice(f"The prefix cache ran out of memory, and was emptied. Lower {BUDGET_VARIABLE}.")
        else:
            if not all(fit):
                self.notice(
                    f"A text outgrew the prefix cache's {self.prefixes.budget / 1e6:.0f} MB, so only its start is "
                    f"kept. Set {BUDGET_VARIABLE} to raise that."
                )

    def store_answers(self, text: Text) -> None:
        if (answers := self.answers) is not None:
            for tokens, length in zip(text.texts, text.request.mask.sum(1).tolist(), strict=True):
                answers.store(tokens[:length], tokens[length:])

    def _row(self, cache: Any, place: int) -> tuple[list[Tensor], Hashable]:
        """With other exits a cache holds other states. A head's own layer comes along, though the head redoes it."""
        tensors = [tensor[:, place] for tensor in cache.tensors]
        return tensors, (self._adapters, tuple(cache.exits), tuple(map(len, tensors)))


def _budget(device: torch.device) -> int:
    if chosen := os.environ.get(BUDGET_VARIABLE):
        if not chosen.isdecimal():
            raise SelfSpecError(f"{BUDGET_VARIABLE} must be a whole number of megabytes, not {chosen!r}.")
        return int(chosen) * 1_000_000
    free = free_memory(device)
    return free // 10 if device.type == "cuda" else min(HOST_BUDGET, free // 4)
