"""The scheduler as the server needs it: it switches among the served names, and keeps clients apart."""

from collections.abc import Callable, Hashable
from typing import cast

from selfspec.generation.prefix_cache import Scope
from selfspec.generation.scheduler import MAX_RUNNING, Scheduler
from selfspec.generation.task import Stopped, Task
from selfspec.model import runtime_of
from selfspec.server.jobs import Job as Job
from selfspec.server.jobs import PieceQueue as PieceQueue
from selfspec.server.jobs import shutting_down
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Prompt, Sharing


class Worker(Scheduler):
    def __init__(
        self,
        models: ServedModels,
        sharing: Sharing,
        log: Callable[[str], object] = lambda line: None,
        max_running: int = MAX_RUNNING,
        memory: int | None = None,
    ) -> None:
        super().__init__(runtime_of(models.model), max_running, memory)
        self.models, self.sharing, self.log = models, sharing, log
        self._last: tuple[Prompt, Scope] | None = None

    def submit(self, task: Task) -> None:
        try:
            super().submit(task)
        except Stopped:
            raise shutting_down() from None

    def activate(self, variant: Hashable) -> None:
        self.models.activate(served := cast(Served, variant))
        self.runtime.draft_with(getattr(served, "head", None))

    def start(self, task: Task) -> None:
        """The choices of one request have the very same prompt. They share a scope, and so its prefill."""
        job = cast(Job, task)
        if not (self._last and self._last[0] is job.prompt):
            self._last = job.prompt, self.sharing.scope(job.served.name, job.client, job.prompt)
        job.scope = self._last[1]
        super().start(job)

    def finish(self, task: Task) -> None:
        job = cast(Job, task)
        job.flush()
        answer = job.tokens[:-1] if job.has_ended and len(job.tokens) > 1 else job.tokens
        messages = job.transcript.with_reply(job.pieces) if job.transcript else None
        self.sharing.record(cast(Scope, job.scope), job.prompt.tokens + answer, messages)
        self.log(f"{job.served.name}: {len(job.ids)} tokens in, {len(job.tokens)} out, {job.drafted} of them drafted")
        super().finish(job)
