"""What one call leaves for the next: the prefix cache, and earlier answers for n-gram lookup."""

import os
from collections.abc import Callable, Collection, Hashable
from functools import cached_property
from typing import Any

import torch

from selfspec.drafting.ngram import Answers
from selfspec.errors import SelfSpecError
from selfspec.hf.changes import Values
from selfspec.hf.parts import ModelParts
from selfspec.runtime.exchanges import Exchanges
from selfspec.runtime.prefix_cache import BUDGET_VARIABLE, PrefixCache, Scope, current_scope
from selfspec.utils.machine import free_memory

HOST_BUDGET = 512_000_000  # bytes
ANSWER_TOKENS = 1 << 15  # about 10 MB with their index
ANSWER_STORES = 16  # one for each choice of adapters and each owner


class Memory:
    """For one state of the model's weights. To forget is to make a new one, which no call under way can write to."""

    def __init__(
        self,
        parts: ModelParts,
        remember: bool | None,
        notice: Callable[[str], None],
        get_tokenizer: Callable[[], Any] | None = None,
    ) -> None:
        """With `remember=None`, a call that names no `Scope` reuses only a whole earlier call that it continues."""
        self.device = parts.device
        self.notice = notice
        self._is_private = remember is None
        self._get_tokenizer = get_tokenizer
        self.adapters: Hashable = ()
        self._answers: dict[Hashable, Answers] | None = None if remember is False else {}  # least recently used first
        limit = 0 if remember is False else _chosen_budget()
        budget = _default_budget(parts.device) if limit is None else limit
        self.prefixes = PrefixCache(budget, limit is not None, parts.is_hybrid, notice)
        self._values = Values(parts.model) if self.prefixes.budget else None

    def switch(self, adapters: Hashable) -> None:
        """A call sees only what was left under the same choice of peft's adapters."""
        self.adapters = adapters

    def scope_of(self, prompt: list[int]) -> Scope:
        """Whose texts this row of a call may reuse."""
        if given := current_scope():
            return given
        return self._exchanges.scope(prompt) if self._is_private else Scope()

    def answers(self, scope: Scope) -> Answers | None:
        """A private call needs none: it finds the answer that it continues in its own prompt."""
        if self._answers is None or not scope.shares_answers:
            return None
        key = (self.adapters, scope.owner)
        answers = self._answers.pop(key, None) or Answers(ANSWER_TOKENS)
        self._answers = dict([*self._answers.items(), (key, answers)][-ANSWER_STORES:])
        return answers

    def record(self, scope: Scope, prompt: list[int], answer: list[int], ends: Collection[int]) -> None:
        """Whoever names an owner keeps that owner's exchanges."""
        if answers := self.answers(scope):
            answers.store(prompt, answer)
        elif self._is_private and scope.owner is None:
            self._exchanges.record(scope, prompt, answer, ends)

    @cached_property
    def _exchanges(self) -> Exchanges:
        try:
            return Exchanges(self._get_tokenizer() if self._get_tokenizer else None)
        except Exception:  # a checkpoint need not have a tokenizer, and a call never fails for want of one
            return Exchanges()

    def is_stale(self) -> bool:
        return self._values is not None and self._values.have_changed()

    def may_reuse(self) -> bool:
        """Whether, in this call, a token's states depend on nothing but the text and the weights."""
        if self._values is None:
            return False
        if self._values.has_hooks():
            self.notice("A hook may change what the layers compute, so the prefix cache is off until you remove it.")
            return False
        if torch.is_autocast_enabled(self.device.type):
            self.notice("The prefix cache is off under autocast. Load the model with that dtype instead.")
            return False
        return True


def _chosen_budget() -> int | None:
    if not (chosen := os.environ.get(BUDGET_VARIABLE)):
        return None
    if not chosen.isdecimal():
        raise SelfSpecError(f"{BUDGET_VARIABLE} must be a whole number of megabytes, not {chosen!r}.")
    return int(chosen) * 1_000_000


def _default_budget(device: torch.device) -> int:
    free = free_memory(device)
    return free // 10 if device.type == "cuda" else min(HOST_BUDGET, free // 4)
