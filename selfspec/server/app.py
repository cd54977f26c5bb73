"""The routes."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime, timezone
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from selfspec.server.access import Access, keys_in
from selfspec.server.errors import ApiError, renaming
from selfspec.server.grammars import STACK_BYTES
from selfspec.server.monitoring import Monitor
from selfspec.server.orders import Order
from selfspec.server.preparing import Preparer, within_limit
from selfspec.server.protocols.base import Body, Reply
from selfspec.server.protocols.chat import ChatReply
from selfspec.server.protocols.completions import CompletionReply
from selfspec.server.protocols.messages import MessagesBody, MessagesReply
from selfspec.server.protocols.responses import ResponsesReply
from selfspec.server.served_models import Served
from selfspec.server.sharing import Client
from selfspec.server.transport import EventStream, UntilHangUp, Uploads, WholeReply, error_response, json_response
from selfspec.server.validation import Json, read_body
from selfspec.server.worker import Worker

REPLIES: dict[str, type[Reply]] = {
    "/chat/completions": ChatReply,
    "/completions": CompletionReply,
    "/responses": ResponsesReply,
    "/messages": MessagesReply,
}
T = TypeVar("T")


class Api:
    def __init__(self, worker: Worker, access: Access, monitor: Monitor, context: int, places: int) -> None:
        """`places` is how many requests may be open, whether they run or wait."""
        self.worker = worker
        self.models = worker.models
        self.uploads = Uploads()
        self.access = access
        self.monitor = monitor
        self.context = context
        self.places = places
        self.open_requests = 0
        self.is_draining = False
        self.preparers = {one.name: Preparer(self.models, one, context) for one in self.models.served.values()}
        self._preparing = _one_thread(STACK_BYTES)  # tokenising and compiling a schema would stall every stream
        self._started = int(time.time())

    def app(self) -> ASGIApp:
        router = APIRouter(prefix="/v1", dependencies=[Depends(self.access.check_key)])
        router.get("/models")(self.list_models)
        router.get("/models/{name:path}")(self.show_model)
        for path in REPLIES:
            router.post(path)(self.answer)
        router.post("/messages/count_tokens")(self.count_tokens)
        handlers: dict[Any, Any] = {ApiError: _refuse, HTTPException: _refuse}
        app = FastAPI(openapi_url=None, exception_handlers=handlers, dependencies=[Depends(self.access.check_host)])
        app.include_router(router)
        app.get("/health")(self.health)
        app.get("/metrics", dependencies=[Depends(self.access.check_operator)])(self.monitor.metrics)
        return self.monitor.watch(CORSMiddleware(app, self.access.origins, ("GET", "POST"), allow_headers=["*"]))

    def close(self) -> None:
        self._preparing.shutdown(wait=False, cancel_futures=True)

    async def health(self) -> Response:
        if self.is_draining:
            return json_response({"status": "draining", "requests": self.open_requests}, 503)
        return json_response({"status": "ok", "requests": self.open_requests})

    async def list_models(self, request: Request) -> Response:
        cards = [self._card(request, served) for served in self.models.served.values()]
        if _is_anthropic(request):
            page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
            return json_response(page | {"data": cards})
        return json_response({"object": "list", "data": cards})

    async def show_model(self, request: Request, name: str) -> Response:
        return json_response(self._card(request, self.models.find(name)))

    async def answer(self, request: Request) -> Response:
        raw = await self.uploads.receive(request)
        return UntilHangUp(lambda: self._answer(_reply_to(request), request, raw))

    async def count_tokens(self, request: Request) -> Response:
        def count() -> int:
            asked = read_body(MessagesBody, raw)
            with renaming(MessagesReply.NAMES):
                return self._preparer(asked).count(asked.as_body())

        raw = await self.uploads.receive(request)
        async with self._place():
            return json_response({"input_tokens": await self._off_loop(count)})

    def _card(self, request: Request, served: Served) -> Json:
        if _is_anthropic(request):
            created = datetime.fromtimestamp(self._started, timezone.utc).isoformat()
            card = {"id": served.name, "type": "model", "display_name": served.name, "created_at": created}
            return card | {"lifecycle": "active", "max_input_tokens": self.context}
        card = {"id": served.name, "object": "model", "owned_by": "selfspec"}
        return card | {"created": self._started, "max_model_len": self.context}

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        if self.is_draining:
            raise ApiError.shutting_down()
        if self.open_requests >= self.places:
            message = f"The queue is full, at {self.places} open requests. Try again later."
            raise ApiError(message, status=429, code="queue_full")
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    @asynccontextmanager
    async def _answer(self, kind: type[Reply], request: Request, raw: bytes) -> AsyncIterator[Response]:
        """Holds a place in the queue until the response is sent, or the client is gone."""
        response: Response
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._place())
                asked = await self._off_loop(read_body, kind.REQUEST, raw)
                request.state.record.passed_over = asked.hosted_tools
                with renaming(kind.NAMES):
                    order = await self._off_loop(self._prepare, asked, request)
                    stack.callback(order.abandon)
                    await order.begin()
                    request.state.record.order = order
                    reply = kind(asked, order)
                    response = EventStream(request, reply) if asked.stream else WholeReply(await reply.whole())
            except Exception as error:
                response = error_response(request, error, kind)
            yield response

    def _prepare(self, asked: Body, request: Request) -> Order:
        body = within_limit(asked.as_body(), self.context)
        client = Client(
            api_key=repr(keys_in(request)),
            address=request.client.host if request.client else None,
            cache_salt=body.cache_salt,
            user=body.user,
            safety_identifier=body.safety_identifier,
            is_forwarded=self.access.is_forwarded(request),
        )
        preparer = self._preparer(body)
        prompts = preparer.prompts(body)
        return Order(
            model=preparer.served.name,
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            count=len(prompts) * body.n,
            answers=preparer.answers(body, client, prompts),
            worker=self.worker,
            off_loop=self._off_loop,
        )

    def _preparer(self, body: Body) -> Preparer:
        return self.preparers[self.models.find(body.model).name]

    async def _off_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._preparing, function, *arguments)


def _is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers or request.scope["path"].startswith("/v1/messages")


def _reply_to(request: Request) -> type[Reply]:
    """Returns the reply of the request's protocol, which also gives an error its form."""
    other = MessagesReply if _is_anthropic(request) else Reply
    return REPLIES.get(request.scope["path"].removeprefix("/v1"), other)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = ", ".join(f"POST /v1{path}" for path in (*REPLIES, "/messages/count_tokens"))
        message = f"There is no {request.method} {request.scope['path']:.200}. The routes are {routes}"
        error = ApiError(f"{message}, GET /v1/models and GET /health.", status=error.status_code)
    return error_response(request, error, _reply_to(request))


def _one_thread(stack_bytes: int) -> ThreadPoolExecutor:
    usual = threading.stack_size(stack_bytes)
    try:
        executor = ThreadPoolExecutor(1, "selfspec-preparing")
        executor.submit(lambda: None)  # which starts the thread
    finally:
        threading.stack_size(usual)
    return executor
