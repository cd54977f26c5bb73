"""Holds a freshly loaded kernel's matmuls to PyTorch's, in every format and every arithmetic.

A packed model's own forward runs on the same matmuls as its backend, so comparing the two cannot show a fault of a
compiler or a CPU in them.
"""

from itertools import product
from typing import Any

import torch

from selfspec.backends.cpu.kernel.formats import FLOATS, GroupPanels, Panels, PlainPanels, TwelvePanels
from selfspec.backends.cpu.kernel.interface import ENUMS, check, count_threads, pointer

OUTPUTS = 72  # several panels and a part of one
INPUTS = 96  # a width that AMX takes
ROWS = (1, 5, 13, 41, 70)  # a step, two trees, a prompt that overflows a tile of AMX, and one past MASKED_ROWS
PRECISIONS = ("IN_ORDER", "ROUNDED", "UNROUNDED")
EXACT = 1e-5  # of a row's norm
ROUNDED = 0.02  # inputs in 8 bits are off by 0.5%


def find_wrong_matmul(library: Any) -> str | None:
    """Describes the first matmul that gives a wrong result, if any does."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        weight = torch.randn(OUTPUTS, INPUTS, generator=generator, dtype=torch.float32).bfloat16()
        x = torch.randn(max(ROWS), INPUTS, generator=generator, dtype=torch.float32)
        formats: dict[str, Panels] = {str(dtype): PlainPanels(library, weight.to(dtype)) for dtype in FLOATS}
        formats["12 bits"] = TwelvePanels(library, weight)
        formats |= {f"{bits} bits": GroupPanels.of(formats["12 bits"], bits) for bits in (4, 8)}
        for name, panels in formats.items():
            is_quantized = isinstance(panels, GroupPanels)
            expected = x.double() @ (panels.dense() if is_quantized else weight).double().T
            for rows, precision in product(ROWS, PRECISIONS):
                y = _multiply(x[:rows], panels, getattr(ENUMS, precision))
                errors = (y - expected[:rows]).norm(dim=1) / expected[:rows].norm(dim=1)
                rounds = precision != "UNROUNDED" if is_quantized else precision == "ROUNDED"
                if not errors.max() <= (ROUNDED if rounds else EXACT):
                    return f"a matmul of {rows} rows with weights in {name} is off by {errors.max():.2%}"
    return None


def _multiply(x: torch.Tensor, panels: Panels, precision: int) -> torch.Tensor:
    y = x.new_empty(len(x), OUTPUTS)
    arrays = pointer(y, y.shape), pointer(x, x.shape)
    check(panels.library.linear(*arrays, len(x), panels.describe(), count_threads(), precision))
    return y
