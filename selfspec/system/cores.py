"""How many cores this process may really use. More threads than that would wait for one another."""

import os
from functools import cache

import torch

from selfspec.system.cgroups import cgroup_cores


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cgroup_cores() or allowed)


@cache  # once, so that a later choice of the user's stands
def fit_threads() -> None:
    """PyTorch starts a thread for each of the host's cores, even in a container that may use two."""
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not is_chosen and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
