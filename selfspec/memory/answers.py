"""Earlier answers, for the copy drafter. They only ever become drafts, so a wrong one costs nothing but time."""

from collections.abc import Iterator
from typing import NamedTuple

KEY_LENGTHS = (12, 6, 3)  # n-grams that are indexed; a shorter match in another text is mostly chance
LEAD = max(KEY_LENGTHS)  # tokens of its prompt that stay with an answer, so that its start can be found


class Place(NamedTuple):
    tokens: list[int]  # the end of a prompt, and its answer
    position: int


class Answers:
    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0  # tokens
        self._starts: dict[int, Place] = {}  # a prompt's hash -> its latest answer, oldest first
        self._followers: dict[int, Place] = {}  # an n-gram's hash -> the place after its latest occurrence

    def to(self, prompt: list[int]) -> list[int]:
        """The latest answer to this very prompt, or an empty list."""
        start = self._starts.get(hash(tuple(prompt)))
        return start.tokens[start.position :] if start else []

    def after(self, text: list[int]) -> Place | None:
        """Where an answer last went on from the longest indexed end of `text`."""
        places = (self._followers.get(hash(tuple(text[-length:]))) for length in KEY_LENGTHS)
        return next(filter(None, places), None)

    def store(self, prompt: list[int], answer: list[int]) -> None:
        lead, key = prompt[-LEAD:], hash(tuple(prompt))
        start = Place((lead + answer)[: self.budget], len(lead))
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


def _index(start: Place) -> Iterator[tuple[int, Place]]:
    for position in range(start.position, len(start.tokens)):
        place = Place(start.tokens, position)
        for length in KEY_LENGTHS:
            if length <= position:
                yield hash(tuple(start.tokens[position - length : position])), place
