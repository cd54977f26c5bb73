"""Opens a source of prompts: a file, a folder, or a data set that streams from the Hub."""

import difflib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from selfspec.data.conversations import Prompt
from selfspec.data.files import READERS, LocalPrompts, select_file, select_in_folder
from selfspec.data.rows import Columns, DataRow, fault, fold, listing
from selfspec.data.shapes import Shaper
from selfspec.data.text_files import format_suffix
from selfspec.errors import SelfSpecError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CHECKED_ROWS = 100
_SEARCHED_ROWS = 1000  # for one usable prompt


class PromptSource(Protocol):
    """Its prompts are read lazily, any number of times, always in the same order."""

    @property
    def count(self) -> int | None:
        """This is the number of prompts, or None for a stream."""

    @property
    def digest(self) -> str:
        """This hash identifies the prompts, however they were saved."""

    def __iter__(self) -> Iterator[Prompt]: ...

    def notes(self) -> list[str]:
        """Returns sentences for the user on what was skipped and what was chosen."""


def open_prompts(
    source: str,
    *,
    split: str | None = None,
    config: str | None = None,
    column: str | None = None,
    answer_column: str | None = None,
    need_answers: bool = False,
    keep_fields: bool = False,
) -> PromptSource:
    """Opens a file, a folder or a Hub data set, and raises `SelfSpecError` now if it is broken or ambiguous.

    Files are checked to their end, a Hub data set by its first rows. With `need_answers`, rows without an answer
    are skipped. With `keep_fields`, each prompt's origin has the other fields of its row.
    """
    if not source.strip():
        raise SelfSpecError("The source of the prompts is empty. Name a file, a folder or a Hub data set.")
    columns = Columns(column, answer_column, keep_fields)
    if not columns.prompt_names:
        raise SelfSpecError(f"--column and --answer-column both name {column!r}. Give each a column of its own.")
    # Unlike their pathlib twins, these two raise nothing for an unknown user or a name that is too long.
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        select = select_in_folder if path.is_dir() else select_file
        return LocalPrompts(path, select(path, split=split, config=config), columns=columns, need_answers=need_answers)

    missing = f"there is no such file or folder{_suggestion(path)}"
    if not _HUB_ID.fullmatch(source) or format_suffix(path) in READERS:
        raise fault(source, f"{missing}. Check the path.")
    try:
        return HubPrompts(source, split=split, config=config, columns=columns, need_answers=need_answers)
    except HubUnavailable as error:
        remedy = "Check the path, or else the data set's id, --data-config, the connection and `hf auth login`."
        raise fault(source, f"{missing}, and it did not open as a Hub data set: {error}. {remedy}") from error


def _suggestion(path: Path) -> str:
    try:
        neighbours = [neighbour.name for neighbour in path.parent.iterdir()]
    except (OSError, ValueError):
        return ""
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.7)
    return f" (did you mean {path.parent / close[0]}?)" if close else ""


class HubUnavailable(SelfSpecError):
    """The data set did not open. The name may never have been meant for the Hub."""


class HubPrompts:
    count = None

    def __init__(
        self, name: str, *, split: str | None, config: str | None, columns: Columns, need_answers: bool
    ) -> None:
        import datasets

        try:
            splits = datasets.load_dataset(name, name=config, streaming=True)
        except Exception as error:  # datasets, its HTTP client and its file systems have no error class in common
            raise HubUnavailable(_describe(error)) from error

        chosen = _choose_split(name, [str(key) for key in splits], split)
        self._place = f"{name}, split {chosen}"
        self._stream = splits[chosen]
        if self._stream.features:
            self._stream = self._stream.decode(False)  # images and audio would need libraries, to no purpose
        self._columns = columns
        self._need_answers = need_answers
        self._notes = []
        if split is None and len(splits) > 1:
            self._notes.append(f"Read the split {chosen!r}; --split picks another.")
        identity = [name, config, chosen, columns.prompt and fold(columns.prompt), need_answers, *columns.answer_names]
        self.digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self._furthest = self._check_first_rows()

    def __iter__(self) -> Iterator[Prompt]:
        shaper = Shaper(self._columns, self._need_answers)
        for row in self._rows():
            try:
                prompts = shaper.prompts(row)
            except SelfSpecError:
                # Nobody could check this row beforehand, and it is not worth hours of training.
                shaper.skipped["that could not be used (broken, or past a limit)"] += 1
                prompts = []
            if shaper.rows >= self._furthest.rows:
                self._furthest = shaper
            yield from prompts

    def notes(self) -> list[str]:
        """Counts are of the pass that got furthest, so that no row counts twice."""
        return [*self._notes, *self._furthest.notes()]

    def _check_first_rows(self) -> Shaper:
        shaper = Shaper(self._columns, self._need_answers)
        usable = False
        for row in islice(self._rows(), _SEARCHED_ROWS):
            if shaper.prompts(row):
                usable = True
            if usable and shaper.rows >= _CHECKED_ROWS:
                break
        if not usable:
            raise shaper.nothing_usable(self._place)
        return shaper

    def _rows(self) -> Iterator[DataRow]:
        number = 0
        try:
            for number, value in enumerate(self._stream, start=1):
                yield self._columns.row(self._place, number, value)
        except Exception as error:
            cause = f"the stream failed ({_describe(error)}). Check the connection, and run the command again."
            raise fault(f"{self._place}, row {number + 1}", cause) from error


def _choose_split(name: str, splits: list[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    chosen = "train" if split is None else split
    if chosen not in splits:
        raise fault(name, f"there is no split {chosen!r}. Give --split one of {listing(splits)}.")
    return chosen


def _describe(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
