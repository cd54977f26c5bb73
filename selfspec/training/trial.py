"""Tries a new adapter on this machine: which exit is fastest, and how much speed the head itself adds."""

import functools
import time
from dataclasses import dataclass, replace

from torch import Tensor
from transformers import GenerationConfig

from selfspec.adapter.config import Speed
from selfspec.adapter.files import Adapter
from selfspec.backends.modules import Options
from selfspec.engine.protocols import Backend
from selfspec.hf.bridge import Bridge
from selfspec.methods import choose
from selfspec.models.parts import stop_tokens
from selfspec.planning.costs import best_plan, predict_speedup
from selfspec.runtime import Runtime
from selfspec.system.machine import describe
from selfspec.timing import Timed, time_generation

PROMPTS, NEW_TOKENS, WARM_UP_TOKENS = 6, 64, 4
LEAST_GAIN = 1.05  # so short a trial cannot tell less from noise


@dataclass(frozen=True)
class Forecast:
    layer: int
    agreement: float | None
    level_cost: float  # a draft level, in plain steps
    speedup: float  # with the head alone, over plain decoding


@dataclass(frozen=True)
class Pace:
    tokens_per_second: float
    tokens_per_round: float

    @classmethod
    def of(cls, runs: list[Timed]) -> "Pace":
        stats = [run.stats for run in runs if run.stats]
        return cls(
            sum(run.decoded for run in runs) / sum(run.decoding_seconds for run in runs),
            sum(part.new_tokens for part in stats) / sum(part.rounds for part in stats),
        )


@dataclass(frozen=True)
class Comparison:
    """On the same prompts. Copied drafts need no head, so only the step from `no_head` is the head's own."""

    head: Pace
    no_head: Pace
    off: Pace

    @property
    def gain(self) -> float:
        return self.head.tokens_per_second / self.no_head.tokens_per_second

    def as_speed(self, hardware: str) -> Speed:
        return Speed(
            tokens_per_round=round(self.head.tokens_per_round, 2),
            over_plain=round(self.head.tokens_per_second / self.off.tokens_per_second, 2),
            over_no_head=round(self.gain, 2),
            hardware=hardware,
        )


def try_adapter(
    backend: Backend, adapter: Adapter, prompts: list[Tensor], deadline: float
) -> tuple[Adapter, list[Forecast], Comparison | None]:
    """Returns the adapter with its best exit as the default, and with the measured speed."""
    runtime = Runtime(backend, adapter, Options())
    costs = runtime.tuning.costs
    forecasts = [
        Forecast(
            exit.layer,
            exit.agreement,
            costs.level(exit.layer) / costs.verify(1),
            predict_speedup(costs, exit, best_plan(costs, exit)),
        )
        for exit in adapter.config.exits
    ]
    best = max(forecasts, key=lambda forecast: forecast.speedup).layer
    runtime.apply(runtime.tuning.model_copy(update={"exit_layer": best}))
    # The model's own settings may ask for beams, stop strings or anything else that this is not about.
    model = backend.parts.model
    own, stops = model.generation_config, sorted(stop_tokens(model))
    model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=0)
    try:
        comparison = _compare(runtime, prompts[:PROMPTS], deadline)
    finally:
        model.generation_config = own
    update = {"default_exit": best, "speed": comparison and comparison.as_speed(describe(backend.parts.device))}
    return replace(adapter, config=adapter.config.model_copy(update=update)), forecasts, comparison


def _compare(runtime: Runtime, prompts: list[Tensor], deadline: float) -> Comparison | None:
    """Each prompt goes to all three, starting with another each time, so that drift hits them alike."""
    parts, headless = runtime.backend.parts, Runtime(runtime.backend, None, runtime.options)
    ways = [
        functools.partial(Bridge(which).generate, choose(name))
        for which, name in ((runtime, "auto"), (headless, "auto"), (runtime, "off"))
    ]
    runs: list[list[Timed]] = [[] for _ in ways]
    for number, prompt in enumerate(prompts):
        ids, room = prompt[None].to(parts.device), (parts.position_limit or 1 << 30) - len(prompt)
        for generate in () if number else ways:
            generate(input_ids=ids[:, :WARM_UP_TOKENS], max_new_tokens=WARM_UP_TOKENS)
        affordable = (deadline - time.monotonic()) / runtime.tuning.costs.verify(1) / (len(ways) + 1)
        if affordable < NEW_TOKENS and any(run.decoded for run in runs[0]):
            break
        length = int(min(NEW_TOKENS, room, max(affordable, 16)))
        for turn in range(number, number + len(ways)):
            runs[turn % len(ways)].append(time_generation(ways[turn % len(ways)], ids, length))
    is_timed = all(any(run.decoded and run.decoding_seconds for run in some) for some in runs)
    return Comparison(*map(Pace.of, runs)) if is_timed else None
