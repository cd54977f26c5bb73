"""Finds the earlier call that a prompt continues, so that a call can reuse that one and nothing else.

Reuse shows in a call's timing. If any shared start were reused, a caller could guess another's text token by token.
So every text is filed under a salt of its own, and a prompt gets an earlier text's salts only if it holds all of that
text: the prompt and the answer. Texts are compared by their digests, so a near miss takes as long as any other.
"""

import hashlib
import re
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from selfspec.chat.reasoning import REASONINGS
from selfspec.runtime.prefix_cache import Scope
from selfspec.runtime.stores import shared_length

KEPT_FORMS = 1 << 14  # an exchange has up to five
KEPT_TOKENS = 1 << 23
CLOSERS = re.compile("|".join(re.escape(reasoning.close) for reasoning in REASONINGS.values()))
MARKERS = [marker for one in REASONINGS.values() for marker in (one.open, one.close, one.resume) if marker]
# What a chat template adds or drops at will, when it writes an answer back as an earlier turn.
LAYOUT = re.compile("|".join(map(re.escape, MARKERS)))


class Exchange(NamedTuple):
    """Holds a prompt and its answer, in one of the forms in which a later prompt may hold them."""

    tokens: "array[int]"  # that such a prompt may reuse
    salts: Mapping[int, Hashable]
    length: int  # of the form, in bytes


class Exchanges:
    """With a tokenizer, it also knows an answer that was made into text and tokenised again."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._tokenizer = tokenizer
        self._spelled = 0 if tokenizer is None else len(tokenizer)  # an embedding may have more rows
        self._kept: OrderedDict[tuple[Hashable, bytes], Exchange] = OrderedDict()  # by owner and digest, oldest first
        self._lengths: Counter[int] = Counter()
        self._size = 0  # tokens

    def scope(self, prompt: list[int], owner: Hashable = None, opening: int = 0, names: Iterable[bytes] = ()) -> Scope:
        """It may reuse the longest of the owner's exchanges that it holds, or that has one of these `names`.

        Failing that, it shares its first `opening` tokens with the owner's prompts that have just that opening.
        """
        digests = [*names, *self._digests_of_starts(prompt)]
        continued = [self._kept[owner, digest] for digest in digests if (owner, digest) in self._kept]
        tokens = array("i", prompt)
        longest = max(continued, key=lambda exchange: len(exchange.tokens), default=None)
        length = shared_length(longest.tokens, tokens) if longest else 0
        if longest and length > opening:
            inherited = {position: salt for position, salt in longest.salts.items() if position < length}
            return Scope(owner, {**inherited, length: object()})
        return Scope(owner, {0: _digest(tokens[:opening].tobytes()), opening: object()})

    def record(
        self, scope: Scope, prompt: list[int], answer: list[int], ends: Collection[int], name: bytes | None = None
    ) -> None:
        """An end token at the answer's end need not come back. `name` is a digest by which the caller knows it."""
        if not answer:
            return
        ran = array("i", prompt + answer[:-1])  # the last token has no state yet
        if len(answer) > 1 and answer[-1] in ends:
            answer = answer[:-1]
        if name:
            self._add((scope.owner, name), Exchange(ran, scope.salts, 0))
        for form, is_whole in self._forms(prompt, answer).items():
            tokens = ran if is_whole else ran[: len(prompt)]
            self._add((scope.owner, _digest(form)), Exchange(tokens, scope.salts, len(form)))

    def _forms(self, prompt: list[int], answer: list[int]) -> dict[bytes, bool]:
        """Maps each form to whether it holds the whole answer. One who has not seen the reasoning must not guess."""
        forms = {_as_tokens(prompt + answer): True}
        if self._spelled:
            opening = _as_text(self._decode(prompt))
            texts = [self._decode(answer), self._decode(answer, skip_special_tokens=True)]
            forms |= {opening + _as_text(CLOSERS.split(text)[-1]): False for text in texts}
            forms |= {opening + _as_text(text): True for text in texts}
            forms.pop(opening, None)  # a prompt alone is no exchange
        return forms

    def _digests_of_starts(self, prompt: list[int]) -> Iterator[bytes]:
        """Yields the digests of those that are as long as some kept form."""
        forms = [_as_tokens(prompt)]
        if self._spelled:
            forms.append(_as_text(self._decode(prompt)))
        for form in forms:
            digest = hashlib.sha256()
            start = 0
            for end in filter(self._lengths.get, range(1, len(form) + 1)):
                digest.update(form[start:end])
                start = end
                yield digest.digest()

    def _decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        spelled = [token for token in tokens if token < self._spelled]
        return self._tokenizer.decode(spelled, skip_special_tokens, clean_up_tokenization_spaces=False)

    def _add(self, key: tuple[Hashable, bytes], exchange: Exchange) -> None:
        if key in self._kept:
            self._drop(key)
        self._kept[key] = exchange
        self._lengths[exchange.length] += 1
        self._size += len(exchange.tokens)
        while len(self._kept) > KEPT_FORMS or self._size > KEPT_TOKENS:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: tuple[Hashable, bytes]) -> None:
        exchange = self._kept.pop(key)
        self._size -= len(exchange.tokens)
        self._lengths[exchange.length] -= 1
        if not self._lengths[exchange.length]:
            del self._lengths[exchange.length]


def _as_tokens(tokens: list[int]) -> bytes:
    """Its first byte occurs in no UTF-8, so it never equals a text."""
    return b"\xff" + array("i", tokens).tobytes()


def _as_text(text: str) -> bytes:
    return "".join(LAYOUT.sub("", text).split()).encode(errors="replace")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
