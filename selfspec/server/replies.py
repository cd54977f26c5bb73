"""What every protocol's reply does, and the replies of OpenAI's chat and completion routes."""

import asyncio
import itertools
import json
import secrets
import string
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any, ClassVar

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer, Answers
from selfspec.server.bodies import ChatBody, CompletionBody, Settings
from selfspec.server.errors import ApiError
from selfspec.server.validation import Json

ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Reply:
    """Turns answers into one JSON object, or into server-sent events. There is a subclass for each protocol."""

    REQUEST: ClassVar[type[Settings]]
    NAMES: ClassVar[dict[str, str]] = {}  # the protocol's own, for the fields of a chat that an error may name
    PREFIX: ClassVar[str]  # of its id
    DONE: ClassVar[str] = ""  # what closes a stream

    def __init__(self, request: Any, answers: Answers) -> None:
        self.request = request
        self.answers = answers
        self.order = answers.order
        self.id = self.PREFIX + uuid.uuid4().hex
        self.created = int(time.time())

    @classmethod
    def refusal(cls, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else ERRORS.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    async def whole(self) -> bytes:
        """It is written on another thread, since a large one would stall every other request."""
        async for _ in self.answers.updates(streams=False):
            pass
        answers = sorted(self.answers.begun, key=lambda answer: answer.index)
        return await asyncio.to_thread(lambda: to_json(self.result(answers)).encode())

    async def stream(self) -> AsyncIterator[str]:
        """Events that are ready together go out in one write."""
        yield self._framed(self.opening())
        async for answer, pieces in self.answers.updates(streams=True):
            if answer.speller:  # one chunk may hold a whole prompt's logprobs
                yield await asyncio.to_thread(self._update, answer, pieces)
            else:
                yield self._update(answer, pieces)
        yield self._framed(self.closing()) + self.DONE

    def still_working(self) -> str:
        """Some clients count only an event as a sign of life, and not a comment."""
        return self._framed(self.ping()) or ": ping\n\n"

    def broken_off(self, error: ApiError) -> str:
        """The end of a stream that has failed, when it is too late for a status."""
        return self._framed(self.failure(error)) + self.DONE

    def result(self, answers: list[Answer]) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    def ping(self) -> Iterable[Json]:
        """Events that add nothing."""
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
        return self._framed(self.finish(answer) if pieces is None else self.add(answer, runs(pieces)))

    def _framed(self, events: Iterable[Json]) -> str:
        return "".join(
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {to_json(event)}\n\n"
            for event in events
        )


class CompletionReply(Reply):
    REQUEST: ClassVar[type[Settings]] = CompletionBody
    PREFIX = "cmpl-"
    OBJECT = "text_completion"
    CHUNK = "text_completion"
    DONE = "data: [DONE]\n\n"

    def result(self, answers: list[Answer]) -> Json:
        choices = [self._choice(one, self._message(one, runs(one.job.pieces)), is_last=True) for one in answers]
        return self._heading(self.OBJECT) | {"choices": choices, "usage": self._usage()}

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterable[Json]:
        return [self._chunk(self._choice(answer, self._delta(answer, piece))) for piece in pieces]

    def finish(self, answer: Answer) -> Iterable[Json]:
        return [self._chunk(self._choice(answer, self._delta(answer, None), is_last=True))]

    def closing(self) -> Iterable[Json]:
        if self.request.stream_options.include_usage:
            yield self._heading(self.CHUNK) | {"choices": [], "usage": self._usage()}

    def _heading(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.order.model}

    def _chunk(self, choice: Json) -> Json:
        chunk = self._heading(self.CHUNK) | {"choices": [choice]}
        options = self.request.stream_options
        if options.continuous_usage_stats:
            return chunk | {"usage": self._usage()}
        return chunk | {"usage": None} if options.include_usage else chunk

    def _choice(self, answer: Answer, fields: Json, is_last: bool = False) -> Json:
        choice = {"index": answer.index, **fields, "logprobs": self._logprobs(answer)}
        if answer.echo is not None:
            choice["text"] = answer.echo + fields["text"]
            answer.echo = None
        return choice | {"finish_reason": answer.finish_reason if is_last else None}

    def _message(self, answer: Answer, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _delta(self, answer: Answer, piece: Piece | None) -> Json:
        return {"text": piece.text if piece else ""}

    def _logprobs(self, answer: Answer) -> Json | None:
        """Of the tokens that no earlier chunk has covered."""
        if answer.speller is None:
            return None
        if answer.echo is None:
            return answer.speller.for_answer(answer.new_logprobs())
        prompt = answer.speller.for_prompt(answer.job.prompt.tokens[0], answer.job.prompt_logprobs)
        return {name: prompt[name] + rest for name, rest in answer.speller.for_answer(answer.new_logprobs()).items()}

    def _usage(self) -> Json:
        read = self.order.prompt_tokens
        written = self.answers.written_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class ChatReply(CompletionReply):
    REQUEST = ChatBody
    PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index} | choice) for index in range(self.order.count)]

    def ping(self) -> Iterable[Json]:
        indexes = [answer.index for answer in self.answers.begun if answer.job.ended is None]
        choice: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index} | choice) for index in indexes[:1]]

    def _message(self, answer: Answer, pieces: list[Piece]) -> Json:
        message: Json = {"role": "assistant", "content": None if any(kind == "name" for kind, _ in pieces) else ""}
        for kind, text in pieces:
            if kind == "name":
                message.setdefault("tool_calls", []).append(_new_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[kind] = (message.get(kind) or "") + text
        return {"message": message}

    def _delta(self, answer: Answer, piece: Piece | None) -> Json:
        if piece is None:
            return {"delta": {}}
        if piece.kind in ("name", "arguments"):
            answer.calls += piece.kind == "name"
            call = _new_call(piece.text) if piece.kind == "name" else {"function": {"arguments": piece.text}}
            return {"delta": {"tool_calls": [call | {"index": answer.calls - 1}]}}
        return {"delta": {piece.kind: piece.text}}

    def _logprobs(self, answer: Answer) -> Json | None:
        return answer.speller.for_chat(answer.new_logprobs()) if answer.speller else None


def to_json(value: Any) -> str:
    """In ASCII, since a model can spell a lone surrogate, which UTF-8 cannot hold."""
    return json.dumps(value, allow_nan=False)


def runs(pieces: list[Piece]) -> list[Piece]:
    """Neighbours of one kind become one piece. Two names never meet, since each call has arguments."""
    groups = itertools.groupby((piece for piece in pieces if piece.text), lambda piece: piece.kind)
    return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in groups]


def call_id() -> str:
    """Mistral's chat templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _new_call(name: str) -> Json:
    return {"id": call_id(), "type": "function", "function": {"name": name, "arguments": ""}}
