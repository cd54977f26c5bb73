"""Finds the files that a path stands for. They are checked wholly when opened, and read again for each pass."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from selfspec.data.conversations import Prompt
from selfspec.data.json_files import read_json
from selfspec.data.rows import Columns, DataRow, fault, listing
from selfspec.data.shapes import Shaper
from selfspec.data.tables import read_parquet, read_table, read_text
from selfspec.data.text_files import encoding_of, format_suffix
from selfspec.errors import SelfSpecError

READERS: dict[str, Callable[[Path, Columns], Iterator[DataRow]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".txt": read_text,
}
_SUFFIXES = ", ".join(READERS)
_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
_NOT_DATA = {"readme", "license", "licence", "notice", "requirements", "dataset_info", "dataset_infos", "state"}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Selection:
    paths: list[Path]
    notes: list[str] = field(default_factory=list)


def select_file(path: Path, *, split: str | None, config: str | None) -> Selection:
    for flag, value in (("--split", split), ("--data-config", config)):
        if value is not None:
            raise fault(path, f"{flag} applies to a folder or a Hub data set, not to a single file. Leave it out.")
    if not path.is_file():
        raise fault(path, "is a pipe or a device, and prompts are read more than once. Save them to a file.")
    if format_suffix(path) not in READERS:
        raise fault(path, f"the name does not tell a known format. Save it as one of {_SUFFIXES}.")
    return Selection([path])


def select_in_folder(folder: Path, *, split: str | None, config: str | None) -> Selection:
    if config is not None:
        raise fault(folder, "--data-config applies to a Hub data set. Leave it out, and name the subfolder instead.")
    names = _visible_files(folder)
    chosen = [name for name in names if format_suffix(name) in READERS and name.stem.lower() not in _NOT_DATA]
    if not chosen:
        raise fault(folder, f"the folder holds no data files. Add some that end in one of {_SUFFIXES}.")

    notes = []
    ignored = sorted(set(names) - set(chosen))
    if ignored:
        notes.append(f"Ignored files that are not prompt data: {listing(ignored)}.")
    if split is None and _in_split(chosen, "train") and any(_in_split(chosen, name) for name in _HELD_OUT):
        split = "train"
        notes.append("Read only the files of the split 'train'; --split picks another.")
    if split is not None:
        if not _in_split(chosen, split):
            raise fault(folder, f"no file is named for the split {split!r}: {listing(chosen)}. Pick another --split.")
        chosen = _in_split(chosen, split)
    return Selection([folder / name for name in chosen], notes)


def _visible_files(folder: Path) -> list[Path]:
    """Lists relative names, in an order that is the same on every system."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    visible = (name for name in names if not any(part.startswith((".", "__", "~$")) for part in name.parts))
    return sorted(visible, key=Path.as_posix)


def _in_split(names: list[Path], split: str) -> list[Path]:
    """Keeps the names that have the split as a word, as in train.csv, train-00001.parquet or train/a.txt."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    return [name for name in names if word.search(name.as_posix())]


class LocalPrompts:
    def __init__(self, source: Path, selection: Selection, *, columns: Columns, need_answers: bool) -> None:
        self._columns = columns
        self._need_answers = need_answers
        self._source = source
        self._stamps = {path: _stamp(path) for path in selection.paths}

        for path in selection.paths:
            _refuse_pointer(path)
        shaper = Shaper(columns, need_answers)
        digest = hashlib.sha256()
        self.count = 0
        self.digest = ""
        self._changed: set[Path] = set()
        for prompt in self._read(shaper):
            self.count += 1
            # Answers that will not be used cannot change a run.
            answer = prompt.answer if need_answers else None
            digest.update(json.dumps([prompt.messages, answer, *prompt.tools]).encode())
        if not self.count:
            raise shaper.nothing_usable(source)
        self.digest = digest.hexdigest()
        self._notes = [*selection.notes, *_encoding_notes(selection.paths), *shaper.notes()]

    def __iter__(self) -> Iterator[Prompt]:
        return self._read(Shaper(self._columns, self._need_answers))

    def notes(self) -> list[str]:
        notes = list(self._notes)
        if self._changed:
            names = listing(sorted(path.name for path in self._changed))
            notes.append(f"{names} changed while in use. What could not be read then was skipped.")
        return notes

    def _read(self, shaper: Shaper) -> Iterator[Prompt]:
        for path in self._stamps:
            try:
                for row in READERS[format_suffix(path)](path, self._columns):
                    yield from self._prompts(shaper, row, path)
            except SelfSpecError:
                if not self._has_changed(path):
                    raise
            self._has_changed(path)

    def _prompts(self, shaper: Shaper, row: DataRow, path: Path) -> list[Prompt]:
        try:
            file = None if path == self._source else path.relative_to(self._source).as_posix()
            return shaper.prompts(row, file)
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
        if format_suffix(path) == ".parquet":
            continue
        encoding = encoding_of(path)
        if not encoding.lower().startswith("utf"):
            legacy[encoding].append(path.name)
    return [f"Read {listing(names)} as {name}. If that is wrong, save it as UTF-8." for name, names in legacy.items()]


def _refuse_pointer(path: Path) -> None:
    """A clone holds a pointer in the place of a large file."""
    with suppress(OSError), path.open("rb") as file:  # its reader explains a file that cannot be read
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise fault(path, "the file is a Git LFS pointer. Fetch the data with `git lfs pull`.")


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise fault(path, f"cannot be read ({error.strerror}). Put it back, or mend the link to it.") from error
    return status.st_size, status.st_mtime_ns
