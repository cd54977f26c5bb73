"""How many cores this process may really use. More threads than that would wait for one another."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cgroup_cores() or allowed)


@cache
def cgroup_cores(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota of this process's cgroups and their parents, as `docker run --cpus` or systemd set it."""
    quota = min(_quotas(root), default=None)
    return None if quota is None else math.ceil(quota)


def _quotas(root: Path) -> Iterator[float]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
        for group in (own := Path(name.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period
