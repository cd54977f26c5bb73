"""What an operator sees: a log line for each request, and Prometheus's metrics. Neither holds a client's text."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from urllib.parse import quote

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from selfspec.server.answers import Answer
from selfspec.server.errors import ApiError
from selfspec.server.orders import Order
from selfspec.server.worker import Worker

HUNG_UP = 499  # nginx's status for a client that left
PROBES = ("/health", "/metrics")  # asked every few seconds, so only their failures are logged
SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
LENGTHS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8)


@dataclass(eq=False)
class RequestRecord:
    """It gathers what the log and the metrics say about one request."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    arrived: float = field(default_factory=time.perf_counter)
    status: int = HUNG_UP  # until its response is complete
    cause: str = ""  # of its failure
    order: Order | None = None
    passed_over: Sequence[str] = ()  # the types of hosted tools

    @property
    def answers(self) -> list[Answer]:
        return self.order.begun if self.order else []

    def note(self, error: ApiError) -> None:
        """The error's message is left out, since it may quote the client's text."""
        self.status = error.status
        self.cause = " ".join(quote(word, "[]") for word in (error.code, error.param) if word)

    def since_arrival(self, moment: str) -> float | None:
        """Returns the seconds until the first of its answers got that far."""
        times = (getattr(answer, moment) for answer in self.answers)
        return min((time - self.arrived for time in times if time is not None), default=None)


class Monitor:
    def __init__(self, worker: Worker, log: Callable[[str], object]) -> None:
        self.log = log
        self.open = set[RequestRecord]()
        registry = CollectorRegistry()
        self._registry = registry

        def counter(name: str, meaning: str, label: str = "model") -> Counter:
            return Counter(name, meaning, [label], "selfspec", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, ["model"], "selfspec", registry=registry, buckets=buckets)

        Gauge("selfspec_waiting", "Answers in the queue.", registry=registry).set_function(lambda: worker.waiting)
        Gauge("selfspec_running", "Answers being written.", registry=registry).set_function(lambda: worker.running)
        self._requests = counter("requests", "Requests that have ended.", "status")
        self._read = counter("prompt_tokens", "Tokens of prompts.")
        self._written = counter("generated_tokens", "Tokens of answers.")
        self._drafted = counter("drafted_tokens", "Tokens that were drafted, and verified.")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were accepted.")
        self._wait = histogram("wait_seconds", "From a request's arrival until it leaves the queue.", SECONDS)
        self._first = histogram("first_token_seconds", "From a request's arrival to its first token.", SECONDS)
        self._rate = histogram("tokens_per_second", "An answer's speed after its first token.", RATES)
        self._length = histogram("tokens_per_round", "An answer's tokens for each pass of the model.", LENGTHS)

    async def metrics(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def watch(self, app: ASGIApp) -> ASGIApp:
        """Routes find a request's RequestRecord in `request.state.record`."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            record = RequestRecord()
            scope.setdefault("state", {})["record"] = record
            status = 0

            async def noting(message: Message) -> None:
                nonlocal status
                if message["type"] == "http.response.start":
                    status = message["status"]
                    MutableHeaders(scope=message).update({"x-request-id": record.id, "request-id": record.id})
                elif not message.get("more_body") and record.status == HUNG_UP:
                    record.status = status
                await send(message)

            self.open.add(record)
            try:
                await app(scope, receive, noting)
            finally:
                if record.status != 200 or scope["path"] not in PROBES:
                    self._count(record)
                    self.log(_line(scope, record))
                self.open.discard(record)
                record.order = None  # an idle connection holds on to its last request

        return watched

    def _count(self, record: RequestRecord) -> None:
        """A request counts only at its end. A count that rose each round would show which drafts were right."""
        self._requests.labels(record.status).inc()
        if record.order is None:
            return
        model = record.order.model
        for histogram, moment in ((self._wait, "started"), (self._first, "first_token")):
            seconds = record.since_arrival(moment)
            if seconds is not None:
                histogram.labels(model).observe(seconds)
        for answer in record.answers:
            if answer.started:
                self._count_answer(model, answer)

    def _count_answer(self, model: str, answer: Answer) -> None:
        self._read.labels(model).inc(len(answer.prompt.tokens))
        self._written.labels(model).inc(len(answer.tokens))
        self._drafted.labels(model).inc(answer.stats.drafted)
        self._accepted.labels(model).inc(answer.stats.accepted)
        if len(answer.tokens) > 1 and answer.first_token and answer.ended:
            self._rate.labels(model).observe((len(answer.tokens) - 1) / (answer.ended - answer.first_token))
            self._length.labels(model).observe(answer.stats.tokens_per_round)


def _line(scope: Scope, record: RequestRecord) -> str:
    total = time.perf_counter() - record.arrived
    parts = [record.cause]
    if record.passed_over:
        tools = " ".join(dict.fromkeys(record.passed_over))
        parts.append(f"passed over {quote(tools, ' '):.200}")
    if order := record.order:
        drafted = sum(answer.stats.accepted for answer in order.begun)
        counts = f"{order.prompt_tokens} tokens in, {order.written_tokens} out, {drafted} of them drafted"
        parts.append(f"{order.model}: {counts}")
        wait = record.since_arrival("started")
        parts.append(f"waited {total if wait is None else wait:.2f} s")
        first = record.since_arrival("first_token")
        if first is not None:
            parts.append(f"first token {first:.2f} s")
    parts += [f"total {total:.2f} s", _ending(record)]
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    request = f"{scope['method']:.10} {quote(scope['path']):.100}"
    return f"{now} {record.id} {request} {record.status} {', '.join(filter(None, parts))}"


def _ending(record: RequestRecord) -> str:
    if record.status == 200:
        return " ".join(sorted({answer.finish_reason for answer in record.answers}))
    return {HUNG_UP: "hung up", 500: "failed"}.get(record.status, "refused")
