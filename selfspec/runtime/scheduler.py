"""Answers many tasks at once. They join and leave between rounds, and each has its own text, cache and drafter.

The CPU kernel verifies all their drafts in one pass, and gives each token the bits that it would get alone. On other
backends they take turns, a round each.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from selfspec.decoding.cache import GROWTH
from selfspec.errors import SelfSpecError
from selfspec.runtime.rows import Row
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.task import Cancelled, Stopped, Task
from selfspec.utils.machine import free_memory

logger = logging.getLogger(__name__)

MAX_RUNNING = 16
# Tokens of a prompt between two rounds: on a CPU while others run, on a CPU alone, and on a GPU.
SHARED_PIECE = 32
LONE_PIECE = 96
GPU_PIECE = 512
LONG_PROMPT, ROUNDS_BESIDE = 256, 4  # while more tokens than this are left, each piece is followed by so many rounds
TURN = 0.2  # seconds for which one variant runs while others wait, since a switch takes some milliseconds
NO_VARIANT = object()

Result = TypeVar("Result")


class Scheduler:
    """One thread calls `run` or `step`. Any thread may call the other methods."""

    def __init__(self, runtime: Runtime, max_running: int = MAX_RUNNING, memory: int | None = None) -> None:
        """`memory` is for the caches of the running tasks, in bytes. By default it is half of what is free."""
        self.runtime = runtime
        self.max_running = max_running
        self.memory = free_memory(runtime.backend.parts.device) // 2 if memory is None else memory
        self._cache_size = runtime.cache_size(runtime.default_taps)
        self._waiting: deque[Row] = deque()
        self._running: list[Row] = []  # oldest first
        self._actions: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._is_stopped = False
        self._variant: Hashable = NO_VARIANT
        self._turns: deque[Hashable] = deque()  # the variants that run, the present one first
        self._turn_ends = 0.0
        self._pieces = 0
        self._rounds_owed = 0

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
            self._waiting.append(Row(self.runtime, task))
            self._changed.notify()

    def abandon(self, task: Task) -> None:
        """Its work ends with the token or the piece that is under way. Harmless once it is done."""
        with self._changed:
            self._waiting = deque(row for row in self._waiting if row.task is not task)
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
            rows = [*self._running, *self._waiting]
            actions = self._actions
            self._is_stopped = True
            self._waiting = deque()
            self._actions = deque()
            self._changed.notify()
        for row in rows:
            row.task.end(Stopped())
        for _, future in actions:
            future.cancel()

    def run(self) -> None:
        """Until `stop`. Call it on the thread that loaded the model: another would start a second OpenMP team."""
        try:
            while self._wait_for_work():
                self.step()
        finally:
            self.stop()
            for row in self._running[:]:
                self._leave(row)

    def step(self) -> None:
        """Lets tasks leave and join, prefills a piece of one prompt, and runs a round for those that are decoding."""
        with self.runtime.lock, torch.no_grad():
            self._retire()
            self._act()
            self._pause_youngest()
            self._admit()
            rows = self._take_turn()
            self._prefill(rows)
            self._decode([row for row in rows if row in self._running and row.is_decoding and not row.is_done])
            self._retire()

    def activate(self, variant: Hashable) -> None:
        """For a subclass: makes the model answer as that variant."""

    def start(self, task: Task) -> None:
        """For a subclass: the task leaves the queue."""
        task.on_start()

    def finish(self, task: Task) -> None:
        """For a subclass: the task's answer is complete."""
        task.end()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._running or self._actions or self._is_stopped)
            return not self._is_stopped

    @contextmanager
    def _failing_alone(self, row: Row) -> Iterator[None]:
        try:
            with self.runtime.surviving_exhaustion():
                try:
                    yield
                except Exception:
                    with _logging_failure():
                        self._leave(row)  # first, so that its cache can be freed
                    raise
        except Exception as error:
            with _logging_failure():
                row.task.end(error)

    def _leave(self, row: Row) -> None:
        with self._changed:
            if row in self._running:
                self._running.remove(row)
        row.text = None  # which refers back to its row, and would wait for the garbage collector
        row.close()

    def _retire(self) -> None:
        for row in self._running[:]:
            with self._failing_alone(row):
                if row.task.ended is not None:
                    self._leave(row)
                elif row.is_done:
                    self._switch(row.task.variant)
                    row.finish()
                    self._leave(row)
                    self.finish(row.task)

    def _act(self) -> None:
        while True:
            with self._changed:
                if not self._actions or self._running or (self._waiting and self._waiting[0].task.started):
                    return
                action, future = self._actions.popleft()
            self._variant = NO_VARIANT
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

    def _size(self, rows: list[Row], ahead: int = 0) -> int:
        """The bytes of their caches, after `ahead` more tokens each."""
        return self._cache_size.of([row.length + min(ahead, row.room) for row in rows])

    def _pause_youngest(self) -> None:
        """Answers have outgrown the memory. The oldest always goes on, so that none starves."""
        for row in reversed([row for row in self._running[1:] if row.can_pause]):
            if self._size(self._running) <= self.memory:
                return
            with self._changed:
                self._running.remove(row)
                self._waiting.appendleft(row)
            with _logging_failure():
                row.close()

    def _admit(self) -> None:
        """In the order of arrival. One that does not fit keeps those behind it waiting too, or it might starve."""
        while row := self._next_that_fits():
            with self._failing_alone(row):
                self._switch(row.task.variant)
                if row.task.started is None:
                    row.task.started = time.perf_counter()
                    self._check_size(row)
                    self.start(row.task)
                    row.prepare()
                if row.text:
                    row.open()
                else:
                    row.generate_whole()
                    self._leave(row)
                    self.finish(row.task)
        prefixes = self.runtime.memory.prefixes
        if self._running and self._size(self._running) + prefixes.latest_size > self.memory:
            with _logging_failure():
                prefixes.release_latest()

    def _next_that_fits(self) -> Row | None:
        with self._changed:
            if not self._waiting or (self._actions and self._waiting[0].task.started is None):
                return None
            rows = [*self._running, self._waiting[0]]
            if self._running and (len(rows) > self.max_running or self._size(rows, GROWTH) > self.memory):
                return None
            self._running.append(self._waiting.popleft())
            return rows[-1]

    def _check_size(self, row: Row) -> None:
        """A prompt that is too large for the budget runs alone, as long as the machine can hold it."""
        if (size := self._size([row])) > self.memory:
            free = free_memory(self.runtime.backend.parts.device) + self.runtime.memory.prefixes.latest_size
            if size > free:
                raise SelfSpecError(
                    f"The prompt is too long: its cache takes {size / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free. "
                    "Shorten it."
                )

    def _switch(self, variant: Hashable) -> None:
        if variant != self._variant:
            self._variant = NO_VARIANT  # in case it fails half way
            self.activate(variant)
            self._variant = variant

    def _take_turn(self) -> list[Row]:
        """The rows of the variant whose turn it is. A pass has one set of weights."""
        present = dict.fromkeys(row.task.variant for row in self._running)
        first = self._turns[0] if self._turns else NO_VARIANT
        self._turns = deque(variant for variant in dict.fromkeys([*self._turns, *present]) if variant in present)
        if first not in present or time.perf_counter() > self._turn_ends:
            self._turns.rotate(-(first in present))
            self._turn_ends = time.perf_counter() + TURN
        rows = [row for row in self._running if row.task.variant == self._turns[0]]
        for row in rows:
            with self._failing_alone(row):
                self._switch(row.task.variant)
        return [row for row in rows if row in self._running]

    def _prefill(self, rows: list[Row]) -> None:
        """The shortest prompt and the oldest take turns, so that neither waits for the other's end."""
        prompts = [row for row in rows if not row.is_decoding]
        if not prompts:
            return
        row = prompts[0] if self._pieces % 2 else min(prompts, key=lambda row: row.run.left)
        if self._rounds_owed and len(prompts) < len(rows) and row.run.left > LONG_PROMPT:
            self._rounds_owed -= 1
            return
        self._pieces = self._pieces + 1
        self._rounds_owed = ROUNDS_BESIDE - 1
        on_cpu = self.runtime.backend.parts.device.type == "cpu"
        with self._failing_alone(row):
            row.prefill(GPU_PIECE if not on_cpu else SHARED_PIECE if len(self._running) > 1 else LONE_PIECE)

    def _decode(self, rows: list[Row]) -> None:
        if len(rows) > 1 and rows[0].run.backend.traits.same_bits_in_any_tree:
            self._decode_together(rows)
            return
        for row in rows:
            with self._failing_alone(row):
                row.begin_round(sharing=1)
                row.run.decoder.step()

    def _decode_together(self, rows: list[Row]) -> None:
        backend = rows[0].run.backend
        drafts = {}
        with backend.autograd_off():
            for row in rows:
                with self._failing_alone(row):
                    row.begin_round(sharing=len(rows))
                    drafts[row] = row.run.decoder.draft()[0]
            trees = {row: (draft.tree, row.run.cache, draft.nodes_done) for row, draft in drafts.items()}
            try:
                logits = dict(zip(trees, backend.verify_each(list(trees.values())), strict=True))
            except Exception:  # each tries again alone, so that only the one at fault fails
                logits = {}
                for row, tree in trees.items():
                    with self._failing_alone(row):
                        logits[row] = backend.verify(*tree)
        for row, own in logits.items():
            with self._failing_alone(row):
                row.run.decoder.accept(drafts[row], own, seconds=0)  # a shared pass says nothing of one tree's cost


@contextmanager
def _logging_failure() -> Iterator[None]:
    """Around the cleaning up after one task, which must not end the others."""
    try:
        yield
    except Exception as error:
        logger.error("Cleaning up after a request failed: %r", error)
