"""Answers many tasks at once. Each has a sequence of its own, and they join and leave between rounds.

Those that are decoding share their rounds, as crowds. On the CPU kernel a piece of a prompt rides along.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch

from selfspec.decoding.cache import FINAL, GROWTH
from selfspec.errors import PromptTooLongError
from selfspec.runtime.admission import start_task
from selfspec.runtime.crowds import Crowds
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.seating import copied_lengths
from selfspec.runtime.sequence import Sequence
from selfspec.runtime.task import Cancelled, Stopped, Task, score

logger = logging.getLogger(__name__)

MAX_RUNNING = 16
# Tokens of a prompt between two rounds: in the CPU kernel's rounds, otherwise on a CPU, and on a GPU.
SHARED_PIECE = 32
LONE_PIECE = 96
GPU_PIECE = 512
LONG_PROMPT = 1024  # tokens that are left to prefill
ROUNDS_BESIDE = 4  # follow each piece of a long prompt
SCORED = 64  # tokens of a prompt whose logits are held at once
TURN = 0.2  # seconds for which one variant runs while others wait, since a switch takes some milliseconds
LONGEST_WAIT = 0.2  # seconds
NO_VARIANT = object()

Result = TypeVar("Result")


class Scheduler:
    """One thread calls `run` or `step`. Any thread may call the other methods."""

    def __init__(self, runtime: Runtime, max_running: int = MAX_RUNNING, memory: int | None = None) -> None:
        """`memory` becomes the budget of all the model's caches, in bytes. By default it is half of what is free."""
        self.runtime = runtime
        self.max_running = max_running
        runtime.set_cache_budget(memory)
        self._cache_size = runtime.caches.cache_size(runtime.backend, runtime.default_taps)
        self._waiting: deque[Task] = deque()
        self._running: list[Task] = []  # oldest first
        self._sequences: dict[Task, Sequence] = {}  # of the running tasks, and of those that are paused
        self._crowds = Crowds(runtime.notice)
        self._actions: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._is_stopped = False
        self._variant: Hashable = NO_VARIANT
        self._turns: deque[Hashable] = deque()  # the variants that run, the present one first
        self._turn_ends = 0.0
        self._pieces = 0
        self._rounds_owed = 0

    @property
    def memory(self) -> int:
        return self.runtime.caches.budget

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, task: Task) -> None:
        with self._changed:
            if self._is_stopped:
                raise Stopped
            task.submitted = time.perf_counter()
            self._waiting.append(task)
            self._changed.notify()

    def abandon(self, task: Task) -> None:
        """Its work ends with the token or the piece that is under way. Once it is done, this does no harm."""
        with self._changed:
            if task in self._waiting:
                self._waiting.remove(task)
                self._sequences.pop(task, None)
        if task.submitted is not None:
            task.end(Cancelled())

    def alone(self, action: Callable[[], Result]) -> Future[Result]:
        """Runs `action`, which may change the model, once the tasks that have started are done. The others wait."""
        future: Future[Result] = Future()
        with self._changed:
            if self._is_stopped:
                raise Stopped
            self._actions.append((action, future))
            self._changed.notify()
        return future

    def stop(self) -> None:
        with self._changed:
            tasks = [*self._running, *self._waiting]
            actions = self._actions
            self._is_stopped = True
            self._waiting = deque()
            self._actions = deque()
            self._changed.notify()
        for task in tasks:
            task.end(Stopped())
        for _, future in actions:
            future.cancel()

    def run(self) -> None:
        """Runs until `stop`. Call it on the thread that loaded the model: another would start a second OpenMP team."""
        try:
            while self._wait_for_work():
                self.step()
        finally:
            self.stop()
            for task in [*self._running, *self._sequences]:
                self._leave(task)

    def step(self) -> None:
        """Lets tasks leave and join, prefills a piece of one prompt, and runs a round for those that are decoding."""
        with self.runtime.lock, torch.no_grad():
            self._retire()
            self._act()
            self._pause_youngest()
            self._admit()
            tasks = self._take_turn()
            rider = self._prefill_some(tasks)
            self._decode([task for task in tasks if task in self._running], rider)
            self._retire()

    def activate(self, variant: Hashable) -> None:
        """A subclass makes the model answer as that variant."""

    def start(self, task: Task) -> None:
        """The task leaves the queue. A subclass may extend this."""
        task.on_start()

    def finish(self, task: Task) -> None:
        """The task's answer is complete. A subclass may extend this."""
        task.end()

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not (self._waiting or self._running or self._actions or self._is_stopped):
                # A signal that comes just before a wait, or to another thread, is handled only when the wait ends.
                self._changed.wait(LONGEST_WAIT)
            return not self._is_stopped

    @contextmanager
    def _failing_alone(self, task: Task) -> Iterator[None]:
        try:
            with self.runtime.surviving_exhaustion():
                try:
                    yield
                except Exception:
                    with _logging_failure():
                        self._leave(task)  # first, so that its cache can be freed
                    raise
        except Exception as error:
            with _logging_failure():
                task.end(error)

    def _leave(self, task: Task) -> None:
        with self._changed:
            if task in self._running:
                self._running.remove(task)
            sequence = self._sequences.pop(task, None)
        if sequence:
            sequence.close()

    def _complete(self, task: Task) -> None:
        self._leave(task)
        self.finish(task)

    def _retire(self) -> None:
        for task in self._running[:]:
            with self._failing_alone(task):
                if task.ended is not None:
                    self._leave(task)
                elif self._sequences[task].is_done:
                    self._switch(task.variant)
                    self._sequences[task].finish()
                    self._complete(task)

    def _act(self) -> None:
        while True:
            with self._changed:
                if not self._actions or self._running or (self._waiting and self._waiting[0].started):
                    return
                action, future = self._actions.popleft()
            self._variant = NO_VARIANT
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

    def _size(self, tasks: list[Task], ahead: int = 0) -> int:
        """Returns the bytes of their caches, after `ahead` more tokens each."""
        lengths = [task.length + min(ahead, task.room) for task in tasks]
        return self._cache_size.of(lengths + copied_lengths(self.runtime.backend, lengths))

    def _pause_youngest(self) -> None:
        """Pauses answers that have outgrown the budget. The oldest always goes on, so that none starves."""
        for task in reversed(self._running[1:]):
            if self._size(self._running) <= self.memory:
                return
            sequence = self._sequences[task]
            if task.tokens and sequence.backend.parts.limits_prompt_steps:
                continue  # its answer so far would get other states when it is prefilled
            with self._changed:
                self._running.remove(task)
                self._waiting.appendleft(task)
            with _logging_failure():
                sequence.close()

    def _admit(self) -> None:
        """Admits in the order of arrival. One that does not fit keeps those behind it waiting, or it might starve."""
        while task := self._next_that_fits():
            with self._failing_alone(task):
                self._switch(task.variant)
                if task.started is None:
                    self._begin(task)
                else:
                    self.runtime.follow_model()  # another variant may have been prepared during its pause
                    self._sequences[task].open(has_company=len(self._running) > 1)

    def _begin(self, task: Task) -> None:
        task.started = time.perf_counter()
        self._check_size(task)
        self.start(task)
        sequence = start_task(self.runtime, task)
        if sequence:
            self._sequences[task] = sequence
            sequence.open(has_company=len(self._running) > 1)
        else:
            self._complete(task)

    def _next_that_fits(self) -> Task | None:
        with self._changed:
            if not self._waiting or (self._actions and self._waiting[0].started is None):
                return None
            tasks = [*self._running, self._waiting[0]]
            if self._running and (len(tasks) > self.max_running or self._size(tasks, GROWTH) > self.memory):
                return None
            self._running.append(self._waiting.popleft())
            return tasks[-1]

    def _check_size(self, task: Task) -> None:
        """A prompt that is too large for the budget runs alone, as long as the machine can hold it."""
        size = self._size([task])
        if size <= self.memory:
            return
        available = self.runtime.caches.available()
        if size > available:
            raise PromptTooLongError(
                f"The prompt is too long: its cache takes {size / 1e6:.0f} MB, and {available / 1e6:.0f} MB are free. "
                "Shorten it."
            )

    def _switch(self, variant: Hashable) -> None:
        if variant != self._variant:
            self._variant = NO_VARIANT  # in case it fails half way
            self.activate(variant)
            self._variant = variant

    def _take_turn(self) -> list[Task]:
        """Returns the tasks of the variant whose turn it is. A pass has one set of weights."""
        present = dict.fromkeys(task.variant for task in self._running)
        goes_on = bool(self._turns) and self._turns[0] in present
        self._turns = deque(variant for variant in dict.fromkeys([*self._turns, *present]) if variant in present)
        if not goes_on or time.perf_counter() > self._turn_ends:
            if goes_on:
                self._turns.rotate(-1)
            self._turn_ends = time.perf_counter() + TURN
        tasks = [task for task in self._running if task.variant == self._turns[0]]
        for task in tasks:
            with self._failing_alone(task):
                self._switch(task.variant)
        return [task for task in tasks if task in self._running]

    def _prefill_some(self, tasks: list[Task]) -> Task | None:
        """Where no piece can ride along, each short prompt adds one. Rounds then start with a fuller crowd."""
        if self.runtime.backend.traits.reads_rows_apart:
            return self._prefill(tasks)
        sequences = (self._sequences[task] for task in tasks)
        short = sum(not sequence.is_decoding and sequence.left <= LONG_PROMPT for sequence in sequences)
        for _ in range(max(1, short)):
            self._prefill([task for task in tasks if task in self._running])
        return None

    def _prefill(self, tasks: list[Task]) -> Task | None:
        """Prefills a piece of one prompt, or returns the task whose piece should join this step's round.

        The shortest prompt and the oldest take turns, so that neither waits for the other's end.
        """
        left = {task: self._sequences[task].left for task in tasks if not self._sequences[task].is_decoding}
        if not left:
            return None
        task = next(iter(left)) if self._pieces % 2 else min(left, key=left.__getitem__)
        sequence = self._sequences[task]
        others_decode = len(left) < len(tasks)
        if self._rounds_owed and others_decode and left[task] > LONG_PROMPT:
            self._rounds_owed -= 1
            return None
        self._pieces += 1
        self._rounds_owed = ROUNDS_BESIDE - 1
        with self._failing_alone(task):
            sequence.load()  # another task may meanwhile have prefilled the same
            if others_decode and sequence.left and sequence.can_ride:
                return task
            self._read_prompt(task, sequence)
        return None

    def _read_prompt(self, task: Task, sequence: Sequence) -> None:
        """Does a piece of the work that ends with the task's first token."""
        if sequence.left:
            sequence.advance(self._piece())
        if sequence.left:
            return
        if task.lacks_prompt_logprobs:
            _score_prompt(task, sequence)
        elif task.room == 0:
            self._complete(task)
        else:
            sequence.advance()

    def _piece(self) -> int:
        if not self.runtime.backend.traits.pays_per_token:
            return GPU_PIECE
        is_awaited = any(task.tokens for task in self._running)
        return SHARED_PIECE if is_awaited and self.runtime.backend.traits.reads_rows_apart else LONE_PIECE

    def _decode(self, tasks: list[Task], rider: Task | None) -> None:
        """Runs a round for those that have had their first token."""
        owners = {self._sequences[task]: task for task in tasks}
        decoding = [sequence for sequence in owners if sequence.is_decoding and not sequence.is_done]

        def guard(sequence: Sequence) -> AbstractContextManager[None]:
            return self._failing_alone(owners[sequence])

        if not rider:
            self._crowds.advance(decoding, guard)
            return
        prompt = self._sequences[rider]
        piece = prompt.next_piece(self._piece())
        has_ridden = self._crowds.advance(decoding, guard, piece)
        with self._failing_alone(rider):
            if has_ridden:
                prompt.follow_ride(piece)
            else:
                prompt.advance(self._piece())


def _score_prompt(task: Task, sequence: Sequence) -> None:
    """Scores the next few tokens of a prompt that the cache holds."""
    start = len(task.prompt_logprobs)
    tokens = task.ids[start + 1 : start + 1 + SCORED]
    end = start + len(tokens)
    with sequence.backend.autograd_off():
        sequence.backend.finish([task.ids[:end]], [start], sequence.cache)
        states = sequence.cache.read_state(FINAL, torch.arange(start, end)[None])
        task.prompt_logprobs += score(sequence.backend.logits(states)[0], tokens, task.logprobs or 0)


@contextmanager
def _logging_failure() -> Iterator[None]:
    """Surrounds the cleaning up after one task, which must not end the others."""
    try:
        yield
    except Exception as error:
        logger.error("Cleaning up after a request failed: %r", error)
