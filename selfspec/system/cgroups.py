"""The limits of this process's cgroups and their parents, as Docker, Kubernetes or systemd set them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

UNLIMITED = (OSError, ValueError)  # no such file, or "max"
# Each limit and its use, in version 2 and then in version 1. Past `memory.high` a process is stalled.
MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


@cache
def cgroup_cores(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota."""
    quotas = []
    for folder in _folders(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(*UNLIMITED):
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas, default=None)


def cgroup_memory(root: Path = Path("/")) -> int | None:
    """The bytes that are left under the tightest limit."""
    rooms = []
    for folder in _folders(root, "memory"):
        for files in MEMORY_FILES:
            with suppress(*UNLIMITED):
                limit, used = (int((folder / file).read_text()) for file in files)
                rooms.append(max(limit - max(used - _cached_files(folder), 0), 0))
    return min(rooms, default=None)


def _cached_files(folder: Path) -> int:
    """They count as used, but give way when memory is needed."""
    with suppress(*UNLIMITED):
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        return sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file"))
    return 0


def _folders(root: Path, controller: str) -> Iterator[Path]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            for group in (own := Path(name.lstrip("/")), *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group
