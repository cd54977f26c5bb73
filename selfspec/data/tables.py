"""Reads tables: CSV, TSV, Parquet, and text with a prompt a line.

A text table's header is found by its column names, and tells the delimiter.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from selfspec.data.rows import (
    FENCE,
    MAX_CHARACTERS,
    MAX_COLUMNS,
    TOO_LONG,
    TOO_WIDE,
    Columns,
    DataRow,
    SkippedRow,
    fault,
    fold,
    is_media,
)
from selfspec.data.text_files import at_line, is_fence, numbered_lines, open_text
from selfspec.errors import SelfSpecError

_HEADER_WITHIN = 50  # rows
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas belong to the prompt
_NAME = re.compile(r"(?!\d)[^?!]{0,30}(?<!\w{4}\.)")  # unlike a number or a sentence
_QUOTING = 'Put cells that hold a delimiter, a quote or a line break in quotes, and write a quote inside as "".'
_JSON_OBJECT = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:.*[}\]],?$|[\[{]$')
BATCH_ROWS = 4


@dataclass(frozen=True)
class _CsvRecord:
    line: int
    cells: list[str]
    delimiter: str

    @cached_property
    def width(self) -> int:
        """This counts the cells, without the empty ones at the end."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)

    @cached_property
    def names(self) -> list[str]:
        return [fold(cell) for cell in self.cells[: self.width]]


def read_table(path: Path, columns: Columns) -> Iterator[DataRow]:
    header = _find_header(path, columns)
    width = header.width
    names = header.names
    for name in columns.read:
        if names.count(name) > 1:
            raise fault(at_line(path, header.line), f"there are several columns {name!r}. Rename all but one.")

    for title in takewhile(lambda record: record.line < header.line, _records(path, header.delimiter, strict=False)):
        yield DataRow(at_line(path, title.line), SkippedRow("above the header"))
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    for record in islice(_records(path, delimiter, first_line=header.line), 1, None):
        place = at_line(path, record.line)
        if record.width == width and record.names == names:  # as in files that were joined end to end
            yield DataRow(place, SkippedRow("repeating the header"))
        elif record.width == 1 and is_fence(record.cells[0]):
            yield DataRow(place, SkippedRow(FENCE))
        elif record.width > width or len(record.cells) < width:
            raise fault(place, f"the header has {width} cells, but this row has {len(record.cells)}. {_QUOTING}")
        else:
            yield DataRow(place, dict(zip(header.cells[:width], record.cells, strict=False)), record.line)


def looks_like_header(line: str, columns: Columns) -> bool:
    names = [fold(cell).strip('"') for cell in re.split(f"[{_DELIMITERS}]", line)]
    # A sentence may have "question" between two commas; it will not be all single words as well.
    return any(name in columns.prompt_names for name in names) and ("\t" in line or " " not in line.strip())


def _find_header(path: Path, columns: Columns) -> _CsvRecord:
    records: list[_CsvRecord] = []
    for delimiter in _DELIMITERS:
        # A wrong delimiter may trip over the text. True faults come up again when the table is read.
        with suppress(SelfSpecError):
            for record in islice(_records(path, delimiter, strict=False), _HEADER_WITHIN):
                records.append(record)
    records.sort(key=lambda record: (record.line, -len(record.cells)))
    wanted = set(columns.prompt_names)
    headers = [record for record in records if wanted.intersection(record.names) and not _is_data(record, records)]
    if not headers:
        raise _no_header(path, columns, records)

    first = headers[0]
    if first.width == 1:
        # A lone "Prompt" is only a title if a wider header comes next.
        following = next((record.line for record in records if record.line > first.line), None)
        for wider in headers:
            if wider.line == following and wider.width > 1 and _fits_rows_below(wider, records):
                return wider
    return first


def _is_data(candidate: _CsvRecord, records: list[_CsvRecord]) -> bool:
    """Tells whether this is a row like `7,Why is that?,question` under a header whose names are not known."""
    above = [r for r in records if r.delimiter == candidate.delimiter and r.line < candidate.line]
    continues_table = bool(above) and above[-1].width >= candidate.width > 1
    return continues_table and not all(_NAME.fullmatch(cell.strip()) for cell in candidate.cells)


def _fits_rows_below(header: _CsvRecord, records: list[_CsvRecord]) -> bool:
    below = [r for r in records if r.delimiter == header.delimiter and r.line > header.line]
    return 2 * sum(len(record.cells) == len(header.cells) for record in below) > len(below)


def _no_header(path: Path, columns: Columns, records: list[_CsvRecord]) -> SelfSpecError:
    # A fault of the text itself, such as its encoding, may be what hid the header: let it be raised.
    if not list(islice(_records(path, ",", strict=False), _HEADER_WITHIN)):
        return fault(path, "the table is empty. Add a header with a 'prompt' column, and rows below it.")
    likeliest = max(records[: 5 * len(_DELIMITERS)], key=lambda record: record.width)
    cause = columns.no_prompt_among(likeliest.cells)
    return fault(at_line(path, likeliest.line), f"{cause} If the table has no header, add one.")


def _records(path: Path, delimiter: str, *, strict: bool = True, first_line: int = 1) -> Iterator[_CsvRecord]:
    """Yields the rows that are not blank, each with the line on which it starts."""
    start = first_line
    size = 0
    raw: list[str] = []

    def bounded(lines: Iterator[tuple[int, str]]) -> Iterator[str]:
        nonlocal size
        for _, line in lines:
            size += len(line)
            if size > MAX_CHARACTERS + 1:
                raise fault(at_line(path, start), f"{TOO_LONG} A quote that is never closed has the same effect.")
            raw.append(line)
            yield line

    with open_text(path) as file:
        lines = bounded(islice(numbered_lines(file, path), first_line - 1, None))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        while True:
            place = at_line(path, start)
            cells = _next_cells(reader, place)
            if cells is None:
                return
            if len(cells) > MAX_COLUMNS:
                raise fault(place, TOO_WIDE)
            text = "".join(raw)
            if strict and '"' in text:  # strict reading alone would refuse a space after a quote
                tidy = [re.sub(rf'(?<=") +(?={re.escape(delimiter)}|$)', "", text)]
                _next_cells(csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True), place)
            if any(cell.strip() for cell in cells):
                yield _CsvRecord(start, cells, delimiter)
            start = first_line + reader.line_num
            size = 0
            raw.clear()


def _next_cells(reader: Iterator[list[str]], place: str) -> list[str] | None:
    # The limit is global to the csv module, so it is only borrowed.
    previous = csv.field_size_limit(MAX_CHARACTERS + 1)
    try:
        return next(reader, None)
    except csv.Error:
        raise fault(place, f"a quoted cell is never closed, or goes on after its closing quote. {_QUOTING}") from None
    finally:
        csv.field_size_limit(previous)


def read_text(path: Path, columns: Columns) -> Iterator[DataRow]:
    with open_text(path) as file:
        lines = ((number, line) for number, line in numbered_lines(file, path) if line.strip())
        index = -1
        for number, line in lines:
            place = at_line(path, number)
            if is_fence(line):
                yield DataRow(place, SkippedRow(FENCE))
                continue
            index += 1
            # Any file passes for lines of text, so another format under this name would be misread in silence.
            if index == 0 and _JSON_OBJECT.match(line.strip()):
                raise fault(place, "this looks like JSON, not a prompt a line. Rename the file to .jsonl.")
            if index == 0 and looks_like_header(line, columns):
                raise fault(place, "this looks like a table's header. Rename the file to .csv, or remove the line.")
            yield DataRow(place, line, number)


def read_parquet(path: Path, columns: Columns) -> Iterator[DataRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not any(fold(name) in columns.prompt_names for name in names):
                raise fault(path, columns.no_prompt_among(names))
            used = [name for name in names if fold(name) in columns.read or is_media(name) or columns.keeps_others]
            if len(set(used)) < len(used):
                raise fault(path, "several columns have the same name. Rename all but one.")
            _check_sizes(file.metadata, path, columns)
            unread = dict.fromkeys(names, True)
            batches = file.iter_batches(batch_size=BATCH_ROWS, columns=used, use_threads=False)
            for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield columns.row(str(path), number, unread | value)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise fault(path, f"cannot be read as Parquet ({error}). Download or export it again.") from error


def _check_sizes(metadata: Any, path: Path, columns: Columns) -> None:
    """A page is unpacked whole, so rows that are far too long are better found in the file's own index."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in chunks if fold(c.path_in_schema.split(".")[0]) in columns.read)
        if size > 5 * MAX_CHARACTERS * max(group.num_rows, 1):  # a character takes four bytes at most
            raise fault(f"{path}, from row {first}", TOO_LONG)
        first += group.num_rows
