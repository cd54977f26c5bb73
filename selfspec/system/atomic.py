"""Writes files so that a kill or a full disk leaves the old ones whole."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from selfspec.errors import SelfSpecError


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
