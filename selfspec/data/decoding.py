"""Open a file as text, whatever its encoding, line ends and compression."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from selfspec.data.rows import MAX_CHARACTERS, TOO_LONG, fault

_SAMPLE_BYTES = 1 << 20
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
_FENCE = re.compile(r"\s*(```|~~~)\w*\s*")
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or zip archive. Export or unpack it as CSV or JSONL.",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Export it as CSV.",
    b"\x1f\x8b": "compressed. Add .gz to its name.",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


def at_line(path: Path, number: int) -> str:
    return f"{path}, line {number}"


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_fence(line: str) -> bool:
    """What is left around a file that was copied from a chat or a README."""
    return bool(_FENCE.fullmatch(line))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every line end reads as a line feed, also one inside a quoted cell."""
    try:
        encoding = encoding_of(path)
        try:
            with io.TextIOWrapper(_open_bytes(path), encoding) as file:
                yield file
        except UnicodeDecodeError:
            cause = f"the text is not valid {encoding.removesuffix('-sig').upper()}."
            remedy = "Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
            raise fault(at_line(path, _undecodable_line(path, encoding)), f"{cause} {remedy}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise fault(path, f"cannot be read ({error}). Check that it is whole and that you may read it.") from error


def numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """Lines with their ends. An endless line is refused without being read to its end."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), start=1):
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            raise fault(at_line(path, number), TOO_LONG)
        if "\0" in line:
            raise fault(at_line(path, number), "found a NUL byte, so this is not text. Save the file as UTF-8.")
        yield number, line


def _open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def encoding_of(path: Path) -> str:
    """Windows-1252 is the one legacy code page on offer, since a short text cannot tell them apart."""
    import chardet

    with _open_bytes(path) as file:
        head = file.read(_SAMPLE_BYTES)
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            raise fault(path, f"the file is {description}")
    found = chardet.detect(head, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    # chardet takes Chinese or Thai in UTF-16 with no byte-order mark for binary, and such files must go on opening.
    return "utf-8" if found == "ascii" else (found or json.detect_encoding(head)).lower()


def _undecodable_line(path: Path, encoding: str) -> int:
    """Decoding runs a block ahead of reading, so only a second look can tell the line."""
    errors, mark = ("surrogateescape", "[\udc80-\udcff]") if encoding.startswith("utf-8") else ("replace", "\ufffd")
    number = 1
    with io.TextIOWrapper(_open_bytes(path), encoding, errors) as file:
        while piece := file.readline(MAX_CHARACTERS):
            if re.search(mark, piece):
                break
            number += piece.endswith("\n")
    return number
