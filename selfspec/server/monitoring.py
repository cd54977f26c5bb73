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

from selfspec.server.answers import Answer, Answers
from selfspec.server.errors import ApiError
from selfspec.server.worker import Worker

HUNG_UP = 499  # nginx's status for a client that left
PROBES = ("/health", "/metrics")  # asked every few seconds, so only their failures are logged
SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
LENGTHS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8)


@dataclass(eq=False)
class Record:
    """Of one request."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    arrived: float = field(default_factory=time.perf_counter)
    status: int = HUNG_UP  # until its response is complete
    cause: str = ""  # of its failure
    answers: Answers | None = None
    passed_over: Sequence[str] = ()  # the types of hosted tools

    def note(self, error: ApiError) -> None:
        """Its message may quote the client's text."""
        self.status = error.status
        self.cause = " ".join(quote(word, "[]") for word in (error.code, error.param) if word)

    def since_arrival(self, moment: str) -> float | None:
        """To the first of its jobs that got that far."""
        times = (getattr(answer.job, moment) for answer in (self.answers.begun if self.answers else ()))
        return min((time - self.arrived for time in times if time is not None), default=None)


class Monitor:
    def __init__(self, worker: Worker, log: Callable[[str], object]) -> None:
        self.log = log
        self.open = set[Record]()
        self._registry = registry = CollectorRegistry()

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
        """Routes find a request's Record in `request.state.record`."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            record = scope.setdefault("state", {})["record"] = Record()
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
                record.answers = None  # an idle connection holds on to its last request

        return watched

    def _count(self, record: Record) -> None:
        """Only at a request's end: a count that rose round by round would show which of its drafts were right."""
        self._requests.labels(record.status).inc()
        if (answers := record.answers) is None:
            return
        model = answers.order.model
        for histogram, moment in ((self._wait, "started"), (self._first, "first_token")):
            if (seconds := record.since_arrival(moment)) is not None:
                histogram.labels(model).observe(seconds)
        for job in (answer.job for answer in answers.begun if answer.job.started):
            self._read.labels(model).inc(len(job.prompt.tokens))
            self._written.labels(model).inc(len(job.tokens))
            self._drafted.labels(model).inc(job.stats.drafted)
            self._accepted.labels(model).inc(job.stats.accepted)
            if len(job.tokens) > 1 and job.first_token and job.ended:
                self._rate.labels(model).observe((len(job.tokens) - 1) / (job.ended - job.first_token))
                self._length.labels(model).observe(job.stats.tokens_per_round)


def _line(scope: Scope, record: Record) -> str:
    total = time.perf_counter() - record.arrived
    parts = [record.cause]
    if record.passed_over:
        parts.append(f"passed over {quote(' '.join(dict.fromkeys(record.passed_over)), ' '):.200}")
    if answers := record.answers:
        drafted = sum(answer.job.stats.accepted for answer in answers.begun)
        counts = f"{answers.order.prompt_tokens} tokens in, {answers.written_tokens} out, {drafted} of them drafted"
        wait = record.since_arrival("started")
        first = record.since_arrival("first_token")
        parts += [f"{answers.order.model}: {counts}", f"waited {total if wait is None else wait:.2f} s"]
        parts += [] if first is None else [f"first token {first:.2f} s"]
    parts += [f"total {total:.2f} s", _ending(record.status, answers.begun if answers else [])]
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    request = f"{scope['method']:.10} {quote(scope['path']):.100}"
    return f"{now} {record.id} {request} {record.status} {', '.join(filter(None, parts))}"


def _ending(status: int, answers: list[Answer]) -> str:
    if status == 200:
        return " ".join(sorted({answer.finish_reason for answer in answers}))
    return "hung up" if status == HUNG_UP else "failed" if status == 500 else "refused"
