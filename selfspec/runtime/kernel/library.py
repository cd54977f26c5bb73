"""Builds the kernel for this CPU on first use, and declares its C interface."""

import ctypes
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import POINTER, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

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
    flags = (*FLAGS, *extra_flags)
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    # Home folders are shared between unlike machines, so the name covers the CPU too.
    target = cache_folder() / f"kernel-{digest(sources, flags, cpu_features())}.so"
    if target.exists():
        return _declare(ctypes.CDLL(str(target)))
    compiler = os.environ.get("CC") or shutil.which("gcc") or "cc"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / target.name
        command = [*compiler.split(), *flags, str(SOURCES / "layers.c"), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            built = Path(shutil.copy(built, target.with_suffix(f".{os.getpid()}"))).replace(target)
        except OSError:
            logger.info("%s is not writable, so the CPU kernel is built on every start.", target.parent)
        return _declare(ctypes.CDLL(str(built)))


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
