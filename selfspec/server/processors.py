"""What a request does to the model's scores: its penalties and its grammar."""

from collections.abc import Collection
from typing import Any

import numpy as np
import regex
import torch
from llguidance import LLMatcher
from torch import Tensor
from transformers import LogitsProcessor

from selfspec.chat.families import Family
from selfspec.chat.reasoning import Reasoning, Tracker
from selfspec.server.errors import ApiError
from selfspec.server.grammars import unenforceable
from selfspec.server.protocols.completions import GenerationBody
from selfspec.server.vocabulary import GrammarVocabulary


class Penalties(LogitsProcessor):
    """Applies OpenAI's `logit_bias` and its two penalties, which count the answer's tokens but not the prompt's."""

    def __init__(self, body: GenerationBody, prompt_length: int, vocabulary: int) -> None:
        self.frequency = body.frequency_penalty
        self.presence = body.presence_penalty
        self.start = prompt_length
        self._seen: set[int] = set()
        self._bias = torch.zeros(vocabulary)
        for token, bias in body.logit_bias.items():
            if int(token) >= vocabulary:
                raise ApiError(f"logit_bias: {token} is no token. The ids end at {vocabulary - 1}.", "logit_bias")
            self._bias[int(token)] = bias

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] > self.start:
            token = int(input_ids[0, -1])
            penalty = self.frequency
            if token not in self._seen:
                penalty += self.presence
                self._seen.add(token)
            self._bias[token] -= penalty
        self._bias = self._bias.to(scores.device)
        return scores + self._bias


class Constraint(LogitsProcessor):
    """Holds a reply to a grammar, but leaves its reasoning free.

    `generate` calls it once for each emitted token, in order, so a draft needs no state of its own.
    """

    def __init__(self, vocabulary: GrammarVocabulary, reasoning: Reasoning, prompt: str, param: str) -> None:
        """The `prompt` may have opened the reasoning. `param` is the field that asked for the grammar."""
        self.vocabulary = vocabulary
        self.param = param
        self._tracker = Tracker(reasoning, prompt)
        self._is_first_call = True
        self._matcher: LLMatcher | None = None  # while a grammar holds

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._is_first_call:
            self._follow(int(input_ids[0, -1]))
        self._is_first_call = False
        banned = self._banned(scores.shape[1])
        if banned is None:
            return scores
        mask = torch.from_numpy(banned).to(scores.device)
        scores = scores.masked_fill(mask, -torch.inf)
        # The model's generation config may have banned all that the grammar allows. The request comes first.
        return scores.masked_fill(~mask & scores.isneginf().all(), 0)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary.tokenizer, grammar, log_level=0)
        self._allowed(matcher)
        return matcher

    def _allowed(self, matcher: LLMatcher) -> np.ndarray:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        if matcher.is_error():
            raise unenforceable(self.param, matcher.get_error())
        return allowed

    def _banned(self, size: int) -> np.ndarray | None:
        if self._matcher is None:
            return None
        return self._allowed(self._matcher)[:size] == 0

    def _follow(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
        if self._tracker.add(self.vocabulary.tokenizer.decode_bytes([token])):
            self._matcher = None
            self._resume()
        if self._tracker.is_reasoning:
            self._matcher = None
        else:
            self._watch()

    @property
    def _written(self) -> str:
        """Returns the text since reasoning or a call last ended."""
        return self._tracker.written.decode(errors="ignore")

    def _resume(self) -> None:
        """Reasoning has just ended."""

    def _watch(self) -> None:
        """A token has come that is no part of the reasoning."""

    def _start(self, matcher: LLMatcher, written: str) -> bool:
        """`written` is the grammar's start, which the model wrote freely. Returns whether all of it fits."""
        self._matcher = matcher.deep_copy()
        tokens = self.vocabulary.encode(written)
        return self._matcher.try_consume_tokens(tokens) == len(tokens)


class WholeAnswer(Constraint):
    """It holds the whole answer to a `response_format`, or to calls that must be made."""

    def __init__(self, first: str, later: str, *settings: Any) -> None:
        """The grammar `first` holds from the start and may open reasoning, and `later` holds after that."""
        super().__init__(*settings)
        self._later = self._compile(later)
        self._matcher = None if self._tracker.is_reasoning else self._compile(first)

    def _resume(self) -> None:
        self._start(self._later, self._written)

    def _banned(self, size: int) -> np.ndarray | None:
        if self._matcher is None:  # the reply must not end before its answer
            return np.isin(np.arange(size), self.vocabulary.tokenizer.eos_tokens)
        return super()._banned(size)


class StrictCalls(Constraint):
    """The model chooses whether to call. Each call is held to the grammar from the moment that it begins."""

    def __init__(self, grammar: str, family: Family, names: Collection[str], *settings: Any) -> None:
        super().__init__(*settings)
        self.family = family
        self.names = names
        self._call = self._compile(grammar)

    def _watch(self) -> None:
        if self._matcher:
            if self.family.is_closed and self._matcher.is_accepting():
                self._release()
            return
        begun = self._begun(self._written)
        if begun and not self._start(self._call, begun):
            self._release()  # one token both began the call and spoiled it

    def _release(self) -> None:
        self._matcher = None
        self._tracker.written = b"."  # so that what follows is not the reply's start

    def _begun(self, text: str) -> str | None:
        """Returns the call so far, as the grammar spells it."""
        if trigger := self.family.trigger:
            return "".join(text.partition(trigger)[1:])
        for found in regex.finditer(self.family.naming, text):
            # A name at the very end may still grow.
            if found["name"] in self.names and found.end("name") < len(text):
                return self.family.start(found["name"]) + text[found.end() :]
        return None
