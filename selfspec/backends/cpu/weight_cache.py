"""Keeps rounded weights in the cache folder, since reading them is far quicker than rounding them again.

A file holds the matrices' bytes one after another. Its name is the key and then their checksum, so a file that was cut
short or damaged is never used. Nothing is lost with one: the next load makes it again.
"""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
import xxhash
from filelock import FileLock, Timeout
from torch import Tensor

from selfspec.backends.cpu.kernel.interface import count_threads
from selfspec.errors import SelfSpecError
from selfspec.utils.logs import showing_time
from selfspec.utils.machine import cache_folder

logger = logging.getLogger(__name__)

BUDGET = "SELFSPEC_WEIGHTS_GB"
DEFAULT_GB = 20
FEW_BYTES = 1 << 24  # fewer are rounded in no time


def is_worth_keeping(matrices: list[Tensor]) -> bool:
    return _budget() > 0 and sum(matrix.nbytes for matrix in matrices) >= FEW_BYTES


def key_of(tensors: list[Tensor], *settings: object) -> str:
    """Digests every byte, since a fine-tune may differ from its base in a single row."""
    with ThreadPoolExecutor(count_threads()) as threads:
        digests = list(threads.map(lambda tensor: xxhash.xxh3_128_digest(_bytes_of(tensor)), tensors))
    forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
    return xxhash.xxh3_128_hexdigest(repr((digests, forms, settings)).encode())


@showing_time("Reading rounded weights")
def read_into(key: str, matrices: list[Tensor]) -> bool:
    """Fills them from the file that is kept under this key. If there is none, or it is damaged, they hold junk."""
    starts = list(accumulate((matrix.nbytes for matrix in matrices), initial=0))

    def fill(path: Path, matrix: Tensor, start: int) -> None:
        with path.open("rb") as file:
            file.seek(start)
            file.readinto(_bytes_of(matrix))

    with suppress(OSError), ThreadPoolExecutor(count_threads()) as threads:  # another process may evict the file
        for path in _folder().glob(f"{key}-*.bin"):
            list(threads.map(partial(fill, path), matrices, starts))
            if path.name == _name(key, matrices):
                with suppress(OSError):  # a folder may be read-only
                    os.utime(path)
                return True
    return False


@showing_time("Keeping rounded weights")
def write(key: str, matrices: list[Tensor]) -> None:
    """If another process is writing, this one keeps nothing, and does not wait."""
    try:
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the weights may be private
        with FileLock(folder / "lock", timeout=0):
            unfinished = folder / "partial"
            try:
                for path in (unfinished, *folder.glob(f"{key}-*.bin")):  # what a kill has left, and a damaged file
                    path.unlink(missing_ok=True)
                _make_room(folder, sum(matrix.nbytes for matrix in matrices))
                with unfinished.open("wb") as file:
                    file.writelines(map(_bytes_of, matrices))
                unfinished.replace(folder / _name(key, matrices))
            finally:
                unfinished.unlink(missing_ok=True)
    except Timeout:
        return
    except OSError as error:
        logger.warning(
            "The rounded weights cannot be kept (%s), so every load rounds them again. "
            "SELFSPEC_CACHE names the folder, and %s its budget.",
            *(error.strerror or error, BUDGET),
        )


def _make_room(folder: Path, size: int) -> None:
    """Deletes the least recently used. The files never take more than half of the disk's room for them."""
    files = sorted(((path, path.stat()) for path in folder.glob("*.bin")), key=lambda file: file[1].st_mtime)
    used = sum(facts.st_size for _, facts in files)
    room = min(_budget(), (used + shutil.disk_usage(folder).free) / 2)
    if size > room:
        raise OSError(f"they take {size / 1e9:.1f} GB, and there is room for {room / 1e9:.1f}")
    for path, facts in files:
        if used + size <= room:
            return
        path.unlink(missing_ok=True)
        used -= facts.st_size


def _budget() -> float:
    text = os.environ.get(BUDGET) or DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise SelfSpecError(f"{BUDGET} must be a number of gigabytes, such as 20, or 0 to keep nothing. It is {text!r}.")


def _folder() -> Path:
    return cache_folder() / "weights"


def _name(key: str, matrices: list[Tensor]) -> str:
    return f"{key}-{key_of(matrices)}.bin"


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
