"""Who runs in a benchmark."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from selfspec.backends.cpu.packing import is_packed
from selfspec.errors import first_line
from selfspec.loading.base import load_base
from selfspec.loading.fine_tunes import unwrap
from selfspec.model import SelfSpecModel, runtime_of, source_of
from selfspec.runtime.call import GenerateCall
from selfspec.runtime.methods import choose
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.timing import Timed, time_generation

logger = logging.getLogger(__name__)

SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Variant:
    name: str
    run: Callable[..., Timed]  # (ids, max_new_tokens, **sampling)
    group: str  # variants of one group differ only in their dtype


def variant(name: str, model: Any, group: str | None = None, **arguments: Any) -> Variant:
    def run(ids: torch.Tensor, max_new_tokens: int, **sampling: Any) -> Timed:
        if isinstance(model, SelfSpecModel):
            model.forget()  # no figure may gain from an earlier prompt or answer
        return time_generation(model.generate, ids, max_new_tokens, **sampling, **arguments)

    return Variant(name, run, group or name)


def own_variants(model: SelfSpecModel) -> list[Variant]:
    """Each adds one thing to the one before: the engine, n-gram lookup, and the head if there is one."""
    entrants = [variant(name, model, speculation=name) for name in ("off", "auto")]
    runtime = runtime_of(model)
    if runtime.heads:
        call = GenerateCall(Runtime(runtime.backend, None, runtime.options, runtime.tuned))
        generate = functools.partial(call.generate, choose("auto"))
        entrants.insert(1, Variant("no head", functools.partial(time_generation, generate), "no head"))
    return entrants


def load_stock(name: str, dtype: torch.dtype, **loader: Any) -> PreTrainedModel:
    loader["dtype"] = dtype
    return unwrap(load_base(name, pack=False, **loader))[0]


def stock_models(model: SelfSpecModel) -> list[PreTrainedModel]:
    """The last computes in our own dtype, and so is the reference for the output.

    On a CPU either dtype may be the faster, so both run. Elsewhere our base is a stock model already.
    """
    if not is_packed(model.base):
        return [model.base]
    source = source_of(model)
    return [
        load_stock(source.name, dtype, device="cpu", **source.arguments) for dtype in (torch.bfloat16, torch.float32)
    ]


def stock_variants(models: list[PreTrainedModel], group: str = "stock", **arguments: Any) -> list[Variant]:
    return [variant(f"{group} {SHORT_NAMES[model.dtype]}", model, group, **arguments) for model in models]


def transformers_peers(models: list[PreTrainedModel], assistant: str | None) -> list[Variant]:
    """Returns transformers' own ways to speculate, each in every dtype."""
    early_exit = max(1, models[0].config.get_text_config().num_hidden_layers // 8)
    peers = stock_variants(models, "prompt lookup", prompt_lookup_num_tokens=5)
    peers += stock_variants(models, "early exit", assistant_early_exit=early_exit)
    if assistant:
        for model in models:
            assistant_model = load_stock(assistant, model.dtype, device=model.device)
            peers += stock_variants([model], "assistant", assistant_model=assistant_model)
    return [peer for peer in peers if _runs(peer, models)]


def _runs(peer: Variant, models: list[PreTrainedModel]) -> bool:
    """Each fails on some families, and an early exit that fails leaves its model's config cut short."""
    configs = [part for model in models for part in (model.config, model.config.get_text_config())]
    settings = [dict(vars(config)) for config in configs]
    try:
        peer.run(torch.ones(1, 4, dtype=torch.long, device=models[0].device), 4, do_sample=False)
    except Exception as error:
        for config, before in zip(configs, settings, strict=True):
            vars(config).update(before)
        logger.warning(
            "Leaving out %s, which transformers cannot run on this model (%s).", peer.name, first_line(error)
        )
        return False
    return True
