"""Prompts from files: checked wholly when they are opened, and read again for each pass."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from selfspec.data.columns import Columns
from selfspec.data.decoding import encoding_of, format_suffix
from selfspec.data.files import READERS, Selection
from selfspec.data.prompt import Prompt
from selfspec.data.rows import Row, fault, listing
from selfspec.data.shapes import Shaper
from selfspec.errors import SelfSpecError

_LFS_POINTER = b"version https://git-lfs"


class LocalPrompts:
    def __init__(self, source: Path, selection: Selection, *, columns: Columns, need_answers: bool) -> None:
        self._columns, self._need_answers = columns, need_answers
        self._stamps = {path: _stamp(path) for path in selection.paths}

        for path in selection.paths:
            _refuse_pointer(path)
        shaper, digest = Shaper(columns, need_answers), hashlib.sha256()
        self.count, self.digest = 0, ""
        self._changed: set[Path] = set()
        for prompt in self._read(shaper):
            self.count += 1
            # Answers that will not be used cannot change a run.
            digest.update(
                json.dumps([prompt.messages, prompt.answer if need_answers else None, *prompt.tools]).encode()
            )
        if not self.count:
            raise shaper.nothing_usable(source)
        self.digest = digest.hexdigest()
        self._notes = [*selection.notes, *_encoding_notes(selection.paths), *shaper.notes()]

    def __iter__(self) -> Iterator[Prompt]:
        return self._read(Shaper(self._columns, self._need_answers))

    def notes(self) -> list[str]:
        names = listing(sorted(path.name for path in self._changed))
        changed = f"{names} changed while in use. What could not be read then was skipped."
        return self._notes + [changed] * bool(names)

    def _read(self, shaper: Shaper) -> Iterator[Prompt]:
        for path in self._stamps:
            try:
                for row in READERS[format_suffix(path)](path, self._columns):
                    yield from self._prompts(shaper, row, path)
            except SelfSpecError:
                if not self._has_changed(path):
                    raise
            self._has_changed(path)

    def _prompts(self, shaper: Shaper, row: Row, path: Path) -> list[Prompt]:
        try:
            return shaper.prompts(row)
        except SelfSpecError:
            if self._has_changed(path):
                return []
            raise

    def _has_changed(self, path: Path) -> bool:
        """A log may grow while a run reads it, and that is not worth hours of training."""
        if self.digest and _stamp(path) != self._stamps[path]:
            self._changed.add(path)
        return path in self._changed


def _encoding_notes(paths: list[Path]) -> list[str]:
    legacy = defaultdict(list)
    for path in paths:
        if format_suffix(path) != ".parquet" and not (encoding := encoding_of(path)).lower().startswith("utf"):
            legacy[encoding].append(path.name)
    return [f"Read {listing(names)} as {name}. If that is wrong, save it as UTF-8." for name, names in legacy.items()]


def _refuse_pointer(path: Path) -> None:
    """What a clone holds in the place of a large file."""
    with suppress(OSError), path.open("rb") as file:  # its reader explains a file that cannot be read
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise fault(path, "the file is a Git LFS pointer. Fetch the data with `git lfs pull`.")


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise fault(path, f"cannot be read ({error.strerror}). Put it back, or mend the link to it.") from error
    return status.st_size, status.st_mtime_ns
