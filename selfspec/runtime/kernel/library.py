"""Builds the kernel for this CPU on first use, and declares its C interface."""

import ctypes
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from ctypes import POINTER, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from selfspec.errors import SelfSpecError
from selfspec.runtime.atomic import write_files
from selfspec.runtime.machine import allows_kernels, cache_folder, cpu_features, digest

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")

_may_round = ContextVar("may_round", default=False)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CMatrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels bias units") + _fields(c_int64, "outputs inputs format")


class CLayer(ctypes.Structure):
    _fields_ = (
        _fields(CMatrix, "query key value output gate up down")
        + _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(c_int64, "head_size window")
        + _fields(c_float, "epsilon scaling")
    )


class CSpan(ctypes.Structure):
    _fields_ = (
        _fields(c_int64, "batch tokens nodes extent")
        + _fields(c_void_p, "positions slots prefix branch first rotations keys values")
        + _fields(c_int64, "layer_stride row_stride head_stride")
    )


class CModel(ctypes.Structure):
    _fields_ = (
        _fields(CMatrix, "embedding lm_head")
        + _fields(POINTER(CLayer), "layers")
        + _fields(c_void_p, "norm")
        + _fields(c_int64, "exit depth")
    )


class CHead(ctypes.Structure):
    _fields_ = (
        _fields(CMatrix, "fuse vocabulary")
        + _fields(POINTER(CLayer), "twin")
        + _fields(c_void_p, "bias")
        + _fields(c_int64, "prefix_only")
    )


class CTree(ctypes.Structure):
    _fields_ = (
        _fields(CSpan, "cache")
        + _fields(c_void_p, "exits finals")
        + _fields(c_int64, "slots")
        + _fields(c_void_p, "lengths tokens parents")
    )


def address(tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32, size: int | None = None) -> int | None:
    """C would read a tensor of any other kind in silence, and past its end."""
    if tensor is None:
        return None
    if not (tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous() and size in (None, tensor.numel())):
        raise RuntimeError(f"The CPU kernel needs dense {dtype}, not {tensor.dtype} {tuple(tensor.shape)}.")
    return tensor.data_ptr()


@contextmanager
def rounded_products(allowed: bool = True) -> Iterator[None]:
    """Lets this thread's products of many rows trade their last digits for speed; see rounded.h and amx.h."""
    token = _may_round.set(allowed)
    try:
        yield
    finally:
        _may_round.reset(token)


def call_settings() -> tuple[int, bool]:
    """The last two arguments of `linear` and `run_layers`."""
    return torch.get_num_threads(), _may_round.get()


@cache
def load_library() -> ctypes.CDLL | None:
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


def build_library(*extra_flags: str) -> ctypes.CDLL:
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
                return _declare(ctypes.CDLL(str(path)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / "kernel.so"
        _run(*compiler, *flags, str(SOURCES / "layers.c"), "-o", str(built), "-lm")
        content = built.read_bytes()
        try:
            write_files(cache_folder(), {(name := f"{prefix}{digest(content)}.so"): content})
            return _declare(ctypes.CDLL(str(cache_folder() / name)))
        except (OSError, SelfSpecError):
            logger.warning("The CPU kernel cannot be kept, so every start builds it. Set SELFSPEC_CACHE to a folder.")
            return _declare(ctypes.CDLL(str(built)))


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=300).stdout


def _declare(library: ctypes.CDLL) -> ctypes.CDLL:
    library.linear.argtypes = [c_void_p, c_void_p, c_int64, POINTER(CMatrix), c_int64, c_int64]
    library.normalize.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_float]
    library.run_layers.argtypes = [POINTER(CLayer), c_int64, c_void_p, POINTER(CSpan), c_int64, c_int64, c_int64]
    step: list[Any] = [POINTER(CModel), POINTER(CTree)]
    library.run_trunk.argtypes = [*step, c_int64, c_int64]
    library.run_head.argtypes = [*step, c_int64, c_int64, POINTER(CHead), c_void_p]
    library.run_rest.argtypes = [*step, c_int64, c_void_p]
    library.close_up.argtypes = [c_void_p, *[c_int64] * 5, c_void_p, c_void_p, c_int64]
    library.likeliest.argtypes = [*[c_void_p] * 4, *[c_int64] * 3, c_float]
    return library
