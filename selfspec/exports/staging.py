"""An export is written and checked aside, and takes its name only then. One that fails leaves nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from selfspec.errors import SelfSpecError, first_line


class Mismatch(Exception):
    """The files do not hold what was to be exported. The text completes "The export was discarded, since ..."."""


@contextmanager
def staging(output: Path, is_folder: bool = True) -> Iterator[Path]:
    """Yields the path to write to, in a scratch folder of its own."""
    target = output.resolve()
    try:
        _check_is_free(output, is_folder)
        nearest = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=".selfspec-export-", dir=nearest) as scratch:
            yield (staged := Path(scratch, "export"))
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
    """Around the loading of what was written, however that fails."""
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
