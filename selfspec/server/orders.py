"""A request that has passed its checks, and its answers: one for each of its prompts, `n` times over."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer
from selfspec.server.worker import Worker

AT_ONCE = 4  # of one request's answers, so that a long list of prompts keeps no other client waiting
Update = tuple[Answer, list[Piece] | None]


class Order:
    """It hands a request's answers to the worker, a few at a time, and follows them."""

    def __init__(
        self,
        model: str,
        prompt_tokens: int,
        count: int,
        answers: Iterator[Answer],
        worker: Worker,
        off_loop: Callable[..., Awaitable[Answer]],
    ) -> None:
        """`answers` makes each of its `count` answers on demand, since grammars and penalties take memory.

        `off_loop(function, *arguments)` runs a function on the thread that compiles grammars.
        """
        self.model = model
        self.prompt_tokens = prompt_tokens
        self.count = count
        self.begun: list[Answer] = []
        self._answers = answers
        self._unbegun = count
        self._worker = worker
        self._off_loop = off_loop
        self._followers: list[asyncio.Task[None]] = []

    @property
    def written_tokens(self) -> int:
        return sum(len(answer.tokens) for answer in self.begun)

    async def begin(self) -> Answer | None:
        """Submits the next answer. The first must be begun before the response is, as its grammar may be refused."""
        if not self._unbegun:
            return None
        self._unbegun -= 1
        answer = await self._off_loop(next, self._answers, None)
        if answer is None:  # making an earlier one has failed
            return None
        self.begun.append(answer)
        self._worker.submit(answer)
        return answer

    async def updates(self, streams: bool) -> AsyncIterator[Update]:
        """Yields each answer with its pieces as they come, and with None at its end."""
        updates: asyncio.Queue[Update | Exception] = asyncio.Queue()

        async def follow(first: Answer | None = None) -> None:
            try:
                answer = first or await self.begin()
                while answer:
                    async for pieces in answer.batches(streams):
                        updates.put_nowait((answer, pieces))
                    answer.arguments["logits_processor"].clear()
                    updates.put_nowait((answer, None))
                    answer = await self.begin()
            except Exception as error:
                updates.put_nowait(error)

        self._followers = [asyncio.create_task(follow(self.begun[0]))]
        self._followers += [asyncio.create_task(follow()) for _ in range(1, min(self.count, AT_ONCE))]
        unfinished = self.count
        while unfinished:
            update = await updates.get()
            if isinstance(update, Exception):
                raise update
            _, pieces = update
            if pieces is None:
                unfinished -= 1
            yield update

    def abandon(self) -> None:
        """Ends the answers that are under way, and begins no more. It is harmless once all are done."""
        self._unbegun = 0
        for answer in self.begun:
            self._worker.abandon(answer)
        for follower in self._followers:
            follower.cancel()
