"""Every format yields rows. Here are their limits, the column names that are understood, and the lists in cells."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from selfspec.errors import SelfSpecError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 20_000  # more than a spreadsheet holds
TOO_LONG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten or remove it."
TOO_WIDE = f"the row has more than the limit of {MAX_COLUMNS:,} columns. Keep only those that are needed."
FENCE = "with only a Markdown fence"
MEDIA = "with images or other media"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it."
CONVERSATIONS = ("messages", "conversations", "conversation", "turns")
# By preference: in Alpaca, for one, `text` repeats `instruction` with the answer attached.
PROMPTS = (*CONVERSATIONS, "instruction", "prompt", "question", "query", "problem", "text", "input")
ANSWERS = ("output", "response", "answer", "completion")
REASONINGS = ("reasoningcontent", "reasoning", "thinking")
INPUTS = ("input", "context")
SYSTEMS = ("system", "systemprompt")
HISTORIES = ("history", "chathistory")
TOOLS = ("tools", "functions")
KNOWN = frozenset((*PROMPTS, *ANSWERS, *REASONINGS, *INPUTS, *SYSTEMS, *HISTORIES, *TOOLS, "instances", "category"))
_MEDIA = re.compile(r"(image|img|photo|picture|audio|video)s?(url|path|file|bytes)?s?\d*")
# Of a name as it is spelled, since "grid" and "valid" end in "id" too. pandas gives its index no name.
_ROW_NUMBER = re.compile(r"(?i:(.*[\s_-])?(id|uid|uuid|idx|index)|unnamed: \d+|__index_level_\d+__|#)|.*[a-z]I[dD]|")
_FILLER = re.compile(r"[\s_\-\ufeff\u200b]+")


@dataclass(frozen=True)
class DataRow:
    place: str  # such as "prompts.csv, line 7"
    value: object  # a SkippedRow, if the reader knows that it holds no prompt
    line: int = 0  # on which it starts, or its number where there are no lines
    cells: dict[str, object] = field(default_factory=dict)  # those that the value only marks as present


@dataclass(frozen=True)
class LeftOut:
    """This stands in a row's place, and names what a file holds beside its rows."""

    names: list[str]


class BadRow(Exception):
    """The row is broken. Whoever catches this knows the place, and adds it to the message."""


class SkippedRow(Exception):
    """The row is sound but of no use. The reason completes "Skipped 3 rows ..."."""


def fault(place: object, cause: object) -> SelfSpecError:
    return SelfSpecError(f"{place}: {cause}")


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quotes names for a message, which stays short however many and long they are."""
    quoted = [repr(str(name)[:60]) for name in names]
    shown = ", ".join(quoted[:most])
    return f"{shown} and {len(quoted) - most:,} more" if len(quoted) > most else shown


def check_limits(value: object) -> None:
    """Refuses a value that is too long or too deep. It walks level by level, so no depth overflows the stack."""
    if isinstance(value, dict) and len(value) > MAX_COLUMNS:
        raise BadRow(TOO_WIDE)
    level = [value]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(item) for item in level if isinstance(item, str | list | dict))
        if size > MAX_CHARACTERS:
            raise BadRow(TOO_LONG)
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict)]
        if not nests:
            return
        level = [item for nest in nests for item in nest]
    raise BadRow(TOO_DEEP)


@lru_cache(maxsize=1 << 15)
def fold(name: str) -> str:
    """Makes " System Prompt" and "system_prompt" the same name."""
    return _FILLER.sub("", name).casefold()


def is_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(fold(name)))


def is_row_number(name: str) -> bool:
    """This is the one kind of column that is left out without a word."""
    return bool(_ROW_NUMBER.fullmatch(name.strip()))


@dataclass(frozen=True)
class Columns:
    """The user has named these columns."""

    prompt: str | None = None
    answer: str | None = None
    keeps_others: bool = False  # whether the cells that no prompt needs are read too

    @cached_property
    def prompt_names(self) -> tuple[str, ...]:
        names = PROMPTS if self.prompt is None else (fold(self.prompt),)
        return tuple(name for name in names if name not in self.answer_names)

    @cached_property
    def answer_names(self) -> tuple[str, ...]:
        return () if self.answer is None else (fold(self.answer),)

    @cached_property
    def read(self) -> frozenset[str]:
        """Of the other columns, which may hold images or embeddings, only their presence can matter."""
        return KNOWN.union(self.prompt_names, self.answer_names)

    def row(self, place: str, number: int, cells: dict[str, object]) -> DataRow:
        """Returns a row of a data set. The limits apply only to the cells that a prompt may need."""
        others = {name: cell for name, cell in cells.items() if fold(name) not in self.read}
        value = cells | {name: None if is_blank(cell) else True for name, cell in others.items()}
        return DataRow(f"{place}, row {number}", value, number, others if self.keeps_others else {})

    def no_prompt_among(self, found: list[str]) -> str:
        if self.prompt is None:
            return f"found no prompt column among {listing(found)}. Name one with --column, or rename it to 'prompt'."
        return f"there is no column {self.prompt!r} among {listing(found)}. Give --column one of these."


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return value is None or value in ([], {}) or value != value  # pandas writes an absent cell as NaN


class Fields:
    """Looks up the fields of a row or a message by folded name."""

    def __init__(self, values: dict[str, object]) -> None:
        self._values = values
        self._spellings: dict[str, list[str]] = {}
        for name in values:
            self._spellings.setdefault(fold(name), []).append(name)

    def filled(self) -> list[str]:
        """Lists the names, as they are spelled, that hold something."""
        return [name for name, value in self._values.items() if not is_blank(value)]

    def present(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self._spellings]

    def first(self, *names: str) -> object:
        """Returns the value under the first of these names that is present, or None."""
        for name in self.present(names):
            spellings = self._spellings[name]
            if len(spellings) > 1:
                raise BadRow(f"the names {listing(spellings)} mean the same column. Rename or remove all but one.")
            return self._values[spellings[0]]
        return None


def parse_cell(text: str) -> object:
    """Parses a list or an object that a table holds as text: in JSON, or in Python's spelling, as pandas writes it."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError as error:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    # numpy parts an array's items by line breaks alone.
                    value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            except (SyntaxError, TypeError, ValueError):
                raise error from None
    except (RecursionError, MemoryError):
        raise BadRow(TOO_DEEP) from None
    check_limits(value)
    return value
