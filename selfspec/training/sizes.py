"""Fits batch sizes to the memory that is free."""

import torch

from selfspec.models.parts import ModelParts
from selfspec.system.machine import free_memory
from selfspec.training.checkpoint import Sizes
from selfspec.training.recipe import Recipe
from selfspec.training.teacher import READ_PER_WRITTEN


def fit_sizes(parts: ModelParts, recipe: Recipe, exits: int, longest: int, processes: int = 1) -> Sizes:
    """Powers of two and their halfway points, so that a little more free memory changes nothing.

    The `processes` on this machine share its memory, though each has an accelerator of its own.
    """
    on_cpu, config = parts.device.type == "cpu", parts.config
    host = free_memory(torch.device("cpu")) // processes
    free, width = host if on_cpu else free_memory(parts.device), config.hidden_size
    cache = sum(part.heads * (part.key_size + part.value_size) * part.dtype.itemsize for part in parts.shapes)
    slack = 1.5 if on_cpu else 1.1  # a CPU's cache starts small, and growing it copies half
    row = slack * longest * (cache + parts.dtype.itemsize * width * (1 + exits)) + 12 * config.vocab_size
    row += 4 * sum(state.numel() for kind in parts.kinds for state in kind.states)
    step_token = recipe.unroll * (200 * width + 16 * config.vocab_size // 8)  # activations and draft logits
    buffer_token = (1 + READ_PER_WRITTEN) * 2 * width * (1 + exits)
    return Sizes(
        # A CPU is busy at a few dozen rows, and learns most from many small steps.
        teacher_rows=recipe.teacher_rows or _round_down(0.7 * free / row, 1, 48 if on_cpu else 512),
        step_tokens=recipe.step_tokens or _round_down(0.5 * free / step_token, 128, 1024 if on_cpu else 4096),
        buffer_tokens=recipe.buffer_tokens
        or _round_down(0.25 * host / buffer_token, 2048, 32768 if on_cpu else 262144),
    )


def _round_down(fits: float, least: int, most: int) -> int:
    steps = [size for power in range(20) for size in (1 << power, 3 << power)]
    return max([least, *(size for size in steps if size <= min(fits, most))])
