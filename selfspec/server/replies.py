"""A job's pieces, in the JSON that OpenAI's clients read."""

import itertools
import secrets
import string
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from selfspec.server.reading import Piece
from selfspec.server.worker import Job

Json = dict[str, Any]


class CompletionReply:
    PREFIX, OBJECT, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job) -> None:
        self.job, self.calls = job, 0
        self._heading = {"id": f"{self.PREFIX}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._heading["model"] = job.served.name

    async def whole(self) -> Json:
        pieces = [piece async for batch in self.job.queue.batches(streams=False) for piece in batch]
        choice = _choice(self._message(list(_joined(pieces))), self._finish_reason())
        return self._heading | {"object": self.OBJECT, "choices": [choice], "usage": self._usage()}

    async def chunks(self, with_usage: bool) -> AsyncIterator[list[Json]]:
        """In groups that are ready together."""
        heading = self._heading | {"object": self.CHUNK} | ({"usage": None} if with_usage else {})
        opening = self._opening()
        async for batch in self.job.queue.batches(streams=True):
            deltas, opening = [*opening, *map(self._delta, _joined(batch))], []
            yield [heading | {"choices": [_choice(delta)]} for delta in deltas]
        choices = [*map(_choice, opening), _choice(self._delta(None), self._finish_reason())]
        usage = [heading | {"choices": [], "usage": self._usage()}] if with_usage else []
        yield [heading | {"choices": [choice]} for choice in choices] + usage

    def _message(self, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _opening(self) -> list[Json]:
        return []

    def _delta(self, piece: Piece | None) -> Json:
        return {"text": piece.text if piece else ""}

    def _finish_reason(self) -> str:
        return "length" if self.job.ran_out else "tool_calls" if self.calls else "stop"

    def _usage(self) -> Json:
        read, written = len(self.job.prompt.tokens), len(self.job.tokens)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class ChatReply(CompletionReply):
    PREFIX, OBJECT, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _message(self, pieces: list[Piece]) -> Json:
        message: Json = {"role": "assistant", "content": None if any(kind == "name" for kind, _ in pieces) else ""}
        for kind, text in pieces:
            if kind == "name":
                message.setdefault("tool_calls", []).append(self._new_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[kind] = (message.get(kind) or "") + text
        return {"message": message}

    def _opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _delta(self, piece: Piece | None) -> Json:
        if piece is None:
            return {"delta": {}}
        if piece.kind in ("name", "arguments"):
            call = self._new_call(piece.text) if piece.kind == "name" else {"function": {"arguments": piece.text}}
            return {"delta": {"tool_calls": [call | {"index": self.calls - 1}]}}
        return {"delta": {piece.kind: piece.text}}

    def _new_call(self, name: str) -> Json:
        self.calls += 1
        # Mistral's chat templates take back only ids of nine letters and digits.
        code = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return {"id": code, "type": "function", "function": {"name": name, "arguments": ""}}


def _choice(fields: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    """Two names never meet, since each call has arguments."""
    for kind, run in itertools.groupby(pieces, lambda piece: piece.kind):
        yield Piece(kind, "".join(piece.text for piece in run))
