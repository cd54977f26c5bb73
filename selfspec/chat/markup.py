"""Compares what a chat template has written, tag by tag, so that no comparison cuts a tag in two."""

import re
from collections.abc import Iterable
from itertools import takewhile

TAG = re.compile(r'<[^<>\s"]+>|\[/?[A-Z_]+\]')
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Returns its tags, its words, and each other character."""
    return _ATOM.findall(text)


def common_start(first: str, second: str) -> str:
    return "".join(_agreeing(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    backwards = _agreeing(atoms(first)[::-1], atoms(second)[::-1])
    return "".join(reversed(backwards))


def beyond(text: str, other: str) -> str:
    """Returns the text from where it first differs from the other."""
    return text.removeprefix(common_start(text, other))


def loosely(text: str) -> str:
    """Returns a pattern for the text, which minds neither its whitespace nor any between two tags."""
    pieces = re.split(r"\s+|(?<=>)(?=<)", text)
    return r"\s*".join(map(re.escape, pieces))


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that prefers the longest of the texts. With none, it never matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _agreeing(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [atom for atom, _ in pairs]
