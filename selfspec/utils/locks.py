"""This lock guards models that are shared by threads, in a process that may fork."""

import ctypes
import os
import threading
from functools import cache
from weakref import WeakSet

OMP_PAUSE_SOFT = 1

_locks: WeakSet["Lock"] = WeakSet()


class Lock:
    """It is re-entrant. A forked child finds it free, since the thread that held it does not exist there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)
        _watch_forks()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *details: object) -> None:
        self._lock.release()


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_dismiss_workers, after_in_child=_free_locks)


def _dismiss_workers() -> None:
    """A child would wait for this thread's OpenMP workers. Both sides start new ones when they next need them."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(OMP_PAUSE_SOFT)


def _free_locks() -> None:
    for lock in _locks:
        if lock._lock.acquire(blocking=False):  # it is free, or the forking thread's own
            lock._lock.release()
        else:
            lock._lock = threading.RLock()
