"""Reads JSON and JSONL, a row at a time. People mix the two names up, so the content decides."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from selfspec.data.conversations import ROLE_KEYS
from selfspec.data.rows import (
    MAX_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Columns,
    DataRow,
    LeftOut,
    fault,
    fold,
    listing,
)
from selfspec.data.text_files import at_line, format_suffix, open_text
from selfspec.errors import SelfSpecError

_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "prompts", "questions", "train")
# Files that were joined end to end have a BOM inside, and one that was copied from a chat has a fence around it.
_SPACE = re.compile(r"[\s\ufeff]*(```\w*)?")
_CONVERSATION = re.compile(rf'\[\s*\{{\s*"({"|".join(ROLE_KEYS)}|content)"\s*:')


def read_json(path: Path, columns: Columns) -> Iterator[DataRow]:
    if format_suffix(path) == ".json":
        with open_text(path) as file:
            cursor = _Cursor(file, path)
            is_one_row = cursor.has_keys("instruction", "instances")
            before = None if is_one_row else _enter_wrapper(cursor, columns)
            if before is not None:
                yield from _list_rows(cursor)
                yield DataRow(str(path), LeftOut(before + _leave_wrapper(cursor)))
                return
    with open_text(path) as file:
        cursor = _Cursor(file, path)
        if cursor.peek() == "[" and (format_suffix(path) == ".json" or not cursor.matches(_CONVERSATION)):
            yield from _list_rows(cursor)
            cursor.expect_end()
        while cursor.peek():
            yield cursor.row()


def _list_rows(cursor: "_Cursor") -> Iterator[DataRow]:
    cursor.expect("[")
    while not cursor.take("]"):
        yield cursor.row()
        if cursor.peek() != "]":
            cursor.expect(",")


def _enter_wrapper(cursor: "_Cursor", columns: Columns) -> list[str] | None:
    """Moves to the list in a file like {"version": 1, "data": [...]}, if the file is one. Returns the keys passed."""
    passed = []
    if not cursor.take("{"):
        return None
    while cursor.peek() == '"':
        key = _key(cursor)
        passed.append(key)
        if fold(key) in _WRAPPERS and cursor.peek() == "[":
            return passed[:-1]
        if fold(key) in columns.prompt_names:
            break
        cursor.row()
        cursor.take(",")
    return None


def _leave_wrapper(cursor: "_Cursor") -> list[str]:
    passed = []
    while cursor.take(",") and cursor.peek() == '"':
        key = _key(cursor)
        passed.append(key)
        if fold(key) in (*_WRAPPERS, "test", "validation") and cursor.peek() == "[":
            raise fault(cursor.place, f"{key!r} is a second list of rows. Save each list as a file of its own.")
        cursor.row()
    cursor.expect("}")
    cursor.expect_end()
    return passed


def _key(cursor: "_Cursor") -> str:
    key = str(cursor.row().value)
    cursor.expect(":")
    return key


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated = [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]
        raise BadRow(f"the key {listing(repeated)} occurs more than once in an object. Keep one.")
    return values


class _Cursor:
    """A window slides over the file, and always holds more than the longest row allowed."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
        self._window = ""
        self._at = 0
        self._line = 1
        self._exhausted = False

    @property
    def place(self) -> str:
        return at_line(self._path, self._line)

    def peek(self) -> str:
        """Moves to the next character that is not a space, and returns it. The end of the file is empty."""
        while True:
            if not self._exhausted and len(self._window) - self._at <= MAX_CHARACTERS:
                more = self._file.read(2 * MAX_CHARACTERS)
                self._window = self._window[self._at :] + more
                self._at = 0
                self._exhausted = not more
            space = _SPACE.match(self._window, self._at)
            if not space or not space.group():
                return self._window[self._at : self._at + 1]
            self._move_to(space.end())

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._window, self._at) is not None

    def has_keys(self, *keys: str) -> bool:
        """Tells whether an object with these keys comes next, and is short enough for a row. The cursor stays."""
        try:
            value = self._decoder.raw_decode(self._window, self._at)[0] if self.peek() == "{" else {}
        except (BadRow, RecursionError, ValueError):
            return False
        return set(keys) <= set(map(fold, value))

    def take(self, char: str) -> bool:
        if self.peek() != char:
            return False
        self._at += 1
        return True

    def expect(self, char: str) -> None:
        if not self.take(char):
            raise self._unexpected(repr(char))

    def expect_end(self) -> None:
        if self.peek():
            raise self._unexpected("the end of the file after the list of rows")

    def row(self) -> DataRow:
        if not self.peek():
            raise self._unexpected("a row")
        place = self.place
        line = self._line
        try:
            value, end = self._decoder.raw_decode(self._window, self._at)
        except json.JSONDecodeError as error:
            raise fault(place, self._explain(error)) from None
        except RecursionError:
            raise fault(place, TOO_DEEP) from None
        except BadRow as cause:
            raise fault(place, cause) from None
        except ValueError:
            raise fault(place, "a number has too many digits. Put it in quotes.") from None
        if end - self._at > MAX_CHARACTERS:
            raise fault(place, TOO_LONG)
        self._move_to(end)
        return DataRow(place, value, line)

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._at, position)
        self._at = position

    def _explain(self, error: json.JSONDecodeError) -> str:
        # An open string is reported at its start, though the decoder ran to the end of the window.
        reached = len(self._window) if error.msg.startswith("Unterminated") else error.pos
        if reached - self._at > MAX_CHARACTERS - len("\\u0000\\u0000"):
            return TOO_LONG
        line = self._line + self._window.count("\n", self._at, error.pos)
        excerpt = self._window[max(self._at, error.pos - 30) : error.pos + 15].strip()
        where = "" if line == self._line else f" on line {line}"
        return f"not valid JSON: {error.msg.removesuffix(' at')}{where}, near {excerpt!r}. Mend or remove the row."

    def _unexpected(self, wanted: str) -> SelfSpecError:
        found = self.peek()
        if not found:
            return fault(self.place, f"the file ends where {wanted} should follow. Was it cut short? Save it again.")
        return fault(
            self.place, f"expected {wanted}, but found {found!r}. Write one list of rows, or an object a line."
        )
