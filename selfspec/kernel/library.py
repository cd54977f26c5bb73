"""Builds the kernel for this CPU on first use, and passes tensors to it."""

import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cffi import FFI
from filelock import FileLock
from torch import Tensor

from selfspec.errors import SelfSpecError
from selfspec.system.atomic import write_files
from selfspec.system.machine import allows_kernels, cache_folder, cpu_features, digest

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")

NO_MEMORY = "No memory left for the CPU kernel's activations."

ffi = FFI()
ffi.cdef((SOURCES / "interface.h").read_text())
_POINTER = ffi.typeof("void *")
_may_round = ContextVar("may_round", default=False)


def pointer(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Any:
    """Every tensor reaches C through here. C would read one of any other kind in silence, and past its end."""
    if tensor is None:
        return ffi.NULL
    if not (tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()):
        raise RuntimeError(f"The CPU kernel needs dense {dtype} {tuple(shape)}, not {tensor.dtype} {tensor.shape}.")
    return ffi.cast(_POINTER, tensor.data_ptr())


@contextmanager
def rounded_products() -> Iterator[None]:
    """Lets this thread's products of many rows trade their last digits for speed; see rounded.h and amx.h."""
    token = _may_round.set(True)
    try:
        yield
    finally:
        _may_round.reset(token)


def call_settings() -> tuple[int, bool]:
    """The last two arguments of `linear` and `run_layers`."""
    return torch.get_num_threads(), _may_round.get()


@cache
def load_library() -> Any:
    """The kernel, or None where it is switched off or cannot be built."""
    if not allows_kernels():
        return None
    try:
        return build_library()
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1]
        logger.warning(
            "The CPU kernel could not be built (%s), so slower PyTorch kernels are used. "
            "Install gcc, or set CC to a C compiler with OpenMP.",
            cause,
        )
        return None


def build_library(*extra_flags: str) -> Any:
    flags, compiler = (*FLAGS, *extra_flags), shlex.split(os.environ.get("CC") or shutil.which("gcc") or "cc")
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    # Home folders are shared between unlike machines. One that has no compiler takes any compiler's kernel.
    machine = digest(sources, flags, cpu_features(), platform.libc_ver())
    prefix = (
        f"kernel-{machine}-{digest(compiler[1:], _run(*compiler, '--version')) if shutil.which(compiler[0]) else '*'}-"
    )
    with suppress(OSError):
        for path in cache_folder().glob(f"{prefix}*.so"):
            # The loader would crash on a file that was cut short, so its name holds its checksum.
            if path.stem.endswith(digest(path.read_bytes())):
                return ffi.dlopen(str(path))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / "kernel.so"
        _run(*compiler, *flags, str(SOURCES / "layers.c"), "-o", str(built), "-lm")
        content = built.read_bytes()
        try:
            with FileLock(cache_folder() / "kernel.lock", timeout=10):  # several processes may start at once
                write_files(cache_folder(), {(name := f"{prefix}{digest(content)}.so"): content})
            return ffi.dlopen(str(cache_folder() / name))
        except (OSError, SelfSpecError):
            logger.warning("The CPU kernel cannot be kept, so every start builds it. Set SELFSPEC_CACHE to a folder.")
            return ffi.dlopen(str(built))


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=300).stdout
