"""Which files a path stands for, and which reader each one gets."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from selfspec.data.columns import Columns
from selfspec.data.decoding import format_suffix
from selfspec.data.json_files import read_json
from selfspec.data.parquet_files import read_parquet
from selfspec.data.rows import Row, fault, listing
from selfspec.data.tables import read_table
from selfspec.data.text_files import read_text

READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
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
    if ignored := sorted(set(names) - set(chosen)):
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
    """Relative names, in an order that is the same on every system."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    visible = (name for name in names if not any(part.startswith((".", "__", "~$")) for part in name.parts))
    return sorted(visible, key=Path.as_posix)


def _in_split(names: list[Path], split: str) -> list[Path]:
    """Those with the split as a word of their name, as in train.csv, train-00001.parquet or train/a.txt."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    return [name for name in names if word.search(name.as_posix())]
