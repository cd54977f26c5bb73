"""The server's threads: HTTP runs in the background, and the caller's thread generates."""

import socket
import threading
from collections.abc import Callable

import uvicorn

from selfspec.server.app import Api
from selfspec.server.catalog import Catalog
from selfspec.server.preparing import context_length
from selfspec.server.worker import Worker

GRACE = 2  # seconds for the last responses to be read


class Server:
    def __init__(
        self,
        catalog: Catalog,
        *,
        max_queue: int,
        max_model_len: int | None = None,
        api_key: str | None = None,
        log: Callable[[str], object] = lambda line: None,
    ) -> None:
        self.worker = Worker(catalog, log)
        self.api = Api(self.worker, context_length(catalog, max_model_len), max_queue, api_key)

    def run(self, listener: socket.socket) -> None:
        """Until `stop` or an interrupt. Requests that are open then get a 503."""
        config = uvicorn.Config(
            self.api.app(), ws="none", lifespan="off", log_level="warning", timeout_graceful_shutdown=GRACE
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
