"""Parquet, a small batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfspec.data.columns import Columns, fold, is_media
from selfspec.data.rows import MAX_CHARACTERS, TOO_LONG, Row, fault

BATCH_ROWS = 4


def read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not any(fold(name) in columns.prompt_names for name in names):
                raise fault(path, columns.no_prompt_among(names))
            used = [name for name in names if fold(name) in columns.read or is_media(name)]
            if len(set(used)) < len(used):
                raise fault(path, "several columns have the same name. Rename all but one.")
            _check_sizes(file.metadata, path, columns)
            unread = dict.fromkeys(names, True)
            batches = file.iter_batches(batch_size=BATCH_ROWS, columns=used, use_threads=False)
            for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Row(f"{path}, row {number}", unread | columns.reduce(value))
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
