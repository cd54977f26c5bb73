"""Runs jobs one at a time, in the order of their arrival."""

import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

import torch

from selfspec.server.catalog import Catalog
from selfspec.server.errors import ApiError
from selfspec.server.job import HungUp, Job

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, catalog: Catalog, log: Callable[[str], object]) -> None:
        self.catalog, self.log = catalog, log
        self.jobs: deque[Job] = deque()  # that wait
        self._running: Job | None = None
        self._changed, self._is_stopped = threading.Condition(), False

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_stopped:
                raise _shutting_down()
            self.jobs.append(job)
            self._changed.notify()

    def abandon(self, job: Job) -> None:
        """Harmless once the job is done."""
        with self._changed:
            job.is_abandoned = True
            if job in self.jobs:
                self.jobs.remove(job)

    def stop(self) -> None:
        with self._changed:
            for job in filter(None, [self._running, *self.jobs]):
                self.abandon(job)
                job.outbox.close(_shutting_down())
            self._running, self._is_stopped = None, True
            self._changed.notify()

    def run(self) -> None:
        """Until `stop`. Call it on the thread that loaded the model: another would start a second OpenMP team."""
        while job := self._next():
            start = time.perf_counter()
            outcome = self._try(job)
            counts = f"{len(job.prompt)} tokens in, {len(job.tokens)} out, {job.drafted} of them drafted"
            self.log(f"{job.served.name}: {counts}, {time.perf_counter() - start:.2f} s{outcome}")

    def _next(self) -> Job | None:
        with self._changed:
            self._running = None
            self._changed.wait_for(lambda: self.jobs or self._is_stopped)
            self._running = self.jobs.popleft() if self.jobs else None
            return self._running

    def _try(self, job: Job) -> str:
        try:
            self._generate(job)
        except HungUp:
            return ", abandoned"
        except ApiError as error:
            job.outbox.close(error)
            return f", refused: {error}"
        except Exception as error:
            logger.error("A request failed. %s", traceback.format_exc())
            job.outbox.close(ApiError.unexpected(error))
            return ", failed"
        job.outbox.close()
        return ""

    def _generate(self, job: Job) -> None:
        model = self.catalog.model
        self.catalog.activate(job.served)
        if job.arguments["do_sample"]:  # a request with no seed must not follow from the last one's
            torch.seed() if job.seed is None else torch.manual_seed(job.seed)
        ids = torch.tensor([job.prompt], device=model.device)
        may_be_cut = job.stops.stops or job.reader.may_end_early
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=job,
            stopping_criteria=[job.brake] if may_be_cut else [],
            **job.arguments,
        )
        job.flush()


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down. Send the request again later.", status=503)
