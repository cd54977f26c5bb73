"""HTTP's side of the server: its port, and a request's headers, body, response and hang-up."""

import asyncio
import ipaddress
import json
import logging
import os
import socket
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from selfspec.errors import SelfSpecError
from selfspec.server.errors import ApiError, renaming
from selfspec.server.replies import Reply

logger = logging.getLogger(__name__)


MAX_BODY_BYTES = 4 << 20
MAX_UPLOAD_BYTES = 32 << 20  # of all the bodies that are still arriving
MAX_UPLOAD_SECONDS, MAX_HEADER_SECONDS = 30, 10
PING_SECONDS = 10  # proxies and clients give up on a stream that is silent for longer
SMALL_BODY = 64 << 10  # bytes; a connection's own buffer is as large, and stalled uploads must not lock these out
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0])  # IPv4, if the name has both
    except (OSError, UnicodeError) as error:
        raise SelfSpecError(f"--host {host!r} is no address ({error}). Give one such as 127.0.0.1.") from None
    try:
        listener = socket.create_server(address[:2], family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SelfSpecError(f"Cannot listen on {host}, port {port} ({cause}). Change --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small write waits for an ACK
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Connection(H11Protocol):
    """uvicorn's own timer starts only after a response, and any byte ends it, so headers could take for ever."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_headers()

    def on_response_complete(self) -> None:
        self._expect_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _expect_headers(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(MAX_HEADER_SECONDS, self._close_if_still, self.cycle)

    def _close_if_still(self, last_request: object) -> None:
        if self.cycle is last_request:
            self.transport.close()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


class Uploads:
    """Receives bodies, within limits on the memory and the time that they take."""

    def __init__(self) -> None:
        self.size = 0  # bytes held

    async def receive(self, request: Request) -> bytes:
        # Any web page can post other types to a server on loopback.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("Send the body with the header 'Content-Type: application/json'.", status=415)
        body = bytearray()
        try:
            await asyncio.wait_for(self._fill(body, request), MAX_UPLOAD_SECONDS)
            return bytes(body)
        except asyncio.TimeoutError:
            message = f"The body did not arrive within {MAX_UPLOAD_SECONDS} seconds. Send the request again."
            raise ApiError(message, status=408) from None
        except ClientDisconnect:
            raise ApiError("The body was cut short.") from None
        finally:
            self.size -= len(body)
            body.clear()  # an error's traceback would keep it

    async def _fill(self, body: bytearray, request: Request) -> None:
        async for chunk in request.stream():
            body += chunk
            self.size += len(chunk)
            if len(body) > MAX_BODY_BYTES:
                param = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(request.scope["path"], "messages")
                raise ApiError(f"The body exceeds {MAX_BODY_BYTES >> 20} MiB. Shorten {param}.", param, 413)
            if len(body) > SMALL_BODY and self.size > MAX_UPLOAD_BYTES:
                message = f"Uploads that are under way fill their {MAX_UPLOAD_BYTES >> 20} MiB. Try again later."
                raise ApiError(message, status=429, code="uploads_full")


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a model can spell a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, "application/json")


def refusal(request: Request, error: Exception) -> ApiError:
    """What the client is told. The request's log line gets it too."""
    if not isinstance(error, ApiError):
        logger.error("A request failed. %s", "".join(traceback.format_exception(error)))
        error = ApiError.unexpected(error)
    request.state.record.note(error)
    return error


def error_response(request: Request, error: Exception, reply: type[Reply]) -> Response:
    error = refusal(request, error)
    return json_response(reply.refusal(error), error.status, HEADERS.get(error.status))


class EventStream(StreamingResponse):
    def __init__(self, request: Request, reply: Reply) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._events(request, reply), headers=headers, media_type="text/event-stream")

    async def _events(self, request: Request, reply: Reply) -> AsyncIterator[str]:
        try:
            with renaming(reply.NAMES):
                async for events in reply.stream():
                    yield events
        except Exception as error:
            yield reply.broken_off(refusal(request, error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`UntilHangUp` listens to the client."""

        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})

        pinging = asyncio.create_task(ping())
        try:
            await self.stream_response(send)
        finally:
            pinging.cancel()


class UntilHangUp(Response):
    """Sends a response that is still to be made, and cancels the making or the sending if the client leaves."""

    def __init__(self, making: Callable[[], AbstractAsyncContextManager[Response]]) -> None:
        super().__init__()
        self.making = making

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            async with self.making() as response:
                await response(scope, receive, send)

        responding = asyncio.create_task(respond())
        listening = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        listening.add_done_callback(lambda _: responding.cancel())
        with suppress(asyncio.CancelledError):
            await responding
        listening.cancel()
