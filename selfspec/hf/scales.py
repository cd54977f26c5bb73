"""Learns how a family scales its embeddings, and how it scales and caps its logits, by watching its forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Scales = tuple[tuple[Callable[..., Tensor], tuple[float, ...]], ...]  # functions in order, each with its numbers
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "mul": torch.mul,
    "rmul": torch.mul,
    "div": torch.div,
    "truediv": torch.div,
    "tanh": torch.tanh,
}


def apply_scales(scales: Scales, x: Tensor) -> Tensor:
    for function, numbers in scales:
        x = function(x, *numbers)
    return x


class ScaleWatcher(TorchFunctionMode):
    """Within it, the arithmetic with plain numbers on a followed tensor is noted, and the result is followed too.

    Any other operation is taken to change nothing. Where it does, the check of the backend finds that out.
    """

    def __init__(self) -> None:
        super().__init__()
        self._followed: dict[int, tuple[Tensor, Scales]] = {}  # by id; a tensor that is held keeps its own

    def follow(self, tensor: Tensor, scales: Scales = ()) -> Tensor:
        self._followed[id(tensor)] = tensor, scales
        return tensor

    def scales_of(self, tensor: Tensor) -> Scales:
        return self._followed[id(tensor)][1] if id(tensor) in self._followed else ()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if args and id(args[0]) in self._followed and isinstance(result, Tensor):
            scales = self.scales_of(args[0])
            numbers = tuple(args[1:])
            own = FUNCTIONS.get(getattr(function, "__name__", "").strip("_"))
            if own and all(isinstance(number, int | float) for number in numbers) and numbers != (1,):
                scales += ((own, numbers),)
            self.follow(result, scales)
        return result
