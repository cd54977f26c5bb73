"""What decoding costs on a GPU, on random weights in the shapes of real models. It downloads nothing.

Random weights say nothing about acceptance, so these are costs, not a speed-up. `--shapes tiny` runs anywhere.
"""

import argparse
import gc
import random
import time
from statistics import median

import torch
from common import SHAPES, print_markdown, random_model

from selfspec.adapter.config import AdapterConfig, Base, take_fingerprint
from selfspec.adapter.files import Adapter
from selfspec.bench.limits import read_bandwidth, streamed_bytes
from selfspec.generation.timing import time_generation
from selfspec.heads.base import HeadSpec
from selfspec.heads.exit import ExitHead
from selfspec.model import SelfSpecModel
from selfspec.models.parts import ModelParts
from selfspec.training.student import Student
from selfspec.utils.machine import best_device, describe

SHORT, LONG = 128, 8000  # tokens of a prompt
GREEDY = {"do_sample": False, "repetition_penalty": 1.0}
OFF, TREE = {"speculation": "off"}, {"speculation": "tree", "draft_length": 4, "draft_size": 31}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
parser.add_argument("--tiny", action="store_const", dest="shapes", const=["tiny"], help="the same as --shapes tiny")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
parser.add_argument("--new-tokens", type=int, default=128)
options, device, lengths = parser.parse_args(), best_device(), random.Random(0)
if device.type != "cuda" and options.shapes != ["tiny"]:
    parser.error("There is no CUDA device here. --shapes tiny runs anywhere.")


def allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if device.type == "cuda" else 0


def useless_head(base: torch.nn.Module) -> Adapter:
    """It is untrained, but claims a trained head's rates: `auto` plans for a large tree, and must find out."""
    parts, size = ModelParts(base), base.config.vocab_size
    spec = HeadSpec(layer=1, rank=128, greedy_rates=[0.6, 0.11, 0.05, 0.03, 0.02, 0.015, 0.01, 0.01])
    origin = Base(name=None, fingerprint=take_fingerprint(parts))
    config = AdapterConfig(base=origin, exits=[spec], default_exit=1, vocabulary=size // 8)
    return Adapter(
        config, {1: Student(ExitHead(parts, spec), None).head.stored_tensors()}, torch.zeros(size, dtype=torch.int32)
    )


def measure(model: torch.nn.Module, context: int, new_tokens: int, **arguments: object) -> tuple[float, float, float]:
    """Milliseconds for the first token, a round and a token: medians of three calls, after one to warm up.

    Every call has a new prompt of a new length.
    """
    times = []
    for _ in range(4):
        prompt = torch.randint(model.config.vocab_size, (1, context - lengths.randrange(32)), device=device)
        run = time_generation(model.generate, prompt, new_tokens, **arguments)
        rounds = run.stats.rounds - 1 if run.stats else run.decoded
        times.append((run.first_token_seconds, run.decoding_seconds / rounds, run.decoding_seconds / run.decoded))
    first, round, token = (1000 * median(column) for column in zip(*times[1:], strict=True))
    return first, round, token


def report(shape: str, bandwidth: float) -> None:
    base = random_model(shape, device)
    adapter, before, start = useless_head(base), allocated(), time.perf_counter()
    model = SelfSpecModel(base, adapter, options.compile)
    loading, head = time.perf_counter() - start, allocated() - before
    tokens, few = options.new_tokens, options.new_tokens // 4
    times = {
        "a plain step, greedy": measure(model, SHORT, tokens, **OFF, **GREEDY),
        "a plain step, sampling": measure(model, SHORT, tokens, **OFF),
        "depth 4 and 32 nodes, greedy": measure(model, SHORT, few, **TREE, **GREEDY),
        "depth 4 and 32 nodes, sampling": measure(model, SHORT, few, **TREE),
        "auto with a useless head, sampling": measure(model, SHORT, 2 * tokens),
        "stock, sampling": measure(base, SHORT, few),
        f"a plain step after {LONG:,} tokens": measure(model, LONG, few, **OFF),
        f"depth 4 and 32 nodes after {LONG:,} tokens": measure(model, LONG, few, **TREE),
        f"stock after {LONG:,} tokens": measure(base, LONG, few // 2),
    }
    print_markdown((shape, "first token, ms", "a round, ms"), [(name, *row[:2]) for name, row in times.items()])
    step, sampled_step, tree, sampled_tree, auto, stock, *_ = (row[1] for row in times.values())
    weights = sum(weight.nbytes for weight in base.parameters())
    print(f"A plain step runs at {1000 * streamed_bytes(base) / bandwidth / step:.0%} of the bandwidth limit.")
    print(f"With nothing to draft, the default path is {stock / auto:.1f} times as fast as stock.")
    print(f"The tree costs {tree / step:.2f} plain steps, and {sampled_tree / sampled_step:.2f} when sampling.")
    print(f"Wrapping took {loading:.1f} s, and {head / weights:.1%} of the model's memory.\n")


limit = read_bandwidth(device)
print(f"{describe(device)}, torch {torch.__version__}: it reads {limit / 1e9:.0f} GB/s.\n")
for name in options.shapes:
    report(name, limit)
