"""Parquet, a small batch at a time."""

from collections.abc import Iterator
from pathlib import Path

from selfspec.data.columns import KNOWN, fold, no_prompt_column, prompt_names
from selfspec.data.rows import Row, fault


def read_parquet(path: Path, column: str | None) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    wanted = prompt_names(column)
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not any(fold(name) in wanted for name in names):
                raise fault(path, no_prompt_column(names, column))
            # Other columns may hold images or embeddings, far larger than the text.
            used = [name for name in names if fold(name) in KNOWN or fold(name) in wanted]
            if len(set(used)) < len(used):
                raise fault(path, "several columns have the same name. Rename all but one.")
            batches = file.iter_batches(batch_size=64, columns=used, use_threads=False)
            for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Row(f"{path}, row {number}", value)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise fault(path, f"cannot be read as Parquet ({error}). Download or export it again.") from error
