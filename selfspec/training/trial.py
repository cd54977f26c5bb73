"""Tries a new adapter on this machine: which exit is fastest, and how much faster than plain decoding it is."""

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
from selfspec.timing import time_generation

PROMPTS, NEW_TOKENS = 6, 64


@dataclass(frozen=True)
class Forecast:
    layer: int
    agreement: float | None
    level_cost: float  # a draft level, in plain steps
    speedup: float  # with the head alone, over plain decoding


def try_adapter(
    backend: Backend, adapter: Adapter, prompts: list[Tensor], deadline: float
) -> tuple[Adapter, list[Forecast]]:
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
        update = {"default_exit": best, "speed": _measure(runtime, prompts[:PROMPTS], deadline)}
    finally:
        model.generation_config = own
    return replace(adapter, config=adapter.config.model_copy(update=update)), forecasts


def _measure(runtime: Runtime, prompts: list[Tensor], deadline: float) -> Speed | None:
    parts, bridge = runtime.backend.parts, Bridge(runtime)
    seconds, tokens, rounds = {"off": 0.0, "auto": 0.0}, 0, 0
    for prompt in prompts:
        room = (parts.position_limit or 1 << 30) - len(prompt)
        affordable = (
            int((deadline - time.monotonic()) / runtime.tuning.costs.verify(1) / 3)
            if deadline < float("inf")
            else room
        )
        if tokens and affordable < NEW_TOKENS:
            break
        ids = prompt[None].to(parts.device)
        for name in seconds:
            generate = functools.partial(bridge.generate, choose(name))
            run = time_generation(generate, ids, min(NEW_TOKENS, room, max(affordable, 16)))
            seconds[name] += run.decoding_seconds
        if run.stats:
            tokens, rounds = tokens + run.stats.new_tokens, rounds + run.stats.rounds
    if not (rounds and seconds["auto"]):
        return None
    over_plain = round(seconds["off"] / seconds["auto"], 2)
    return Speed(tokens_per_round=round(tokens / rounds, 2), over_plain=over_plain, hardware=describe(parts.device))
