"""Fits the teacher's rows, an optimiser step and a buffer to the memory that is free."""

import torch

from selfspec.heads.base import Regimen
from selfspec.heads.learning.recipe import Recipe
from selfspec.hf.parts import ModelParts
from selfspec.training.checkpoint import Sizes
from selfspec.training.teacher import PREFILLED_PER_DECODED
from selfspec.utils.machine import free_memory

BUFFER_SHARE = 0.4  # of the host's free memory


def fit_sizes(
    parts: ModelParts,
    recipe: Recipe,
    taps: int,
    longest: int,
    processes: int = 1,
    regimen: Regimen | None = None,
    prefilled: float = PREFILLED_PER_DECODED,
) -> Sizes:
    """The sizes are powers of two and their halfway points, so that a little more free memory changes nothing.

    The `processes` on this machine share its memory, though each has an accelerator of its own. A buffer holds
    `prefilled` tokens of prompts for each that is learned.
    """
    regimen = regimen or Regimen()
    on_cpu = parts.device.type == "cpu"
    config = parts.config
    host = free_memory(torch.device("cpu")) // processes
    free = host if on_cpu else free_memory(parts.device)
    width = config.hidden_size
    cache = sum(part.heads * (part.key_size + part.value_size) * part.dtype.itemsize for part in parts.shapes)
    slack = 1.5 if on_cpu else 1.1  # a CPU's cache starts small, and growing it copies half
    row = slack * longest * (cache + parts.dtype.itemsize * width * (1 + taps)) + 12 * config.vocab_size
    row += 4 * sum(state.numel() for kind in parts.kinds for state in kind.states)
    step_token = recipe.unroll * (200 * width + 16 * config.vocab_size // 8)  # activations and draft logits
    buffer_token = (1 + prefilled) * 2 * width * (1 + taps)
    most_rows = 48 if on_cpu else 512  # a CPU is busy at a few dozen
    most_in_step = regimen.step_tokens if on_cpu else 4096
    most_in_buffer = regimen.buffer_tokens if on_cpu else 262144
    return Sizes(
        teacher_rows=recipe.teacher_rows or _round_down(0.7 * free / row, 1, most_rows),
        step_tokens=recipe.step_tokens or _round_down(0.5 * free / step_token, 128, most_in_step),
        buffer_tokens=recipe.buffer_tokens or _round_down(BUFFER_SHARE * host / buffer_token, 2048, most_in_buffer),
    )


def _round_down(fits: float, least: int, most: int) -> int:
    steps = [size for power in range(20) for size in (1 << power, 3 << power)]
    return max([least, *(size for size in steps if size <= min(fits, most))])
