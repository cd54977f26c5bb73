"""One answer to one prompt: a task for the scheduler, whose pieces the event loop reads."""

import asyncio
import logging
import threading
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

from selfspec.chat.reading import Piece, Reader
from selfspec.errors import PromptTooLongError, SelfSpecError
from selfspec.runtime.room import NoMemoryError
from selfspec.runtime.task import Cancelled, Logprob, Stopped, Task
from selfspec.server.errors import ApiError
from selfspec.server.logprobs import Speller
from selfspec.server.served_models import Served
from selfspec.server.sharing import Client, EncodedPrompt

logger = logging.getLogger(__name__)

PAUSE = 0.1  # seconds between a stream's writes, since each takes a core from the model for a moment


@dataclass(eq=False, kw_only=True, repr=False)
class Answer(Task):
    """The model's thread writes it. It wakes the event loop only at its end, or if the loop waits for a piece."""

    index: int  # among the answers of its request
    served: Served
    client: Client
    prompt: EncodedPrompt
    reader: Reader
    speller: Speller | None = None  # if logprobs are wanted
    pieces: list[Piece] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._scored = 0  # how many of its logprobs have been reported
        self._lock = threading.Lock()  # which guards all that follows
        self._unread: list[Piece] = []
        self._refusal: ApiError | None = None
        self._is_closed = False
        self._is_awaited = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken = asyncio.Event()

    @property
    def ends(self) -> list[int]:
        return self.arguments["eos_token_id"] or []

    @property
    def ran_out(self) -> bool:
        has_ended = bool(self.tokens) and self.tokens[-1] in self.ends
        if has_ended or self.reader.is_cut:
            return False
        return len(self.tokens) == self.arguments["max_new_tokens"]

    @property
    def finish_reason(self) -> str:
        if self.ran_out:
            return "length"
        has_calls = any(piece.kind == "name" for piece in self.pieces)
        return "tool_calls" if has_calls else "stop"

    def on_token(self, token: int) -> bool:
        self._add_pieces(self.reader.add(token))
        return self.reader.is_cut

    def flush(self) -> None:
        """Adds what the reader has held back."""
        self._add_pieces(self.reader.end())

    def on_end(self, error: BaseException | None) -> None:
        refusal = None if error is None else _as_refusal(error)
        with self._lock:
            self._refusal = refusal
            self._is_closed = True
            self._wake()

    async def batches(self, streams: bool) -> AsyncIterator[list[Piece]]:
        """Yields the pieces as they come. Unless it streams, there is one batch, at the end."""
        self._loop = asyncio.get_running_loop()
        is_closed = False
        while not is_closed:
            pieces: list[Piece] = []
            with self._lock:
                self._woken.clear()
                is_closed = self._is_closed
                if streams or is_closed:
                    pieces = self._unread
                    self._unread = []
                self._is_awaited = streams and not pieces
            if pieces:
                yield pieces
            if not is_closed:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), PAUSE if pieces else None)
        if self._refusal:
            raise self._refusal

    def new_logprobs(self) -> list[Logprob]:
        """Returns those that no earlier call has returned."""
        scores = self.token_logprobs[self._scored :]
        self._scored += len(scores)
        return scores

    def _add_pieces(self, pieces: list[Piece]) -> None:
        self.pieces += pieces
        with self._lock:
            self._unread += [piece for piece in pieces if piece.text]
            if self._is_awaited and self._unread:
                self._wake()

    def _wake(self) -> None:
        self._is_awaited = False
        if self._loop:
            self._loop.call_soon_threadsafe(self._woken.set)


def _as_refusal(error: BaseException) -> ApiError:
    """The error's type decides what the client is told."""
    match error:
        case ApiError():
            return error
        case Stopped() | Cancelled():
            return ApiError.shutting_down()  # which a client that has hung up never reads
        case NoMemoryError():  # other requests may have taken it
            return ApiError("The server is short of memory. Try again later.", status=503, code="out_of_memory")
        case PromptTooLongError():
            return ApiError(str(error), code="context_length_exceeded")
        case SelfSpecError():  # the request's own fault
            return ApiError(str(error))
    logger.error("A request failed. %s", "".join(traceback.format_exception(error)))
    return ApiError.unexpected(error)
