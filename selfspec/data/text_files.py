"""Opens a file as text, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from selfspec.data.rows import MAX_CHARACTERS, TOO_LONG, fault

_SAMPLE_BYTES = 1 << 20
_SAVE_AS_UTF_8 = "Save the file as UTF-8 text (in Excel, 'CSV UTF-8')."
_OTHER_THAN_TEXT = re.compile(rb"[\x00-\x06]|\x1b\$")  # as in UTF-16, in an archive, or in ISO-2022
_FENCE = re.compile(r"\s*(```|~~~)\w*\s*")


def at_line(path: Path, number: int) -> str:
    return f"{path}, line {number}"


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_fence(line: str) -> bool:
    """A fence is left around a file that was copied from a chat or a README."""
    return bool(_FENCE.fullmatch(line))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every line end reads as a line feed, also one inside a quoted cell."""
    try:
        encoding = encoding_of(path)
        try:
            with io.TextIOWrapper(_open_bytes(path), encoding) as file:
                yield file
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.end + 10]
            name = encoding.removesuffix("-sig")
            raise fault(path, f"the text is not valid {name} near {near!r}. {_SAVE_AS_UTF_8}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise fault(path, f"cannot be read ({error}). Check that it is whole and that you may read it.") from error


def numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """Yields lines with their ends. An endless line is refused without being read to its end."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), start=1):
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            raise fault(at_line(path, number), TOO_LONG)
        if "\0" in line:
            raise fault(at_line(path, number), "found a NUL byte, so this is not text. Save the file as UTF-8.")
        yield number, line


def _open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def encoding_of(path: Path) -> str:
    import chardet

    with _open_bytes(path) as file:
        head = file.read(_SAMPLE_BYTES)
    if _is_utf_8(head):  # chardet 6, which lm-eval needs, takes much of it for Windows-1252
        return "utf-8-sig"
    found = chardet.detect(head, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SAMPLE_BYTES)
    if not found["encoding"]:
        remedy = "Unpack an archive, export a workbook as CSV, add .gz to a gzip's name, or remove control characters."
        raise fault(path, f"the file is not text, but {found.get('mime_type') or 'binary data'}. {remedy}")
    return found["encoding"].replace("ascii", "utf-8")  # which the rest of a long file may need


def _is_utf_8(head: bytes) -> bool:
    """A full sample may end inside a character."""
    try:
        codecs.utf_8_decode(head, "strict", len(head) < _SAMPLE_BYTES)
    except UnicodeDecodeError:
        return False
    return not _OTHER_THAN_TEXT.search(head)
