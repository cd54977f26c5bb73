"""Prompts from files: checked wholly when they are opened, and read again for each pass."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from selfspec.data.decoding import format_suffix
from selfspec.data.files import READERS, Selection
from selfspec.data.prompt import Prompt
from selfspec.data.rows import fault
from selfspec.data.shapes import Shaper


class LocalPrompts:
    def __init__(self, source: Path, selection: Selection, *, column: str | None, need_answers: bool) -> None:
        self._column, self._need_answers = column, need_answers
        self._stamps = {path: _stamp(path) for path in selection.paths}

        shaper, digest = Shaper(column, need_answers), hashlib.sha256()
        self.count = 0
        for prompt in self._read(shaper):
            self.count += 1
            # Answers that will not be used cannot change a run.
            digest.update(json.dumps([prompt.messages, prompt.answer if need_answers else None]).encode())
        if not self.count:
            raise shaper.nothing_usable(source)
        self.digest = digest.hexdigest()
        self._notes = [*selection.notes, *shaper.notes()]

    def __iter__(self) -> Iterator[Prompt]:
        return self._read(Shaper(self._column, self._need_answers))

    def notes(self) -> list[str]:
        return list(self._notes)

    def _read(self, shaper: Shaper) -> Iterator[Prompt]:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise fault(path, "the file changed after it was checked. Run the command again.")
            for row in READERS[format_suffix(path)](path, self._column):
                if prompt := shaper.prompt(row):
                    yield prompt


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise fault(path, f"cannot be read ({error.strerror}). Put it back, or mend the link to it.") from error
    return status.st_size, status.st_mtime_ns
