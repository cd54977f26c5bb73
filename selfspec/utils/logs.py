"""Shows progress, and holds back log messages that would mislead the user."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.logging import tqdm

PATIENCE = 2  # seconds


def progress_bar(task: str, total: int) -> Any:
    """It shows only if the task takes long, and only where transformers would show its own bars."""
    return tqdm(desc=task, total=total, delay=PATIENCE, leave=False)


@contextmanager
def showing_time(task: str) -> Iterator[None]:
    """Does the same for work that cannot count its steps, by showing how long it has taken."""
    is_done = threading.Event()

    def tick() -> None:
        with tqdm(desc=task, bar_format="{desc}: {elapsed}", delay=PATIENCE, leave=False) as bar:
            while not is_done.wait(PATIENCE / 2):
                bar.update()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        is_done.set()
        ticker.join()


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Drops all that the logger of that name says meanwhile."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(name)
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
