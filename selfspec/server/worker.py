"""The scheduler as the server needs it: it switches among the served names, and keeps clients apart."""

from collections.abc import Hashable
from typing import cast

from selfspec.model import runtime_of
from selfspec.runtime.prefix_cache import Scope
from selfspec.runtime.scheduler import MAX_RUNNING, Scheduler
from selfspec.runtime.task import Stopped, Task
from selfspec.server.errors import ApiError
from selfspec.server.jobs import Job
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Prompt, Sharing


class Worker(Scheduler):
    def __init__(
        self,
        models: ServedModels,
        sharing: Sharing,
        max_running: int = MAX_RUNNING,
        memory: int | None = None,
    ) -> None:
        super().__init__(runtime_of(models.model), max_running, memory)
        self.models = models
        self.sharing = sharing
        self._last: tuple[Prompt, Scope] | None = None

    def submit(self, task: Task) -> None:
        try:
            super().submit(task)
        except Stopped:
            raise ApiError.shutting_down() from None

    def activate(self, variant: Hashable) -> None:
        self.models.activate(cast(Served, variant))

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
        messages = job.transcript.with_reply(job.pieces) if job.transcript else None
        self.sharing.record(cast(Scope, job.scope), job.ids, job.tokens, job.ends, messages)
        super().finish(job)
