"""Keeps an answer inside a JSON schema, through llguidance."""

import json
from collections.abc import Sequence
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers import LogitsProcessor

from selfspec.server.bodies import Function
from selfspec.server.errors import ApiError

MAX_SCHEMA_CHARACTERS = 100_000
STACK_BYTES = 256 << 20  # llguidance compiles by recursion, and a long chain of $refs would overflow a usual stack
# Where whitespace is free, a small model may write nothing else.
LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def schema_grammar(schema: dict[str, Any]) -> str:
    return LLMatcher.grammar_from_json_schema(schema | LAYOUT)


def calls_grammar(functions: Sequence[Function], several: bool) -> str:
    """One {"name": ..., "arguments": ...}, or a list of them. Each schema stays a root, for its $refs."""
    rules = ['start: "[" call (", " call)* "]"' if several else "start: call"]
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {json.dumps(function.parameters | {'type': 'object'} | LAYOUT)}")
    return LLMatcher.grammar_from_lark("\n".join(rules))


def check_size(schemas: Sequence[dict[str, Any]], param: str) -> None:
    if (size := sum(len(json.dumps(schema, ensure_ascii=False)) for schema in schemas)) > MAX_SCHEMA_CHARACTERS:
        raise ApiError(f"{param}: {size} characters of schema exceed the limit of {MAX_SCHEMA_CHARACTERS}.", param)


def grammar_tokenizer(tokenizer: Any, vocabulary: int, ends: list[int], param: str) -> LLTokenizer:
    """It takes about a second to build."""
    try:
        return llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), ends or None)
    except ValueError as error:
        raise ApiError(f"{param}: llguidance cannot read this model's tokenizer ({error}).", param) from None


class Grammar:
    """`param` is the field that it came from."""

    def __init__(self, tokenizer: LLTokenizer, source: str, param: str) -> None:
        self.tokenizer, self.param = tokenizer, param
        self._matcher = LLMatcher(tokenizer, source, log_level=0)
        self.allowed()

    def allowed(self) -> np.ndarray:
        """Zero for each token that may not come next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split("<state>")[0].split())[:300]
            raise ApiError(f"{self.param}: the schema cannot be enforced ({cause}).", self.param)
        return allowed

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def accepts(self, text: str) -> bool:
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(self.tokenizer.greedy_tokenize(text)) and matcher.is_accepting()


class Mask(LogitsProcessor):
    """`generate` calls it once for each emitted token, in order, so a draft needs no state of its own."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self.grammar, self.start = grammar, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] > self.start:
            self.grammar.consume(int(input_ids[0, -1]))
        banned = torch.from_numpy(self.grammar.allowed()[: scores.shape[1]] == 0)
        return scores.masked_fill(banned.to(scores.device), -torch.inf)
