"""Finds the length at which a rope starts to depend on the length, by asking the model's own rotary module."""

import copy
import inspect
from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

LONGEST = 1 << 24  # tokens


@torch.no_grad()
def rope_threshold(rotary: Any) -> int | None:
    """The most tokens that a text can have before its earlier tokens are turned otherwise, if they ever are."""
    short = _first_rotations(rotary, 2)

    def has_changed(length: int) -> bool:
        return not all(map(torch.equal, _first_rotations(rotary, length), short))

    if not has_changed(LONGEST):
        return None
    return bisect_left(range(LONGEST), True, lo=2, key=has_changed) - 1


def _first_rotations(rotary: Any, length: int) -> list[Tensor]:
    """Of position 1 in a text of this length, for each type of layer."""
    clone = copy.copy(rotary)  # such a module rewrites its frequencies
    clone._buffers = copy.deepcopy(rotary._buffers)
    clone._non_persistent_buffers_set = set(rotary._non_persistent_buffers_set)
    forward = type(rotary).forward
    like = torch.zeros(1, 2, 1, dtype=torch.float32, device=next(rotary.buffers(), torch.empty(0)).device)
    is_by_type = "layer_type" in inspect.signature(forward).parameters
    rotations = []
    for layer_type in [(name,) for name in rotary.rope_type] if is_by_type else [()]:
        for last in (1, length - 1):  # a short text first, since an earlier long one may have left its frequencies
            result = forward(clone, like, torch.tensor([[1, last]], device=like.device), *layer_type)
        rotations += [part[:, 0] for part in (result if isinstance(result, tuple) else [result])]
    return rotations
