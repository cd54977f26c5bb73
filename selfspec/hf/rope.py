"""How a rope turns a query, and the length at which the model's own starts to depend on the length."""

import copy
import inspect
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

LONGEST = 1 << 24  # tokens


class Rope(NamedTuple):
    angles: Callable[[Tensor], Tensor]  # takes each angle once from the model's table of cosines or sines
    turns_neighbours: bool  # otherwise a feature of the first half turns with one of the second


ROPES = {
    "llama": Rope(lambda table: table[..., : table.shape[-1] // 2], False),
    "gpt_oss": Rope(lambda table: table, False),
    "glm": Rope(lambda table: table[..., : table.shape[-1] // 2], True),
    "cohere": Rope(lambda table: table[..., ::2], True),
}


def rotate(queries: Tensor, rotations: tuple[Tensor, Tensor], name: str) -> Tensor:
    """Turns queries, [rows, heads, tokens, size], as the family of that name does. Their last features may stay."""
    rope = ROPES[name]
    cos, sin = (rope.angles(table)[:, None] for table in rotations)
    size = 2 * cos.shape[-1]
    axis = -1 if rope.turns_neighbours else -2
    x, y = queries[..., :size].unflatten(-1, (-1, 2) if rope.turns_neighbours else (2, -1)).unbind(axis)
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
    return turned if size == queries.shape[-1] else torch.cat([turned, queries[..., size:]], -1)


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
