"""Compiles the kernel for this CPU, and keeps the result."""

import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from selfspec.errors import SelfSpecError
from selfspec.utils.files import write_files
from selfspec.utils.logs import showing_time
from selfspec.utils.machine import cache_folder, cpu_features, digest

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-ffp-contract=fast", "-fno-math-errno", "-pthread")
NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
ZIG = [sys.executable, "-m", "ziglang", "cc"]
FAILURES = (OSError, subprocess.SubprocessError)
SHOWN_LINES = 12  # of a compiler's complaints


def compilers() -> list[list[str]]:
    """Returns CC alone if it is set, or else all the compilers that are here."""
    if chosen := os.environ.get("CC"):
        return [shlex.split(chosen)]
    found = [[name] for name in ("gcc", "clang") if shutil.which(name)]
    if importlib.util.find_spec("ziglang"):
        found.append(ZIG)
    return found or [["cc"]]


def source_digest() -> str:
    return digest([path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))])


def open_kernel(load: Callable[[str], Any], *extra_flags: str) -> Any:
    """A compiler may be there and not work, as without the C library's headers. Then the next one is tried."""
    flags = (*FLAGS, NATIVE, "-shared", "-fPIC", *extra_flags)
    faults = []
    for compiler in compilers():
        try:
            return _open_with(compiler, flags, load)
        except FAILURES as error:
            faults.append(f"{shlex.join(compiler)}: {_cause(error)}")
    raise OSError("\n".join(faults))


def _cause(error: Exception) -> str:
    """The first error is the cause. Warnings may come before it, and a count or the linker's status after."""
    lines = ((getattr(error, "stderr", None) or "").strip() or str(error)).splitlines()
    first = next((number for number, line in enumerate(lines) if "error:" in line), len(lines))
    start = max(first - SHOWN_LINES // 2, 0)
    return "\n".join(lines[start : start + SHOWN_LINES])


def _open_with(compiler: list[str], flags: tuple[str, ...], load: Callable[[str], Any]) -> Any:
    # Home folders are shared between unlike machines. One that has no compiler takes any compiler's kernel.
    machine = digest(source_digest(), flags, cpu_features(), platform.libc_ver())
    maker = digest(compiler[1:], _run(*compiler, "--version")) if shutil.which(compiler[0]) else "*"
    prefix = f"kernel-{machine}-{maker}-"
    with suppress(OSError):
        for path in cache_folder().glob(f"{prefix}*.so"):
            # The loader would crash on a file that was cut short, so its name holds its checksum.
            if path.stem.endswith(digest(path.read_bytes())):
                return load(str(path))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / "kernel.so"
        with showing_time("Compiling the CPU kernel"):
            _run(*compiler, *flags, str(SOURCES / "kernel.c"), "-o", str(built), "-lm")
        content = built.read_bytes()
        name = f"{prefix}{digest(content)}.so"
        try:
            with FileLock(cache_folder() / "kernel.lock", timeout=10):  # several processes may start at once
                write_files(cache_folder(), {name: content})
            return load(str(cache_folder() / name))
        except (OSError, SelfSpecError):
            logger.warning("The CPU kernel cannot be kept, so every start builds it. Set SELFSPEC_CACHE to a folder.")
            return load(str(built))


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=600).stdout
