"""Loads the kernel on first use."""

import logging
import sys
from functools import cache
from typing import Any

from selfspec.backends.cpu.kernel.arithmetic import find_wrong_matmul
from selfspec.backends.cpu.kernel.building import FAILURES, open_kernel
from selfspec.backends.cpu.kernel.interface import ffi
from selfspec.utils.machine import allows_kernels

logger = logging.getLogger(__name__)


@cache
def load_library() -> Any:
    """Returns the kernel, or None where it is switched off, cannot be built or computes wrongly."""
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
