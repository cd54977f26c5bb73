"""Keeps Python's garbage collector away from work that it would slow down or spoil."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

FEW_FROZEN = 1000  # objects; Python 3.12 freezes some hundreds by itself


@contextmanager
def no_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def age_objects() -> None:
    """Moves all into the oldest generation, which spares three walks over them. What a program has frozen stays so."""
    if gc.get_freeze_count() < FEW_FROZEN:
        gc.freeze()
        gc.unfreeze()
