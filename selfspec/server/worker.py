"""Runs jobs one at a time, in the order of their arrival, and hands their pieces to the event loop."""

import asyncio
import logging
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import MaxTimeCriteria

from selfspec.engine.text import Source
from selfspec.server.errors import ApiError
from selfspec.server.prompts import Transcript
from selfspec.server.reading import Piece, Reader
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Client, Prompt, Sharing

logger = logging.getLogger(__name__)

PAUSE = 0.05  # seconds between a stream's writes, since each takes a core from the model for a moment


class PieceQueue:
    """From the worker to the event loop. It wakes the loop only at the end, or if that waits for a piece."""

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


class HungUp(Exception):
    """Ends `generate` from within its streamer."""


@dataclass(eq=False)
class Job:
    """One request's generation, and its streamer."""

    served: Served
    client: Client
    prompt: Prompt
    transcript: Transcript | None  # of a chat
    arguments: dict[str, Any]  # of `generate`
    seed: int | None
    reader: Reader
    queue: PieceQueue
    is_abandoned: bool = False
    tokens: list[int] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    drafted: int = 0  # of `tokens`
    # A stock criterion, tripped by hand. One of our own would cost a call its lookahead at the sampling noise on any
    # device, and its matching on a GPU.
    early_stop: MaxTimeCriteria = field(default_factory=lambda: MaxTimeCriteria(math.inf))
    _has_prompt: bool = False

    @property
    def has_ended(self) -> bool:
        return self.tokens[-1] in (self.arguments["eos_token_id"] or ())

    @property
    def ran_out(self) -> bool:
        return not (self.reader.is_cut or self.has_ended) and len(self.tokens) == self.arguments["max_new_tokens"]

    def note_source(self, source: Source) -> None:
        self.drafted += source is not Source.MODEL and not self.reader.is_cut

    def put(self, tokens: Tensor) -> None:
        if self.is_abandoned:
            raise HungUp
        if self._has_prompt:
            for token in tokens.flatten().tolist():
                self._add(token)
        self._has_prompt = True

    def end(self) -> None:
        """`generate` calls this after a failure too, so the worker calls `flush` instead."""

    def flush(self) -> None:
        self._send(self.reader.end())

    def _add(self, token: int) -> None:
        if self.reader.is_cut:  # the criterion takes hold one token late
            return
        self.tokens.append(token)
        self._send(self.reader.add(token))
        if self.reader.is_cut:
            self.early_stop.max_time = -math.inf

    def _send(self, pieces: list[Piece]) -> None:
        self.pieces += pieces
        self.queue.put(pieces)


class Worker:
    def __init__(self, models: ServedModels, sharing: Sharing, log: Callable[[str], object]) -> None:
        self.models, self.sharing, self.log = models, sharing, log
        self.jobs: deque[Job] = deque()  # that wait
        self._running: Job | None = None
        self._changed, self._is_stopped = threading.Condition(), False

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_stopped:
                raise _shutting_down()
            self.jobs.append(job)
            self._changed.notify()

    def abandon(self, job: Job) -> None:
        """Harmless once the job is done."""
        with self._changed:
            job.is_abandoned = True
            if job in self.jobs:
                self.jobs.remove(job)

    def stop(self) -> None:
        with self._changed:
            for job in filter(None, [self._running, *self.jobs]):
                self.abandon(job)
                job.queue.close(_shutting_down())
            self._running, self._is_stopped = None, True
            self._changed.notify()

    def run(self) -> None:
        """Until `stop`. Call it on the thread that loaded the model: another would start a second OpenMP team."""
        while job := self._next():
            start = time.perf_counter()
            outcome = self._try(job)
            counts = f"{len(job.prompt.tokens)} tokens in, {len(job.tokens)} out, {job.drafted} of them drafted"
            self.log(f"{job.served.name}: {counts}, {time.perf_counter() - start:.2f} s{outcome}")

    def _next(self) -> Job | None:
        with self._changed:
            self._running = None
            self._changed.wait_for(lambda: self.jobs or self._is_stopped)
            self._running = self.jobs.popleft() if self.jobs else None
            return self._running

    def _try(self, job: Job) -> str:
        try:
            self._generate(job)
        except HungUp:
            return ", abandoned"
        except ApiError as error:
            job.queue.close(error)
            return f", refused: {error}"
        except Exception as error:
            logger.error("A request failed. %s", traceback.format_exc())
            job.queue.close(ApiError.unexpected(error))
            return ", failed"
        job.queue.close()
        return ""

    def _generate(self, job: Job) -> None:
        model = self.models.model
        self.models.activate(job.served)
        if job.arguments["do_sample"]:  # a request with no seed must not follow from the last one's
            torch.seed() if job.seed is None else torch.manual_seed(job.seed)
        ids = torch.tensor([job.prompt.tokens], device=model.device)
        with (scope := self.sharing.scope(job.served.name, job.client, job.prompt)).applied():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                streamer=job,
                stopping_criteria=[job.early_stop] if job.reader.may_be_cut else [],
                **job.arguments,
            )
        job.flush()
        answer = job.tokens[:-1] if job.has_ended and len(job.tokens) > 1 else job.tokens
        messages = job.transcript.with_reply(job.pieces) if job.transcript else None
        self.sharing.record(scope, job.prompt.tokens + answer, messages)


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down. Send the request again later.", status=503)
