"""Answers many requests at once, and times that beside stock's batch."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.task import Task
from selfspec.runtime.timing import time_generation

PROMPT = 16  # tokens
WARM_UP = 2  # steps, which record the graphs
PLAIN: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}


@dataclass(eq=False, kw_only=True)
class Trial(Task):
    error: BaseException | None = None

    def on_end(self, error: BaseException | None) -> None:
        self.error = error


def answer_all(scheduler: Scheduler, trials: list[Trial]) -> None:
    for trial in trials:
        scheduler.submit(trial)
    while scheduler.waiting or scheduler.running:
        _step(scheduler, trials)


def crowd_pace(model: SelfSpecModel, rows: int, steps: int) -> float:
    """Returns the tokens a second of so many requests, while all of them are being answered."""
    scheduler = Scheduler(runtime_of(model), max_running=rows)
    arguments = PLAIN | {"speculation": "off", "max_new_tokens": rows + WARM_UP + 2 * steps}
    trials = [Trial(ids=ids, arguments=arguments) for ids in _prompts(model, rows).tolist()]
    for trial in trials:
        scheduler.submit(trial)
    try:
        while min(len(trial.tokens) for trial in trials) <= WARM_UP:
            _step(scheduler, trials)
        before = sum(len(trial.tokens) for trial in trials)
        start = time.perf_counter()
        for _ in range(steps):
            _step(scheduler, trials)
        return (sum(len(trial.tokens) for trial in trials) - before) / (time.perf_counter() - start)
    finally:
        scheduler.stop()
        scheduler.run()  # which gives the caches back


def batch_pace(stock: Any, rows: int, steps: int) -> float:
    """Returns the same for one batch of stock `generate`."""
    run = time_generation(stock.generate, _prompts(stock, rows), 1 + steps, **PLAIN)
    return run.decoded / run.decoding_seconds


def _prompts(model: Any, rows: int) -> torch.Tensor:
    return torch.randint(1, model.config.vocab_size, (rows, PROMPT), device=model.device)


def _step(scheduler: Scheduler, trials: list[Trial]) -> None:
    scheduler.step()
    for trial in trials:
        if trial.error:
            raise trial.error
