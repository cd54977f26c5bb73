"""The scheduler as the server needs it: it switches among the served names, and keeps clients apart."""

from collections.abc import Hashable
from typing import cast

from selfspec.model import runtime_of
from selfspec.runtime.prefix_cache import Scope
from selfspec.runtime.scheduler import MAX_RUNNING, Scheduler
from selfspec.runtime.task import Stopped, Task
from selfspec.server.answers import Answer
from selfspec.server.errors import ApiError
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import EncodedPrompt, Sharing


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
        self._last: tuple[EncodedPrompt, Scope] | None = None

    def submit(self, task: Task) -> None:
        try:
            super().submit(task)
        except Stopped:
            raise ApiError.shutting_down() from None

    def activate(self, variant: Hashable) -> None:
        self.models.activate(cast(Served, variant))

    def start(self, task: Task) -> None:
        """The `n` answers to one prompt share a scope, and so its prefill."""
        answer = cast(Answer, task)
        if not (self._last and self._last[0] is answer.prompt):
            scope = self.sharing.scope(answer.served.name, answer.client, answer.prompt)
            self._last = (answer.prompt, scope)
        answer.scope = self._last[1]
        super().start(answer)

    def finish(self, task: Task) -> None:
        answer = cast(Answer, task)
        answer.flush()
        messages = answer.prompt.digest_with(answer.pieces)
        self.sharing.record(cast(Scope, answer.scope), answer.ids, answer.tokens, answer.ends, messages)
        super().finish(answer)
