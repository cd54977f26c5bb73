"""Finds a head's local base again after the two have been moved."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from selfspec.adapter.config import Base

SAMPLE = 1 << 16  # bytes of each file


def seen_from(folder: Path, base: Base) -> Base:
    """As the head in `folder` stores it."""
    if base.is_local and (path := Path(str(base.name))).exists():
        with suppress(OSError, ValueError):  # Windows has no path from one drive to another
            relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
            return base.model_copy(update={"relative": relative, "stamp": _stamp(path)})
    return base


def present_name(folder: Path, base: Base) -> str | None:
    """If a model lies both beside the head and at the recorded path, its stamp tells which is the base."""
    if not (base.is_local and base.relative):
        return base.name
    with suppress(OSError, ValueError):
        places = [path for path in ((folder / base.relative).resolve(), Path(str(base.name))) if path.exists()]
        return str(min(places, key=lambda path: _stamp(path) != base.stamp))
    return base.name


def _stamp(model: Path) -> int:
    stamp = 0
    for path in [model] if model.is_file() else sorted([*model.glob("*.safetensors"), *model.glob("*model*.bin")]):
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            stamp = zlib.crc32(file.read(SAMPLE), stamp)
    return stamp
