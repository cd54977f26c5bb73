"""Lends the kernel's rounded matmuls to a head while it learns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.backends.cpu.kernel.formats import PlainPanels
from selfspec.backends.cpu.kernel.interface import ENUMS
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.matrices import KernelMatrix
from selfspec.backends.cpu.views import rounded
from selfspec.hf.packed import ExpertMatrices
from selfspec.utils.machine import has_fast_bfloat16

SHORTEST_SIDE = 256  # a thinner matmul would not repay copying its factors
INPUT_STEP = 16  # the kernel rounds only multiples of so many inputs


@contextmanager
def fast_matmuls(device: torch.device) -> Iterator[None]:
    """Gives large matmuls to the kernel's 16-bit integers, on CPUs that have no bf16 arithmetic.

    It covers the forward pass, the backward pass and the optimiser alike.
    """
    library = load_library() if device.type == "cpu" and not has_fast_bfloat16(device) else None
    if library and library.can_round():
        with _KernelMatmuls(library):
            yield
    else:
        yield


def round_experts(head: nn.Module) -> None:
    """Rounds the products of the packed experts that a head shares with the model. The model's stay exact."""
    for name, part in list(head.named_modules()):
        if isinstance(part, ExpertMatrices):
            head.set_submodule(name, rounded(part))


class _KernelMatmuls(TorchDispatchMode):
    def __init__(self, library: Any) -> None:
        super().__init__()
        self.library = library

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.mm.default and _suits(*args):
            return self._multiply(*args)
        if operator is torch.ops.aten.addmm.default and _suits(*args[1:]) and kwargs.get("beta") != 0:
            result = self._multiply(*args[1:]).mul_(kwargs.get("alpha", 1))
            return result.add_(args[0], alpha=kwargs.get("beta", 1))
        return operator(*args, **kwargs)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if missing := -len(right) % INPUT_STEP:
            left = F.pad(left, (0, missing))
            right = F.pad(right, (0, 0, 0, missing))
        return KernelMatrix(PlainPanels(self.library, right.T), precision=ENUMS.ROUNDED)(left)


def _suits(left: Tensor, right: Tensor) -> bool:
    return left.dtype == right.dtype == torch.float32 and min(*left.shape, *right.shape) >= SHORTEST_SIDE
