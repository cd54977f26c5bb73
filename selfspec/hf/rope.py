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
    """Returns the most tokens that a text can have before its earlier ones are turned otherwise, if they ever are."""
    short = _first_rotations(rotary, 2)

    def has_changed(length: int) -> bool:
        return not all(map(torch.equal, _first_rotations(rotary, length), short))

    try:
        if not has_changed(LONGEST):
            return None
    except IndexError:  # it looks its rotations up in a table
        return None
    return bisect_left(range(LONGEST), True, lo=2, key=has_changed) - 1


def _first_rotations(rotary: Any, length: int) -> list[Tensor]:
    """Returns the rotations of position 1 in a text of this length, for each type of layer."""
    forward = type(rotary).forward
    clone = _copy_to_cpu(rotary)
    like = torch.zeros(1, 2, 1, dtype=torch.float32, device="cpu")
    is_by_type = "layer_type" in inspect.signature(forward).parameters
    rotations = []
    for layer_type in [(name,) for name in rotary.rope_type] if is_by_type else [()]:
        for last in (1, length - 1):  # a short text first, since an earlier long one may have left its frequencies
            result = forward(clone, like, torch.tensor([[1, last]], device="cpu"), *layer_type)
        rotations += [part[:, 0] for part in (result if isinstance(result, tuple) else [result])]
    return rotations


def _copy_to_cpu(rotary: Any) -> Any:
    """A rope that changes rewrites its frequencies, and on a GPU an index out of range would end the process."""
    clone = copy.copy(rotary)
    containers = {name: value for name, value in vars(rotary).items() if isinstance(value, dict | set)}
    vars(clone).update({name: value.copy() for name, value in containers.items()})
    for table in (vars(clone), clone._buffers):
        table.update({name: value.to("cpu", copy=True) for name, value in table.items() if isinstance(value, Tensor)})
    return clone
