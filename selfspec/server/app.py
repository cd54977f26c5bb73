"""The routes."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from selfspec.server.bodies import Body, ChatBody, CompletionBody, read_body
from selfspec.server.catalog import Served
from selfspec.server.errors import ApiError
from selfspec.server.grammars import STACK_BYTES
from selfspec.server.job import Job
from selfspec.server.outbox import Outbox
from selfspec.server.preparing import Preparer
from selfspec.server.replies import ChatReply, CompletionReply
from selfspec.server.responses import (
    EventStream,
    UntilHangUp,
    check_key,
    error_response,
    json_response,
    receive_body,
)
from selfspec.server.worker import Worker


class Api:
    def __init__(self, worker: Worker, context: int, max_queue: int, key: str | None) -> None:
        self.worker, self.catalog = worker, worker.catalog
        self.context, self.max_queue, self.key = context, max_queue, key
        self.open_requests = 0
        self._preparers = {served: Preparer(self.catalog, served, context) for served in self.catalog.served.values()}
        self._preparing = _one_thread(STACK_BYTES)  # tokenising and compiling a schema would stall every stream
        self._started = int(time.time())

    def app(self) -> FastAPI:
        router = APIRouter(prefix="/v1", dependencies=[Depends(self._authorize)])
        router.get("/models")(self.models)
        router.get("/models/{name:path}")(self.model)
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

    async def models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self.catalog.served.values()))})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self.catalog.find(name)))

    async def chat(self, request: Request) -> Response:
        raw = await receive_body(request)
        return UntilHangUp(lambda: self._answer(ChatBody, ChatReply, raw))

    async def complete(self, request: Request) -> Response:
        raw = await receive_body(request)
        return UntilHangUp(lambda: self._answer(CompletionBody, CompletionReply, raw))

    async def _authorize(self, request: Request) -> None:
        if self.key is not None:
            check_key(request, self.key)

    def _card(self, served: Served) -> dict[str, Any]:
        card = {"id": served.name, "object": "model", "created": self._started, "owned_by": "selfspec"}
        return card | {"max_model_len": self.context}

    @asynccontextmanager
    async def _answer(self, kind: type[Body], reply: type[CompletionReply], raw: bytes) -> AsyncIterator[Response]:
        """Holds a place in the queue until the response is sent, or the client is gone."""
        if self.open_requests > self.max_queue:
            message = f"The queue is full, at {self.max_queue} waiting requests. Try again later."
            raise ApiError(message, status=429, code="queue_full")
        self.open_requests += 1
        loop, job = asyncio.get_running_loop(), None
        try:
            body, job = await loop.run_in_executor(self._preparing, self._prepare, kind, raw, Outbox(loop))
            self.worker.submit(job)
            if body.stream:
                yield EventStream(reply(job).chunks(body.stream_options.include_usage))
            else:
                yield json_response(await reply(job).whole())
        finally:
            self.open_requests -= 1
            if job:
                self.worker.abandon(job)

    def _prepare(self, kind: type[Body], raw: bytes, outbox: Outbox) -> tuple[Body, Job]:
        body = read_body(kind, raw)
        return body, self._preparers[self.catalog.find(body.model)].prepare(body, outbox)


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
