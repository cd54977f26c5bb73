"""N-gram lookup, or prompt lookup, drafts what followed the text's end where that occurred before.

It looks in the text itself, and in the answers of earlier calls.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from selfspec.heads.copying import LONGEST_MATCH

KEY_LENGTHS = (8, 4, 3, 2, 1)  # n-grams that are indexed; a longer match is found by extending one of them
ANSWER_KEY_LENGTHS = (12, 6, 3)  # n-grams that are indexed; a shorter match in another text is mostly chance
LEAD = max(ANSWER_KEY_LENGTHS)  # tokens of its prompt that stay with an answer, so that its start can be found


@dataclass(frozen=True)
class Ngram:
    """This is what followed an earlier occurrence of the text's end."""

    tokens: list[int]
    match: int  # how many tokens of the text's end occurred before; 0 if none did


class Continuation(NamedTuple):
    tokens: list[int]  # the end of a prompt, and its answer
    position: int


class EarlierAnswers:
    """This indexes the answers of earlier calls.

    They only ever become drafts, so a wrong one costs nothing but time.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget  # tokens
        self.size = 0
        self._starts: dict[int, Continuation] = {}  # a prompt's hash -> its latest answer, oldest first
        self._followers: dict[int, Continuation] = {}  # an n-gram's hash -> the place after its latest occurrence

    def to(self, prompt: list[int]) -> list[int]:
        """Returns the latest answer to this very prompt, or an empty list."""
        start = self._starts.get(hash(tuple(prompt)))
        return start.tokens[start.position :] if start else []

    def after(self, text: list[int]) -> Continuation | None:
        """Finds where an answer last went on from the longest indexed end of `text`."""
        places = (self._followers.get(hash(tuple(text[-length:]))) for length in ANSWER_KEY_LENGTHS)
        return next(filter(None, places), None)

    def store(self, prompt: list[int], answer: list[int]) -> None:
        lead = prompt[-LEAD:]
        key = hash(tuple(prompt))
        start = Continuation((lead + answer)[: self.budget], len(lead))
        if key in self._starts:
            self._drop(key)
        while self.size + len(start.tokens) > self.budget:
            self._drop(next(iter(self._starts)))
        self._starts[key] = start
        self.size += len(start.tokens)
        self._followers.update(_index(start))

    def _drop(self, key: int) -> None:
        start = self._starts.pop(key)
        self.size -= len(start.tokens)
        for gram, _ in _index(start):
            if gram in self._followers and self._followers[gram].tokens is start.tokens:
                del self._followers[gram]


def _index(start: Continuation) -> Iterator[tuple[int, Continuation]]:
    for position in range(start.position, len(start.tokens)):
        place = Continuation(start.tokens, position)
        for length in ANSWER_KEY_LENGTHS:
            if length <= position:
                yield hash(tuple(start.tokens[position - length : position])), place


class NgramLookup:
    """A lookup serves one row of one call."""

    def __init__(self, text: list[int], answers: EarlierAnswers | None = None) -> None:
        """`text` is a prompt, and grows as the caller appends to it."""
        self.text = text
        self.answers = answers
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        self._indexed = 1
        self._start = len(text)
        self._last_answer = answers.to(text) if answers else []

    def propose(self, count: int, text: list[int] | None = None) -> Ngram:
        """`text` may go on past the caller's with guesses, which are matched but not indexed."""
        text = text or self.text
        # A repeated request follows its last answer for as long as the two agree: no match is a better sign.
        written = len(text) - self._start
        if written < len(self._last_answer) and text[self._start :] == self._last_answer[:written]:
            return Ngram(_from(self._last_answer, written, count), LONGEST_MATCH)
        own = self._in_own_text(count, text)
        place = self.answers.after(text) if self.answers else None
        if place:
            match = _match(text, place.tokens, place.position)
            if match > own.match:
                return Ngram(_from(place.tokens, place.position, count), match)
        return own

    def _in_own_text(self, count: int, text: list[int]) -> Ngram:
        end = len(text)
        # The last n-gram is left out, as nothing follows it yet.
        for position in range(self._indexed, len(self.text)):
            for length in KEY_LENGTHS:
                if length <= position:
                    self._follower[tuple(text[position - length : position])] = position
        self._indexed = len(self.text)
        for length in KEY_LENGTHS:
            source = self._follower.get(tuple(text[-length:])) if length < end else None
            if source:
                # A match that reaches the end of the text goes on with what it has just copied.
                copied = [text[source + step % (end - source)] for step in range(count)]
                return Ngram(copied, _match(text, text, source))
        return Ngram([text[-1]] * count, 0)


def _match(text: list[int], source: list[int], position: int) -> int:
    """Counts how many tokens before `position` equal the text's last."""
    most = min(position, len(text), LONGEST_MATCH)
    return next((match for match in range(most) if source[position - match - 1] != text[-match - 1]), most)


def _from(answer: list[int], position: int, count: int) -> list[int]:
    """It gives `count` tokens even where the answer ends."""
    return (answer[position : position + count] + answer[-1:] * count)[:count]
