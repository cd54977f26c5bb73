"""What this machine is, and where selfspec keeps things that hold for it alone."""

import hashlib
import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfspec.system.cgroups import cgroup_memory


def cache_folder() -> Path:
    """Raises an OSError where there is none, as using it may."""
    if chosen := os.environ.get("SELFSPEC_CACHE"):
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


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_facts().get("model name") or platform.processor() or platform.machine()
    if device.type != "cpu":
        return f"{name} ({device.type})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated, within a container's limit. Every memory budget starts from here."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    import psutil

    available, allowed = int(psutil.virtual_memory().available), cgroup_memory()
    return available if allowed is None else min(available, allowed)


def upload(values: list[Any], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Without waiting for the device, on CUDA. MPS could read the temporary after it is freed."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
