"""The row that every format yields, its limits, and the ways in which it can fail."""

from collections.abc import Iterable
from dataclasses import dataclass

from selfspec.errors import SelfSpecError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 20_000  # more than a spreadsheet holds

TOO_LONG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten or remove it."
TOO_WIDE = f"the row has more than the limit of {MAX_COLUMNS:,} columns. Keep only those that are needed."
FENCE, MEDIA = "with only a Markdown fence", "with images or other media"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it."


@dataclass(frozen=True)
class Row:
    place: str  # such as "prompts.csv, line 7"
    value: object  # a SkippedRow, if the reader knows that it holds no prompt


@dataclass(frozen=True)
class LeftOut:
    """In a row's place: what a file holds beside its rows."""

    names: list[str]


class BadRow(Exception):
    """The row is broken. Whoever catches this knows the place, and adds it to the message."""


class SkippedRow(Exception):
    """The row is sound but of no use. The reason completes "Skipped 3 rows ..."."""


def fault(place: object, cause: object) -> SelfSpecError:
    return SelfSpecError(f"{place}: {cause}")


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, which stays short however many and long they are."""
    quoted = [repr(str(name)[:60]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def check_limits(value: object) -> None:
    """Refuse a value that is too long or too deep. It walks level by level, so no depth overflows the stack."""
    if isinstance(value, dict) and len(value) > MAX_COLUMNS:
        raise BadRow(TOO_WIDE)
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(item) for item in level if isinstance(item, str | list | dict))
        if size > MAX_CHARACTERS:
            raise BadRow(TOO_LONG)
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict)]
        if not nests:
            return
        level = [item for nest in nests for item in nest]
    raise BadRow(TOO_DEEP)
