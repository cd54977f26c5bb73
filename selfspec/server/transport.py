"""HTTP's side of the server: its port, and a request's headers, body, response and hang-up."""

import asyncio
import ipaddress
import logging
import os
import re
import socket
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from selfspec.errors import SelfSpecError
from selfspec.server.errors import ApiError, renaming
from selfspec.server.protocols.base import Reply, to_json

logger = logging.getLogger(__name__)


MAX_BODY_BYTES = 32 << 20
MAX_TEXT_BYTES = 4 << 20  # of a body without the data of its images and files
MAX_UPLOAD_BYTES = 64 << 20  # of all the bodies that are still arriving
MAX_UPLOAD_SECONDS = 30
MAX_HEADER_SECONDS = 10
MAX_STALL_SECONDS = 25  # for which a client may read nothing of what waits for it
PING_SECONDS = 10  # proxies and clients give up on a stream that is silent for longer
SMALL_BODY = 64 << 10  # bytes; a connection's own buffer is as large, and stalled uploads must not lock these out
MEDIA_DATA = re.compile(rb'("(?:data|file_data|url|image_url)": ?")(?:data:[^,"]{0,99},)?[A-Za-z0-9+/=]{4096,}(?=")')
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
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Connection(H11Protocol):
    """uvicorn would wait for ever for headers that trickle in, and for a client that has stopped reading."""

    _header_timer: asyncio.TimerHandle | None = None
    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` hears of every byte that has to wait
        self._expect_headers()

    def on_response_complete(self) -> None:
        self._expect_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._header_timer)
        _cancel(self._stall_timer)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        _cancel(self._stall_timer)
        super().resume_writing()

    def _expect_reading(self) -> None:
        waiting = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(MAX_STALL_SECONDS, self._drop_if_stalled, waiting)

    def _drop_if_stalled(self, waiting: int) -> None:
        if self.transport.get_write_buffer_size() < waiting:
            self._expect_reading()
        else:
            self.transport.abort()  # `close` would wait until all is read

    def _expect_headers(self) -> None:
        _cancel(self._header_timer)
        self._header_timer = self.loop.call_later(MAX_HEADER_SECONDS, self._close_if_still, self.cycle)

    def _close_if_still(self, last_request: object) -> None:
        if self.cycle is last_request:
            self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class Uploads:
    """Receives bodies, within limits on the memory and the time that they take.

    Starlette's body limit bounds neither the time nor the sum of all bodies, and refuses in no protocol's form.
    """

    def __init__(self) -> None:
        self.size = 0  # bytes held

    async def receive(self, request: Request) -> bytes:
        # Any web page can post other types to a server on loopback.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("Send the body with the header 'Content-Type: application/json'.", status=415)
        body = bytearray()
        try:
            await asyncio.wait_for(self._fill(body, request), MAX_UPLOAD_SECONDS)
            if len(body) <= MAX_TEXT_BYTES:
                return bytes(body)
            return await asyncio.to_thread(_text_of, body, request)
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
                raise _too_large(request, "The body", MAX_BODY_BYTES)
            if len(body) > SMALL_BODY and self.size > MAX_UPLOAD_BYTES:
                message = f"Uploads that are under way fill their {MAX_UPLOAD_BYTES >> 20} MiB. Try again later."
                raise ApiError(message, status=429, code="uploads_full")


def _text_of(body: bytearray, request: Request) -> bytes:
    """An agent's screenshots stay in its history. The model never sees them, so they must not fill the body."""
    text = MEDIA_DATA.sub(rb"\1", body)
    if len(text) > MAX_TEXT_BYTES:
        raise _too_large(request, "The body's text", MAX_TEXT_BYTES)
    return bytes(text)


def _too_large(request: Request, what: str, limit: int) -> ApiError:
    param = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(request.scope["path"], "messages")
    return ApiError(f"{what} exceeds {limit >> 20} MiB. Shorten {param}.", param, 413)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def refusal(request: Request, error: Exception) -> ApiError:
    """Returns what the client is told. The request's log line gets it too."""
    if not isinstance(error, ApiError):
        logger.error("A request failed. %s", "".join(traceback.format_exception(error)))
        error = ApiError.unexpected(error)
    request.state.record.note(error)
    return error


def error_response(request: Request, error: Exception, reply: type[Reply]) -> Response:
    error = refusal(request, error)
    return json_response(reply.refusal(error), error.status, HEADERS.get(error.status))


class WholeReply(Response):
    """It goes out as the client reads it, so that a large one holds its place for as long as it holds memory."""

    media_type = "application/json"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for start in range(0, len(self.body), SMALL_BODY):
            end = start + SMALL_BODY
            await send({"type": "http.response.body", "body": self.body[start:end], "more_body": end < len(self.body)})


class EventStream(StreamingResponse):
    """Sends a reply's events, and a sign of life whenever it has been silent for a while.

    sse-starlette pings a busy stream too, and lets events overtake a ping. The Responses API numbers both.
    """

    def __init__(self, request: Request, reply: Reply) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._events(request, reply), headers=headers, media_type="text/event-stream")
        self.reply = reply
        self._last_sent = time.monotonic()

    async def _events(self, request: Request, reply: Reply) -> AsyncIterator[str]:
        try:
            with renaming(reply.NAMES):
                async for events in reply.stream():
                    self._last_sent = time.monotonic()
                    yield events
        except Exception as error:
            yield reply.broken_off(refusal(request, error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`UntilHangUp` listens to the client."""

        async def ping() -> None:
            while True:
                await asyncio.sleep(self._last_sent + PING_SECONDS - time.monotonic())
                if time.monotonic() >= self._last_sent + PING_SECONDS:
                    body = self.reply.still_working().encode()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    self._last_sent = time.monotonic()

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
        async def send_if_heard(message: Message) -> None:
            if listening.done():  # uvicorn would drop it without a word, and the response would count as sent
                raise asyncio.CancelledError
            await send(message)

        async def respond() -> None:
            async with self.making() as response:
                await response(scope, receive, send_if_heard)

        responding = asyncio.create_task(respond())
        listening = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        listening.add_done_callback(lambda _: responding.cancel())
        with suppress(asyncio.CancelledError):
            await responding
        listening.cancel()
