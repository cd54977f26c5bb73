"""What interface.h declares, and how tensors are passed to the kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from cffi import FFI
from torch import Tensor

from selfspec.backends.cpu.kernel.building import SOURCES
from selfspec.utils.compat import torch_on_one_thread
from selfspec.utils.machine import usable_cores

ffi = FFI()
ffi.cdef((SOURCES / "interface.h").read_text())
_own_threads = ContextVar("threads", default=0)
_POINTER = ffi.typeof("void *")
_ENUM_TYPES = ("Precision", "Outcome", "Kind", "Header", "Space", "Sight", "Size")
ENUMS = SimpleNamespace(**{name: value for kind in _ENUM_TYPES for name, value in ffi.typeof(kind).relements.items()})


def pointer(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Any:
    """Every tensor reaches C through here. C would read one of any other kind in silence, and past its end."""
    if tensor is None:
        return ffi.NULL
    if not (tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()):
        raise RuntimeError(f"The CPU kernel needs dense {dtype} {tuple(shape)}, not {tensor.dtype} {tensor.shape}.")
    return ffi.cast(_POINTER, tensor.data_ptr())


def check(outcome: int) -> None:
    if outcome == ENUMS.NO_MEMORY:
        raise MemoryError("No memory left for the CPU kernel's activations.")
    if outcome == ENUMS.UNKNOWN_TOKEN:
        raise IndexError("A token lies outside the model's vocabulary. Check pad_token_id and the prompt.")


def count_threads() -> int:
    return _own_threads.get() or min(torch.get_num_threads(), usable_cores())


@contextmanager
def repeatably() -> Iterator[None]:
    """PyTorch's last bits depend on its number of threads, so it gets only one. The kernel keeps all of its own."""
    mark = _own_threads.set(count_threads())
    try:
        with torch_on_one_thread():
            yield
    finally:
        _own_threads.reset(mark)
