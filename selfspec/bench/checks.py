"""Compares selfspec with stock `generate` on this device, on small random models loaded as a real one would be."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel

from selfspec.backends.cuda.backend import CudaBackend
from selfspec.backends.cuda.graphs import Recorder
from selfspec.bench.crowds import answer_all
from selfspec.bench.random_models import LLAMA, QWEN, build, saved, untrained_head
from selfspec.decoding.backend import Backend
from selfspec.loading.base import load_base
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.task import PolledTask
from selfspec.utils.machine import emulates_bfloat16

VOCABULARY = 16  # so few that even an untrained head's tree often holds the right token
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "qwen3_5_text": {"head_dim": 32, "linear_num_value_heads": 4, **DELTA_NET},
}
TREE: dict[str, Any] = {"speculation": "tree", "draft_length": 3, "draft_size": 15}
SHORT = 12  # tokens of a prompt
LONG = 1100  # so many that a GPU splits attention over them
CROWD = (SHORT, 3, 40, 7, 25)  # tokens of each prompt
NEW_TOKENS = 24
WORST_ROUNDING = 2.0  # times stock's own error in 16 bits


class WrongResult(Exception):
    pass


class NoGraphs(Exception):
    pass


def recorder_of(backend: Backend) -> Recorder | None:
    return backend.recorder if isinstance(backend, CudaBackend) else None


def require_graphs(model: SelfSpecModel) -> None:
    """On CUDA, eager rounds give the right text, so nothing else would show that most of the speed is lost."""
    backend = runtime_of(model).backend
    if backend.parts.device.type != "cuda" or backend.options.compile is False:
        return
    recorder = recorder_of(backend)
    if recorder is None or recorder.failures:
        raise NoGraphs("some rounds are not replayed as CUDA graphs, and a notice above says why")


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]  # says what it found, or raises


def list_checks(device: torch.device, compile: bool | None) -> Iterator[Check]:
    @cache
    def pair(family: str, is_eager: bool = False) -> tuple[PreTrainedModel, SelfSpecModel]:
        if not is_eager:
            return _load_pair(family, device, torch.float32, compile, pack=not compile)
        with _no_notices():  # this path is slow on purpose
            return _load_pair(family, device, torch.float32, False, pack=False)

    def tokens(family: str, lengths: list[int], ours: dict[str, Any], is_eager: bool = False, **call: Any) -> str:
        return _compare_tokens(*pair(family, is_eager), lengths, ours, call)

    yield Check("plain steps", partial(tokens, "llama", [SHORT], {"speculation": "off"}))
    yield Check("trees, greedy", partial(tokens, "llama", [SHORT], TREE))
    sampled: dict[str, Any] = {"do_sample": True, **LLAMA}
    yield Check("trees, sampled", partial(tokens, "llama", [SHORT], TREE, **sampled))
    penalised: dict[str, Any] = {"do_sample": True, "repetition_penalty": 1.1, **QWEN}
    yield Check("auto, sampled with a penalty", partial(tokens, "llama", [SHORT], {}, **penalised))
    yield Check("a batch of three", partial(tokens, "llama", [3, SHORT, 40], TREE))
    yield Check(f"after {LONG:,} tokens", partial(tokens, "llama", [LONG], TREE))
    yield Check("eager rounds, stock modules", partial(tokens, "llama", [SHORT], TREE, True))
    yield Check("a mixture of experts", partial(tokens, "qwen3_moe", [SHORT], TREE))
    yield Check("a hybrid", partial(tokens, "qwen3_5_text", [SHORT], TREE))
    yield Check("a crowd that comes and goes", lambda: _compare_crowd(*pair("llama")))
    yield Check("a crowd on a hybrid", lambda: _compare_crowd(*pair("qwen3_5_text")))
    half = torch.float16 if emulates_bfloat16(device) else torch.bfloat16
    yield Check(f"logits in {str(half).removeprefix('torch.')}", partial(_compare_logits, device, half, compile))


@contextmanager
def _no_notices() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _load_pair(
    family: str, device: torch.device, dtype: torch.dtype, compile: bool | None, pack: bool
) -> tuple[PreTrainedModel, SelfSpecModel]:
    stock = build(family, SMALL | FAMILIES[family], torch.device("cpu"), dtype)
    with saved(lambda: stock) as folder:
        base = load_base(folder, device=device, dtype=dtype, pack=pack)
    return stock.to(device), SelfSpecModel(base, untrained_head(base), compile, remember=False)


def _prompts(lengths: list[int], device: torch.device) -> dict[str, Any]:
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}
    return inputs | {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True}


def _compare_tokens(
    stock: PreTrainedModel, model: SelfSpecModel, lengths: list[int], ours: dict[str, Any], call: dict[str, Any]
) -> str:
    call = _prompts(lengths, stock.device) | call
    torch.manual_seed(0)
    with _no_notices():  # on the optional kernels that stock lacks
        expected = stock.generate(**call).sequences
    for _ in range(2):  # on a GPU the first call records graphs, and the second only replays them
        torch.manual_seed(0)
        output = model.generate(**call, **ours)
        if not torch.equal(output.sequences, expected):
            raise WrongResult("the tokens differ from stock's")
    require_graphs(model)
    return f"stock's tokens, {output.stats.accepted} of {output.stats.new_tokens} drafted"


def _compare_crowd(stock: PreTrainedModel, model: SelfSpecModel) -> str:
    """Each request has its own length, settings and seed, and the last two wait for a place."""
    settings: list[dict[str, Any]] = [{}, {"do_sample": True, **LLAMA}]
    tasks = []
    for number, length in enumerate(CROWD):
        call = settings[number % 2] | {"max_new_tokens": NEW_TOKENS - 3 * number, "speculation": "tree"}
        ids = _prompts([length], stock.device)["input_ids"][0].tolist()
        tasks.append(PolledTask(ids=ids, arguments=call, seed=number))
    answer_all(Scheduler(runtime_of(model), max_running=len(CROWD) - 2), tasks)
    for task in tasks:
        del task.arguments["speculation"]
        ids = torch.tensor([task.ids], device=stock.device)
        torch.manual_seed(task.seed)
        with _no_notices():
            expected = stock.generate(ids, attention_mask=torch.ones_like(ids), **task.arguments)
        if expected[0, len(task.ids) :].tolist() != task.tokens:
            raise WrongResult("the tokens differ from stock's")
    require_graphs(model)
    accepted = sum(task.stats.accepted for task in tasks)
    return f"stock's tokens, {accepted} of {sum(len(task.tokens) for task in tasks)} drafted"


@torch.no_grad()
def _compare_logits(device: torch.device, dtype: torch.dtype, compile: bool | None) -> str:
    """In 16 bits a near-tie may tip either way, so both are measured against float32."""
    stock, model = _load_pair("llama", device, dtype, compile, pack=not compile)
    output = model.generate(**_prompts([LONG], device), **TREE, output_logits=True)
    rounded = stock(output.sequences).logits[0, LONG - 1 : -1].float()
    exact = stock.float()(output.sequences).logits[0, LONG - 1 : -1]
    ratio = float((torch.cat(output.logits) - exact).norm() / (rounded - exact).norm())
    if not ratio <= WORST_ROUNDING:
        raise WrongResult(f"{ratio:.1f} times stock's rounding error")
    require_graphs(model)
    return f"{ratio:.2f} times stock's rounding error"
