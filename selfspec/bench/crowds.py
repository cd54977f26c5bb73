"""Answers many requests at once, and times that beside stock's batch."""

import time
from typing import Any

import torch

from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.task import PolledTask
from selfspec.runtime.timing import time_generation

PROMPT = 16  # tokens
WARM_UP = 2  # steps, which record the graphs
PLAIN: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}


def answer_all(scheduler: Scheduler, tasks: list[PolledTask]) -> None:
    for task in tasks:
        scheduler.submit(task)
    while scheduler.waiting or scheduler.running:
        _step(scheduler, tasks)


def crowd_pace(model: SelfSpecModel, rows: int, steps: int) -> float:
    """Returns the tokens a second of so many requests, while all of them are being answered."""
    scheduler = Scheduler(runtime_of(model), max_running=rows)
    arguments = PLAIN | {"speculation": "off", "max_new_tokens": rows + WARM_UP + 2 * steps}
    tasks = [PolledTask(ids=ids, arguments=arguments) for ids in _prompts(model, rows).tolist()]
    for task in tasks:
        scheduler.submit(task)
    try:
        while min(len(task.tokens) for task in tasks) <= WARM_UP:
            _step(scheduler, tasks)
        before = sum(len(task.tokens) for task in tasks)
        start = time.perf_counter()
        for _ in range(steps):
            _step(scheduler, tasks)
        return (sum(len(task.tokens) for task in tasks) - before) / (time.perf_counter() - start)
    finally:
        scheduler.stop()
        scheduler.run()  # which gives the caches back


def batch_pace(stock: Any, rows: int, steps: int) -> float:
    """Returns the same for one batch of stock `generate`."""
    run = time_generation(stock.generate, _prompts(stock, rows), 1 + steps, **PLAIN)
    return run.decoded / run.decoding_seconds


def _prompts(model: Any, rows: int) -> torch.Tensor:
    return torch.randint(1, model.config.vocab_size, (rows, PROMPT), device=model.device)


def _step(scheduler: Scheduler, tasks: list[PolledTask]) -> None:
    scheduler.step()
    for task in tasks:
        if task.error:
            raise task.error
