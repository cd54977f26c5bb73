"""Loads the kernel on first use, and sets how exactly its matmuls compute."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from selfspec.backends.cpu.kernel.arithmetic import find_wrong_matmul
from selfspec.backends.cpu.kernel.building import FAILURES, open_kernel
from selfspec.backends.cpu.kernel.interface import ENUMS, count_threads, ffi
from selfspec.utils.machine import allows_kernels

logger = logging.getLogger(__name__)

_precision = ContextVar("precision", default=ENUMS.ANY_ORDER)


@contextmanager
def _with_precision(precision: int) -> Iterator[None]:
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def rounded_matmuls() -> Any:
    """Lets this thread's products of many rows trade their last digits for speed; see rounded.h and amx.h."""
    return _with_precision(ENUMS.ROUNDED)


def matmuls_in_order() -> Any:
    """Gives each row of this thread's products the bits that it would have alone."""
    return _with_precision(ENUMS.IN_ORDER)


def unrounded_matmuls() -> Any:
    """Keeps the inputs of this thread's quantised matmuls in float32, as the model's own forward does."""
    return _with_precision(ENUMS.UNROUNDED)


def call_settings() -> tuple[int, int]:
    """The last two arguments of `linear` and `run_program`."""
    return count_threads(), _precision.get()


@cache
def load_library() -> Any:
    """The kernel, or None where it is switched off, cannot be built or computes wrongly."""
    if not allows_kernels():
        return None
    if sys.platform == "win32":
        logger.warning(
            "The CPU kernel does not run on Windows, so slower PyTorch kernels are used. "
            "For full speed, run selfspec under WSL 2: `wsl --install`."
        )
        return None
    try:
        library = build_library()
    except FAILURES as error:
        logger.warning(
            "The CPU kernel could not be built, so slower PyTorch kernels are used.\n%s\n"
            "Install gcc or clang with the C library's headers, or in selfspec's folder run `pip install \".[zig]\"`, "
            "which brings a compiler. CC, if set, names the one to use.",
            error,
        )
        return None
    if fault := find_wrong_matmul(library):
        logger.warning(
            "The CPU kernel computes wrongly on this machine (%s), so slower PyTorch kernels are used. "
            "Name another compiler in CC, and please report this.",
            fault,
        )
        return None
    return library


def build_library(*extra_flags: str) -> Any:
    return open_kernel(ffi.dlopen, *extra_flags)
