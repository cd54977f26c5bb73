"""Costs of a round on random weights in the shape of Llama-3.1-8B. It downloads nothing.

Random weights say nothing about acceptance, so these are costs, not a speed-up. `--tiny` checks the script itself.
"""

import argparse
import itertools
from collections.abc import Callable

import torch
from common import TrainingParts, print_markdown, seconds
from transformers import AutoModelForCausalLM, LlamaConfig

from selfspec import SelfSpecModel
from selfspec.adapter.config import AdapterConfig, Base, Exit
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import take_fingerprint
from selfspec.benchmarking.limits import read_bandwidth, streamed_bytes
from selfspec.decoding.methods import Method
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Plan
from selfspec.drafting.offers import Hints
from selfspec.runtime.machine import best_device, describe
from selfspec.runtime.probe import choose_runner
from selfspec.timing import time_generation
from selfspec.training.scripts import Read, Write

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
TINY = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
CONTEXT, NEW_TOKENS = 128, 64

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--tiny", action="store_true")
tiny, device = options.parse_args().tiny, best_device()
on_cuda = device.type == "cuda"
if not (on_cuda or tiny):
    options.error("There is no CUDA device here. --tiny runs anywhere.")


def allocated(peak: bool = False) -> int:
    return 0 if not on_cuda else torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()


def train_briefly(base: torch.nn.Module) -> Adapter:
    runner, size = choose_runner(base), base.config.vocab_size
    parts, rows = TrainingParts(runner, Exit(layer=1, rank=128), size // 8), 4 if tiny else 48
    scripts = ([Read([n % size] * 32), Write(128, 1.0, is_answer=True)] for n in itertools.count())
    teacher = seconds(lambda: parts.write(scripts, 256 * rows, rows, set()), device)
    parts.begin()
    head = seconds(parts.learn_one_epoch, device, 2)
    print(f"Training, tokens/s: teacher {256 * rows / teacher:.0f}, one epoch of the head {256 * rows / head:.0f}.")
    print(f"Peak memory while training: {allocated(peak=True) / 1e9:.1f} GB.\n")
    origin = Base(name=None, fingerprint=take_fingerprint(runner))
    config = AdapterConfig(base=origin, exits=[parts.exit], default_exit=1, vocabulary=size // 8)
    return Adapter(config, {1: parts.student.trained_tensors()}, torch.zeros(size, dtype=torch.int32))


def per_round(model: torch.nn.Module, **arguments: object) -> float:
    """After two calls, which compile and record."""
    prompt = torch.arange(CONTEXT, device=device)[None]
    run = [time_generation(model.generate, prompt, NEW_TOKENS, do_sample=False, **arguments) for _ in range(3)][-1]
    return run.decoding_seconds / (run.stats.rounds - 1 if run.stats else run.decoded)


def replayed(work: Callable[[], object]) -> float:
    """Eager kernels replayed as a CUDA graph: free of launch costs, without a compilation for each size."""
    work()
    if on_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        work = graph.replay
    return seconds(work, device, 10)


@torch.no_grad()
def print_cost_curve(model: SelfSpecModel) -> None:
    round = model._engine.round_for(Method("tree"))
    store, ones = round.new_store(1, 256), torch.ones(1, 64, dtype=torch.long, device=device)
    roots, halves = Roots(ones[:, :1], ones[:, :1] * CONTEXT, extent=256), ones / 2

    def verify(tokens: int) -> None:
        plan, hints = Plan(size=tokens - 1, copied=tokens - 1), Hints(ones[:, 1:tokens], halves[:, 1:tokens])
        round.verify(store, roots, *round.draft(store, roots, plan, hints))

    rows = [(f"verifying {n}", 1000 * replayed(lambda n=n: verify(n))) for n in (1, 2, 4, 8, 16, 32, 64)]
    short, long = (replayed(lambda n=n: round.draft(store, roots, Plan(n, 6, 31), Hints())) for n in (2, 4))
    print_markdown(("uncompiled kernels", "ms"), [*rows, ("a draft level of 6 nodes", 500 * (long - short))])


print(describe(device))
bandwidth = read_bandwidth(device)
with device:
    config = LlamaConfig(**TINY if tiny else LLAMA_8B, num_key_value_heads=8, eos_token_id=None, pad_token_id=0)
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_cuda else torch.float32).eval()
weights = sum(weight.nbytes for weight in base.parameters())
adapter = train_briefly(base)
print_cost_curve(SelfSpecModel(base, adapter))

before = allocated()
if on_cuda:
    torch.cuda.reset_peak_memory_stats()
model = SelfSpecModel(base, adapter, compile=True)
head_bytes = allocated() - before
times = {
    "selfspec, a plain step": per_round(model, speculation="off"),
    "selfspec, a round of depth 4 and 32 nodes": per_round(model, speculation="tree", draft_length=4, draft_size=31),
}
peak = allocated(peak=True)
times |= {
    "stock, eager": per_round(base),
    "stock, compiled static cache": per_round(base, cache_implementation="static"),
}
print_markdown(("", "ms"), [(name, 1000 * time) for name, time in times.items()])

step, tree_round, *_ = times.values()
print(
    f"A plain step runs at {streamed_bytes(base) / bandwidth / step:.0%} of the bandwidth limit (target: 70% or more)."
)
print(f"That round costs {tree_round / step:.2f} plain steps (target: 1.6 or less).")
print(f"The head and its buffers take {head_bytes / weights:.1%} of the model's memory (target: 6% or less).")
print(f"Peak memory while generating: {peak / 1e9:.1f} GB, of which the model is {weights / 1e9:.1f} GB.")
