"""What every protocol has: a body that asks, and a reply that answers."""

import asyncio
import itertools
import json
import secrets
import string
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any, ClassVar

from pydantic import Field

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer
from selfspec.server.errors import ApiError
from selfspec.server.orders import Order
from selfspec.server.protocols import extras
from selfspec.server.validation import Json, Part

UNLIMITED = -1  # as max_tokens, to llama.cpp, Ollama and LM Studio
ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Body(Part):
    """A request has these fields in every protocol, under the same names."""

    idle: ClassVar = Part.idle | extras.IDLE
    neutral: ClassVar = extras.NEUTRAL

    model: str | None = None
    stream: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    cache_salt: str | None = Field(None, min_length=1)

    @property
    def hosted_tools(self) -> list[str]:
        """Names the types of the tools that only a provider could run. The model is not shown them."""
        return []

    def as_body(self) -> Any:
        """Returns the `ChatBody` or the `CompletionBody` that asks for the same."""
        raise NotImplementedError

    def shared(self) -> Json:
        return self.model_dump(include=set(Body.model_fields))


class Reply:
    """Turns answers into one JSON object, or into server-sent events. There is a subclass for each protocol."""

    REQUEST: ClassVar[type[Body]]
    NAMES: ClassVar[dict[str, str]] = {}  # the protocol's own, for the fields of a chat that an error may name
    PREFIX: ClassVar[str]  # of its id
    DONE: ClassVar[str] = ""  # what closes a stream

    def __init__(self, request: Any, order: Order) -> None:
        self.request = request
        self.order = order
        self.id = self.PREFIX + uuid.uuid4().hex
        self.created = int(time.time())

    @classmethod
    def refusal(cls, error: ApiError) -> Json:
        otherwise = "server_error" if error.status >= 500 else "invalid_request_error"
        kind = ERRORS.get(error.status, otherwise)
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    async def whole(self) -> bytes:
        """It is written on another thread, since a large one would stall every other request."""
        async for _ in self.order.updates(streams=False):
            pass
        answers = sorted(self.order.begun, key=lambda answer: answer.index)
        return await asyncio.to_thread(lambda: to_json(self.result(answers)).encode())

    async def stream(self) -> AsyncIterator[str]:
        """Events that are ready together go out in one write."""
        yield self._framed(self.opening())
        async for answer, pieces in self.order.updates(streams=True):
            if answer.speller:  # one chunk may hold a whole prompt's logprobs
                yield await asyncio.to_thread(self._update, answer, pieces)
            else:
                yield self._update(answer, pieces)
        yield self._framed(self.closing()) + self.DONE

    def still_working(self) -> str:
        """Some clients count only an event as a sign of life, and not a comment."""
        return self._framed(self.ping()) or ": ping\n\n"

    def broken_off(self, error: ApiError) -> str:
        """Returns the end of a stream that has failed, when it is too late for a status."""
        return self._framed(self.failure(error)) + self.DONE

    def result(self, answers: list[Answer]) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    def ping(self) -> Iterable[Json]:
        """Returns events that add nothing."""
        return ()

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterable[Json]:
        raise NotImplementedError

    def finish(self, answer: Answer) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self) -> Iterable[Json]:
        return ()

    def failure(self, error: ApiError) -> Iterable[Json]:
        return [self.refusal(error)]

    def _update(self, answer: Answer, pieces: list[Piece] | None) -> str:
        if pieces is None:
            return self._framed(self.finish(answer))
        return self._framed(self.add(answer, runs(pieces)))

    def _framed(self, events: Iterable[Json]) -> str:
        lines = []
        for event in events:
            if "type" in event:
                lines.append(f"event: {event['type']}\n")
            lines.append(f"data: {to_json(event)}\n\n")
        return "".join(lines)


def to_json(value: Any) -> str:
    """The result is ASCII, since a model can spell a lone surrogate, which UTF-8 cannot hold."""
    return json.dumps(value, allow_nan=False)


def runs(pieces: list[Piece]) -> list[Piece]:
    """Neighbours of one kind become one piece. Two names never meet, since each call has arguments."""
    groups = itertools.groupby((piece for piece in pieces if piece.text), lambda piece: piece.kind)
    return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in groups]


def call_id() -> str:
    """Mistral's chat templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
