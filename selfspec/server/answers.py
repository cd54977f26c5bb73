"""The answers to one request: one for each of its prompts, `n` times over."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from selfspec.chat.reading import Piece
from selfspec.runtime.task import Logprob
from selfspec.server.jobs import Job, PieceQueue
from selfspec.server.logprobs import Speller
from selfspec.server.worker import Worker

AT_ONCE = 4  # of one request's answers, so that a long list of prompts keeps no other client waiting


@dataclass(eq=False)
class Answer:
    index: int
    job: Job
    echo: str | None = None  # the prompt's text, until it has been sent
    speller: Speller | None = None  # if logprobs are wanted
    calls: int = 0  # that have been sent
    _scored: int = 0

    @property
    def finish_reason(self) -> str:
        has_calls = any(piece.kind == "name" for piece in self.job.pieces)
        return "length" if self.job.ran_out else "tool_calls" if has_calls else "stop"

    def new_logprobs(self) -> list[Logprob]:
        scores = self.job.token_logprobs[self._scored :]
        self._scored += len(scores)
        return scores


@dataclass(frozen=True)
class Order:
    """A request that has passed every check. An answer's grammar and penalties take memory, so each is made late."""

    model: str
    count: int  # of answers
    prompt_tokens: int
    make: Callable[[int, PieceQueue], Answer]


class Answers:
    def __init__(self, order: Order, worker: Worker, off_loop: Callable[..., Awaitable[Answer]]) -> None:
        """`off_loop(function, *arguments)` runs a function on the thread that compiles grammars."""
        self.order = order
        self.worker = worker
        self.off_loop = off_loop
        self.begun: list[Answer] = []
        self._indexes = iter(range(order.count))
        self._followers: list[asyncio.Task[None]] = []

    @property
    def written_tokens(self) -> int:
        return sum(len(answer.job.tokens) for answer in self.begun)

    async def begin(self) -> Answer | None:
        """Submits the next one. The first must be begun before the response is, since its grammar may be refused."""
        if (index := next(self._indexes, None)) is None:
            return None
        answer = await self.off_loop(self.order.make, index, PieceQueue(asyncio.get_running_loop()))
        self.begun.append(answer)
        self.worker.submit(answer.job)
        return answer

    async def updates(self, streams: bool) -> AsyncIterator[tuple[Answer, list[Piece] | None]]:
        """Each answer's pieces as they come, and None at its end."""
        updates: asyncio.Queue[tuple[Answer, list[Piece] | None] | Exception] = asyncio.Queue()

        async def follow(answer: Answer | None) -> None:
            try:
                while answer := answer or await self.begin():
                    async for pieces in answer.job.queue.batches(streams):
                        updates.put_nowait((answer, pieces))
                    answer.job.arguments["logits_processor"].clear()
                    updates.put_nowait((answer, None))
                    answer = None
            except Exception as error:
                updates.put_nowait(error)

        firsts = [self.begun[0], *[None] * (min(self.order.count, AT_ONCE) - 1)]
        self._followers = [asyncio.create_task(follow(first)) for first in firsts]
        left = self.order.count
        while left:
            if isinstance(update := await updates.get(), Exception):
                raise update
            left -= update[1] is None
            yield update

    def abandon(self) -> None:
        """Harmless once all are done."""
        self._indexes = iter(())
        for answer in self.begun:
            self.worker.abandon(answer.job)
        for follower in self._followers:
            follower.cancel()
