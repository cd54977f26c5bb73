"""The routes, and the server that runs them."""

import asyncio
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from selfspec.model import runtime_of
from selfspec.server.bodies import Body, ChatBody, CompletionBody, read_body
from selfspec.server.errors import ApiError
from selfspec.server.grammars import STACK_BYTES
from selfspec.server.preparing import Preparer, context_length
from selfspec.server.replies import ChatReply, CompletionReply
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Client, Sharing
from selfspec.server.transport import EventStream, UntilHangUp, Uploads, check_key, error_response, json_response
from selfspec.server.worker import Job, PieceQueue, Worker

GRACE = 2  # seconds for the last responses to be read


class Server:
    """HTTP runs in the background, and the caller's thread generates."""

    def __init__(
        self,
        models: ServedModels,
        *,
        max_queue: int,
        max_model_len: int | None = None,
        api_key: str | None = None,
        trusts_clients: bool = False,
        log: Callable[[str], object] = lambda line: None,
    ) -> None:
        keeps_nothing = runtime_of(models.model).remember is False  # then there is nothing to keep apart, or to record
        self.worker = Worker(models, Sharing(trusts_clients or keeps_nothing), log)
        self.api = Api(self.worker, context_length(models, max_model_len), max_queue, api_key)

    def run(self, listener: socket.socket) -> None:
        """Until `stop` or an interrupt. Requests that are open then get a 503."""
        config = uvicorn.Config(
            self.api.app(),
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


class Api:
    def __init__(self, worker: Worker, context: int, max_queue: int, key: str | None) -> None:
        self.worker, self.models, self.uploads = worker, worker.models, Uploads()
        self.context, self.max_queue, self.key = context, max_queue, key
        self.open_requests = 0
        self._preparers = {served: Preparer(self.models, served, context) for served in self.models.served.values()}
        self._preparing = _one_thread(STACK_BYTES)  # tokenising and compiling a schema would stall every stream
        self._started = int(time.time())

    def app(self) -> FastAPI:
        router = APIRouter(prefix="/v1", dependencies=[Depends(self._authorize)])
        router.get("/models")(self.list_models)
        router.get("/models/{name:path}")(self.show_model)
        router.post("/chat/completions")(self.chat)
        router.post("/completions")(self.complete)
        app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
        app.include_router(router)
        app.get("/health")(self.health)
        return app

    def close(self) -> None:
        self._preparing.shutdown(wait=False, cancel_futures=True)

    async def health(self) -> Response:
        return json_response({"status": "ok", "requests": self.open_requests})

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self.models.served.values()))})

    async def show_model(self, name: str) -> Response:
        return json_response(self._card(self.models.find(name)))

    async def chat(self, request: Request) -> Response:
        raw = await self.uploads.receive(request)
        return UntilHangUp(lambda: self._answer(ChatBody, ChatReply, request, raw))

    async def complete(self, request: Request) -> Response:
        raw = await self.uploads.receive(request)
        return UntilHangUp(lambda: self._answer(CompletionBody, CompletionReply, request, raw))

    async def _authorize(self, request: Request) -> None:
        if self.key is not None:
            check_key(request, self.key)

    def _card(self, served: Served) -> dict[str, Any]:
        card = {"id": served.name, "object": "model", "created": self._started, "owned_by": "selfspec"}
        return card | {"max_model_len": self.context}

    @asynccontextmanager
    async def _answer(
        self, kind: type[Body], reply: type[CompletionReply], request: Request, raw: bytes
    ) -> AsyncIterator[Response]:
        """Holds a place in the queue until the response is sent, or the client is gone."""
        if self.open_requests > self.max_queue:
            message = f"The queue is full, at {self.max_queue} waiting requests. Try again later."
            raise ApiError(message, status=429, code="queue_full")
        self.open_requests += 1
        loop, job = asyncio.get_running_loop(), None
        try:
            body, job = await loop.run_in_executor(
                self._preparing, self._prepare, kind, request, raw, PieceQueue(loop)
            )
            self.worker.submit(job)
            if body.stream:
                yield EventStream(reply(job).chunks(body.stream_options.include_usage))
            else:
                yield json_response(await reply(job).whole())
        finally:
            self.open_requests -= 1
            if job:
                self.worker.abandon(job)

    def _prepare(self, kind: type[Body], request: Request, raw: bytes, queue: PieceQueue) -> tuple[Body, Job]:
        body = read_body(kind, raw)
        key, address = request.headers.get("authorization"), request.client.host if request.client else None
        client = Client(key, address, body.cache_salt, body.user, body.safety_identifier)
        return body, self._preparers[self.models.find(body.model)].prepare(body, client, queue)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        message = f"There is no {request.method} {request.url.path:.200}. The routes are {routes}."
        error = ApiError(message, status=error.status_code)
    return error_response(error)


def _one_thread(stack_bytes: int) -> ThreadPoolExecutor:
    usual = threading.stack_size(stack_bytes)
    try:
        (executor := ThreadPoolExecutor(1, "selfspec-preparing")).submit(lambda: None)  # which starts the thread
    finally:
        threading.stack_size(usual)
    return executor
