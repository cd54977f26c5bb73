"""Memory for packed weights."""

import contextlib
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


class Arena:
    """Hands out memory backed by huge pages, which stream faster than ordinary ones."""

    CHUNK = 256 << 20  # address space only: a page costs nothing until it is written

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._free_before = self._free

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(shape, dtype=dtype)
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, self.CHUNK) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % HUGE_PAGE :]
        self._free_before = self._free
        self._free = self._free[size + -size % 64 :]
        return self._free_before[:size].view(dtype).view(shape)

    def give_back(self) -> None:
        """Undoes the last `take`."""
        self._free = self._free_before


def allocate(shape: tuple[int, ...], dtype: torch.dtype, arena: Arena | None) -> Tensor:
    return arena.take(shape, dtype) if arena else torch.empty(shape, dtype=dtype)
