"""Prompts streamed from a data set on the Hugging Face Hub."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice

from selfspec.data.columns import Columns, fold
from selfspec.data.prompt import Prompt
from selfspec.data.rows import Row, fault, listing
from selfspec.data.shapes import Shaper
from selfspec.errors import SelfSpecError

_CHECKED_ROWS = 100
_SEARCHED_ROWS = 1000  # for one usable prompt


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
        self._columns, self._need_answers = columns, need_answers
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
        shaper, usable = Shaper(self._columns, self._need_answers), False
        for row in islice(self._rows(), _SEARCHED_ROWS):
            usable |= bool(shaper.prompts(row))
            if usable and shaper.rows >= _CHECKED_ROWS:
                break
        if not usable:
            raise shaper.nothing_usable(self._place)
        return shaper

    def _rows(self) -> Iterator[Row]:
        number = 0
        try:
            for number, value in enumerate(self._stream, start=1):
                yield Row(f"{self._place}, row {number}", self._columns.reduce(value))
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
