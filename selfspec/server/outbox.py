"""Carries an answer's pieces from the worker to the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import suppress

from selfspec.server.errors import ApiError
from selfspec.server.readers import Piece

PAUSE = 0.05  # seconds between a stream's writes, since each takes a core from the model for a moment


class Outbox:
    """Wakes the loop only at the end, or if it waits for a piece."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._lock, self._woken = loop, threading.Lock(), asyncio.Event()
        self._pieces: list[Piece] = []
        self._is_wanted = self._is_closed = False
        self._error: ApiError | None = None

    def put(self, pieces: list[Piece]) -> None:
        with self._lock:
            self._pieces += [piece for piece in pieces if piece.text]
            if self._is_wanted and self._pieces:
                self._wake()

    def close(self, error: ApiError | None = None) -> None:
        with self._lock:
            self._is_closed, self._error = True, error
            self._wake()

    async def batches(self, streams: bool) -> AsyncIterator[list[Piece]]:
        """Unless it streams, there is one batch, at the end."""
        is_closed = False
        while not is_closed:
            with self._lock:
                self._woken.clear()
                is_closed = self._is_closed
                pieces, self._pieces = (self._pieces, []) if streams or is_closed else ([], self._pieces)
                self._is_wanted = streams and not pieces
            if pieces:
                yield pieces
            if not is_closed:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), PAUSE if pieces else None)
        if self._error:
            raise self._error

    def _wake(self) -> None:
        self._is_wanted = False
        self._loop.call_soon_threadsafe(self._woken.set)
