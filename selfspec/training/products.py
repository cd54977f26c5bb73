"""Gives the head's large products to the kernel's 16-bit integers, on CPUs that have no bf16 arithmetic."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.kernel.formats import PlainPanels
from selfspec.kernel.library import load_library, rounded_products
from selfspec.kernel.matrices import KernelMatrix
from selfspec.system.machine import has_fast_bfloat16

SHORTEST_SIDE = 256  # a thinner product would not repay copying its factors
INPUT_STEP = 16  # the kernel rounds only multiples of so many inputs


@contextlib.contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """Covers the forward pass, the backward pass and the optimiser alike."""
    library = load_library() if device.type == "cpu" and not has_fast_bfloat16(device) else None
    if library and library.can_round():
        with rounded_products(), _KernelProducts(library):
            yield
    else:
        yield


class _KernelProducts(TorchDispatchMode):
    def __init__(self, library: Any) -> None:
        super().__init__()
        self.library = library

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.mm.default and _suits(*args):
            return self._multiply(*args)
        if operator is torch.ops.aten.addmm.default and _suits(*args[1:]) and kwargs.get("beta") != 0:
            product = self._multiply(*args[1:]).mul_(kwargs.get("alpha", 1))
            return product.add_(args[0], alpha=kwargs.get("beta", 1))
        return operator(*args, **kwargs)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if missing := -len(right) % INPUT_STEP:
            left, right = F.pad(left, (0, missing)), F.pad(right, (0, 0, 0, missing))
        return KernelMatrix(PlainPanels(self.library, right.T))(left)


def _suits(left: Tensor, right: Tensor) -> bool:
    return left.dtype == right.dtype == torch.float32 and min(*left.shape, *right.shape) >= SHORTEST_SIDE
