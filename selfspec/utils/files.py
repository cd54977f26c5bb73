"""Writes files so that a kill or a full disk leaves the old ones whole, and nothing half done."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from selfspec.errors import SelfSpecError, first_line


class Record(BaseModel):
    """A record is stored as JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Nothing is replaced until everything is on disk; then files take their names in the order given."""
    staged = {folder / name: folder / f"{name}.partial" for name in files}
    try:
        for partial, content in zip(staged.values(), files.values(), strict=True):
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in staged.items():
            partial.replace(path)
    except OSError as error:
        raise SelfSpecError(
            f"Cannot write to {folder} ({error.strerror}). What was there is unchanged. "
            "Free some space or choose a folder that you can write to, and run the same command again."
        ) from error
    finally:
        for partial in staged.values():
            with contextlib.suppress(OSError):
                partial.unlink()


class Mismatch(Exception):
    """The files do not hold what was to be exported. The text completes "The export was discarded, since ..."."""


@contextmanager
def staging(output: Path, is_folder: bool = True) -> Iterator[Path]:
    """Yields a path in a scratch folder, where an export is written and checked. One that fails leaves nothing."""
    target = output.resolve()
    try:
        _check_is_free(output, is_folder)
        nearest = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=".selfspec-export-", dir=nearest) as scratch:
            staged = Path(scratch, "export")
            yield staged
            _check_is_free(output, is_folder)  # minutes may have passed
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_dir():
                target.rmdir()  # Windows replaces no folder, not even an empty one
            staged.replace(target)
    except Mismatch as cause:
        raise SelfSpecError(
            f"The export was discarded, since {cause}. The source is unchanged, and `selfspec serve` runs it as it is."
        ) from cause
    except Exception as error:  # safetensors and tokenizers have errors of their own for a full disk
        if isinstance(error, SelfSpecError) or not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        raise SelfSpecError(
            f"Cannot write {output} ({first_line(error)}). Free some space, or choose another place."
        ) from error


@contextmanager
def reading_back() -> Iterator[None]:
    """Turns any failure to load what was written into a Mismatch."""
    try:
        yield
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(f"it does not load again ({first_line(error)})") from error


def _check_is_free(output: Path, is_folder: bool) -> None:
    if not output.exists():
        return
    if not is_folder:
        raise SelfSpecError(f"{output} exists. Name a new file, such as head.gguf.")
    if output.is_file() or any(output.iterdir()):
        raise SelfSpecError(f"{output} is not empty. Choose a new folder.")
