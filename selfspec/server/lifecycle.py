"""The server's threads, from its start to its end, and the loading of a changed LoRA in between."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial

import uvicorn

from selfspec.errors import first_line
from selfspec.model import runtime_of
from selfspec.runtime.scheduler import MAX_RUNNING
from selfspec.runtime.task import Stopped
from selfspec.server.access import Access
from selfspec.server.app import Api
from selfspec.server.monitoring import Monitor, RequestRecord
from selfspec.server.preparing import Preparer, context_length
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Sharing
from selfspec.server.transport import Connection
from selfspec.server.worker import Worker

GRACE = 2  # seconds for the last responses to be read
POLL = 0.02  # seconds between looks at the open requests, while they drain


class Server:
    """HTTP runs in the background, and the caller's thread generates."""

    def __init__(
        self,
        models: ServedModels,
        access: Access | None = None,
        *,
        max_queue: int,
        max_running: int = MAX_RUNNING,
        memory: int | None = None,
        max_model_len: int | None = None,
        trusts_clients: bool = False,
        log: Callable[[str], object] = lambda line: None,
    ) -> None:
        keeps_nothing = runtime_of(models.model).remember is False  # then there is nothing to keep apart, or to record
        self.models = models
        sharing = Sharing(trusts_clients or keeps_nothing)
        self.worker = Worker(models, sharing, max_running=max_running, memory=memory)
        self.monitor = Monitor(self.worker, log)
        context = context_length(models, max_model_len)
        self.api = Api(self.worker, access or Access(), self.monitor, context, max_running + max_queue)
        self._reloading = threading.Lock()
        # Replaced LoRAs, each with the requests that may still use it.
        self._retired: dict[Served, set[RequestRecord]] = {}

    def run(self, listener: socket.socket) -> None:
        """Serves until `stop` or an interrupt. Requests that are open then get a 503."""
        config = uvicorn.Config(
            self.api.app(),
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_graceful_shutdown=GRACE,
            proxy_headers=False,  # or a header could claim another client's address
        )
        http = uvicorn.Server(config)

        def answer() -> None:
            try:
                http.run([listener])
            finally:
                self.stop()

        thread = threading.Thread(target=answer, name="selfspec-http", daemon=True)
        thread.start()
        try:
            self.worker.run()
        finally:
            self.stop()
            http.should_exit = True
            thread.join()
            self.api.close()

    def stop(self) -> None:
        self.worker.stop()

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and stops once the open ones are done or the time is up. A second call stops now."""
        if self.api.is_draining:
            seconds = 0
        deadline = time.monotonic() + seconds
        self.api.is_draining = True
        if count := self.api.open_requests:
            self.monitor.log(f"Stopping within {deadline - time.monotonic():.0f} s. Requests still open: {count}.")
        while self.api.open_requests and time.monotonic() < deadline:
            time.sleep(POLL)
        self.stop()

    def reload(self) -> None:
        """Loads each LoRA whose files have changed. A request keeps the version that was current when it came."""
        with self._reloading, suppress(Stopped, CancelledError):
            changed = [served for served in self.models.served.values() if served.has_changed]
            if changed:
                self.worker.alone(partial(self._reload, changed)).result()
            else:
                self.monitor.log("No LoRA's folder has changed.")

    def _reload(self, changed: list[Served]) -> None:
        for old in changed:
            self.monitor.log(self._replace(old))
        for old, requests in list(self._retired.items()):
            if not requests & self.monitor.open:
                self.models.unload(old.lora)
                del self._retired[old]

    def _replace(self, old: Served) -> str:
        new = None
        try:
            new = self.models.load_again(old)
            preparer = Preparer(self.models, new, self.api.context)
            description = self.models.describe(new)
        except Exception as error:  # whatever is wrong with the files, the server goes on
            if new:
                self.models.unload(new.lora)
            return f"{old.name} stays as it was, since its new version cannot be loaded: {first_line(error)}"
        self.api.preparers[new.name] = preparer
        self.models.put(new)
        self._retired[old] = self.monitor.open.copy()
        return f"Loaded {new.name} again. {description}"
