"""A tokenizer as llguidance reads it, which also gives the bytes of each token."""

import re
from typing import Any

import llguidance.hf

from selfspec.chat.markup import any_of
from selfspec.server.errors import ApiError


class GrammarVocabulary:
    """Wraps a tokenizer for llguidance, which takes about a second."""

    def __init__(self, tokenizer: Any, size: int, ends: list[int], param: str) -> None:
        try:
            self.tokenizer = llguidance.hf.from_tokenizer(tokenizer, max(size, len(tokenizer)), ends or None)
        except ValueError as error:
            raise ApiError(f"{param}: llguidance cannot read this model's tokenizer ({error}).", param) from None
        added = tokenizer.added_tokens_encoder.items()
        # No text in a grammar matches these, so it must name them.
        self.special = {text: token for text, token in added if self.tokenizer.is_special_token(token)}
        self._splitter = re.compile(f"({any_of(self.special)})")

    def split(self, text: str) -> list[str]:
        return list(filter(None, self._splitter.split(text)))

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for piece in self.split(text):
            if piece in self.special:
                tokens.append(self.special[piece])
            else:
                tokens += self.tokenizer.greedy_tokenize(piece)
        return tokens
