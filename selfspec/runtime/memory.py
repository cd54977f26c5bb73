"""Decides whose texts a call may reuse, and keeps earlier answers for n-gram lookup."""

from collections.abc import Callable, Collection, Hashable
from functools import cached_property
from typing import Any

import torch

from selfspec.drafting.ngram import EarlierAnswers
from selfspec.hf.changes import Values
from selfspec.hf.parts import ModelParts
from selfspec.runtime.exchanges import Exchanges
from selfspec.runtime.prefix_cache import Scope

ANSWER_TOKENS = 1 << 15  # about 10 MB with their index
ANSWER_STORES = 16  # one for each choice of LoRAs and each owner


class Memory:
    """It holds for one state of the weights. To forget is to make a new one, which no call under way can write to."""

    def __init__(
        self,
        parts: ModelParts,
        remember: bool | None,
        keeps_texts: bool,
        notice: Callable[[str], None],
        get_tokenizer: Callable[[], Any] | None = None,
    ) -> None:
        """With `remember=None`, a call that names no `Scope` reuses only a whole earlier call that it continues.

        `keeps_texts` says whether the cache manager has a prefix cache.
        """
        self.device = parts.device
        self.notice = notice
        self.loras: Hashable = ()  # a call sees only what was left under the same model and active LoRAs
        self._is_private = remember is None
        self._keeps_answers = remember is not False
        self._get_tokenizer = get_tokenizer
        self._answers: dict[Hashable, EarlierAnswers] = {}  # the least recently used first
        self._values = Values(parts.model) if keeps_texts else None

    def scope_of(self, prompt: list[int]) -> Scope:
        """Says whose texts a row may reuse, if its call names no scope."""
        return self._exchanges.scope(prompt) if self._is_private else Scope()

    def answers(self, scope: Scope) -> EarlierAnswers | None:
        """A private call needs none: it finds the answer that it continues in its own prompt."""
        if not (self._keeps_answers and scope.shares_answers):
            return None
        key = (self.loras, scope.owner)
        answers = self._answers.pop(key, None) or EarlierAnswers(ANSWER_TOKENS)
        self._answers[key] = answers
        if len(self._answers) > ANSWER_STORES:
            del self._answers[next(iter(self._answers))]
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
        """Says whether, in this call, a token's states depend on nothing but the text and the weights."""
        if self._values is None:
            return False
        if self._values.has_hooks():
            self.notice("A hook may change what the layers compute, so the prefix cache is off until you remove it.")
            return False
        if torch.is_autocast_enabled(self.device.type):
            self.notice("The prefix cache is off under autocast. Load the model with that dtype instead.")
            return False
        return True
