"""Finds what this machine is, how much of it this process may use, and where selfspec keeps its files on it."""

import hashlib
import logging
import math
import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

UNLIMITED = (OSError, ValueError)  # no such file, or "max"
# Each limit and its use, in version 2 and then in version 1. Past `memory.high` a process is stalled.
MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def cache_folder() -> Path:
    """Raises an OSError where there is none, as using it may."""
    chosen = os.environ.get("SELFSPEC_CACHE")
    if chosen:
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "selfspec"
    except RuntimeError:
        raise FileNotFoundError("there is no home folder") from None


def allows_kernels() -> bool:
    return os.environ.get("SELFSPEC_KERNEL") != "0"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _cpu_facts() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def cpu_features() -> list[str]:
    facts = _cpu_facts()
    return (facts.get("flags") or facts.get("Features") or platform.machine()).split()


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool({"avx512_bf16", "amx_bf16", "bf16"} & set(cpu_features()))


def emulates_bfloat16(device: torch.device) -> bool:
    """GPUs before Ampere do, such as the T4 and the V100. Their tensor cores take only float16."""
    return device.type == "cuda" and not has_fast_bfloat16(device)


def best_device() -> torch.device:
    """It is never MPS, which has no graphs, and would forgo the CPU kernel and its low-bit draft."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    obstacle = gpu_obstacle(device)
    if obstacle:
        _warn_once(f"{obstacle} Until then, models run on the CPU.")
        return torch.device("cpu")
    return device


def gpu_obstacle(device: torch.device) -> str | None:
    """Says why torch cannot compute on a GPU that it finds. PyPI's build has no code for a V100 or a GTX 10xx."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    # Machine code runs on the later GPUs of its own generation, and PTX on all later ones.
    fits = (
        (int(first), int(second)) <= (major, minor) and (form == "compute" or int(first) == major)
        for form, first, second in built
    )
    if not built or any(fits):
        return None
    return (
        f"This build of torch has no code for this GPU ({describe(device)}, compute capability {major}.{minor}). "
        "Install one that has, from https://pytorch.org/get-started/locally."
    )


@cache
def _warn_once(notice: str) -> None:
    logger.warning(notice)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_facts().get("model name") or platform.processor() or platform.machine()
    if device.type != "cpu":
        return f"{name} ({device.type})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    """Counts the bytes that can still be allocated, within a container's limit.

    Every memory budget starts from here.
    """
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    import psutil

    available = int(psutil.virtual_memory().available)
    allowed = cgroup_memory()
    return available if allowed is None else min(available, allowed)


def upload(values: list[Any], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """On CUDA it does not wait for the device. MPS could read the temporary after it is freed."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def best_time(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Returns the least time in seconds, with the device idle at both ends."""
    times = []
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cgroup_cores() or allowed)


@cache  # once, so that a later choice of the user's stands
def fit_threads() -> None:
    """PyTorch starts a thread for each of the host's cores, even in a container that may use two."""
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not is_chosen and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


@cache
def cgroup_cores(root: Path = Path("/")) -> int | None:
    """Returns the tightest CPU quota."""
    quotas = []
    for folder in _folders(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(*UNLIMITED):
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def cgroup_memory(root: Path = Path("/")) -> int | None:
    """Returns the bytes that are left under the tightest limit."""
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
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def learning_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype in which a head's large matmuls are fastest while it learns."""
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
