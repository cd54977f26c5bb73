"""One choice of a request, as a task for the scheduler, and the way of its pieces to the event loop."""

import asyncio
import logging
import threading
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from selfspec.chat.reading import Piece, Reader
from selfspec.errors import SelfSpecError
from selfspec.runtime.room import NoMemoryError
from selfspec.runtime.task import Cancelled, Stopped, Task
from selfspec.server.errors import ApiError
from selfspec.server.prompts import Transcript
from selfspec.server.served_models import Served
from selfspec.server.sharing import Client, Prompt

logger = logging.getLogger(__name__)

PAUSE = 0.1  # seconds between a stream's writes, since each takes a core from the model for a moment


class PieceQueue:
    """From the worker to the event loop. It wakes the loop only at the end, or if that waits for a piece."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._woken = asyncio.Event()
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
            self._is_closed = True
            self._error = error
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


class Job(Task):
    def __init__(
        self,
        served: Served,
        client: Client,
        prompt: Prompt,
        transcript: Transcript | None,
        arguments: dict[str, Any],
        seed: int | None,
        reader: Reader,
        queue: PieceQueue,
        **wishes: Any,
    ) -> None:
        """Only a chat has a `transcript`. `wishes` are further fields of a Task."""
        super().__init__(ids=prompt.tokens, arguments=arguments, seed=seed, variant=served, **wishes)
        self.served = served
        self.client = client
        self.prompt = prompt
        self.transcript = transcript
        self.reader = reader
        self.queue = queue
        self.pieces: list[Piece] = []

    @property
    def ends(self) -> list[int]:
        return self.arguments["eos_token_id"] or []

    @property
    def has_ended(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.ends

    @property
    def ran_out(self) -> bool:
        return not (self.reader.is_cut or self.has_ended) and len(self.tokens) == self.arguments["max_new_tokens"]

    def on_token(self, token: int) -> bool:
        self._send(self.reader.add(token))
        return self.reader.is_cut

    def on_end(self, error: BaseException | None) -> None:
        if isinstance(error, Stopped | Cancelled):
            error = ApiError.shutting_down()  # which a client that has hung up never reads
        elif isinstance(error, NoMemoryError):  # which other requests may have taken
            error = ApiError("The server is short of memory. Try again later.", status=503, code="out_of_memory")
        elif isinstance(error, SelfSpecError):  # the request's own fault, such as a prompt too long for the memory
            error = ApiError(str(error), code="context_length_exceeded" if "too long" in str(error) else None)
        elif error is not None and not isinstance(error, ApiError):
            logger.error("A request failed. %s", "".join(traceback.format_exception(error)))
            error = ApiError.unexpected(error)
        self.queue.close(error)

    def flush(self) -> None:
        self._send(self.reader.end())

    def _send(self, pieces: list[Piece]) -> None:
        self.pieces += pieces
        self.queue.put(pieces)
