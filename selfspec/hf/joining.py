"""Linear layers that read the same input, run as one matmul. A GPU reads one large matrix faster than three small.

The layers stay as they are, except that their weights lie side by side in one tensor.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.hf.changes import is_stock

SIBLINGS = (("gate_proj", "up_proj"), ("q_proj", "k_proj", "v_proj"))
MOST_WASTE = 0.05  # of the model's size, in gaps that the old weights leave in the allocator's memory


def sibling_groups(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Yields the groups of its children that could share a matmul."""
    for names in SIBLINGS:
        group: dict[str, Any] = {name: module._modules.get(name) for name in names}
        if all(type(part) is nn.Linear and is_stock(part) for part in group.values()):
            forms = {(p.in_features, p.bias is None, p.weight.dtype, p.weight.device) for p in group.values()}
            if len(forms) == 1 and all(type(part.weight) is nn.Parameter for part in group.values()):
                yield group


@torch.no_grad()
def join_weights(model: nn.Module) -> None:
    """Joins them in place, one group at a time, so that the model is never held twice."""
    groups = [list(group.values()) for module in model.modules() for group in sibling_groups(module)]
    most = _reserved(model) + MOST_WASTE * sum(weight.nbytes for weight in model.parameters())
    for linears in groups:
        for name in ("weight",) if linears[0].bias is None else ("weight", "bias"):
            tensors = [getattr(linear, name) for linear in linears]
            try:
                joined = torch.cat(tensors)
            except torch.OutOfMemoryError:
                return
            for tensor, part in zip(tensors, joined.split(list(map(len, tensors))), strict=True):
                tensor.data = part
        if _reserved(model) > most:
            torch.cuda.empty_cache()
            if _reserved(model) > most:
                return


def _reserved(model: nn.Module) -> int:
    devices = {weight.device for weight in model.parameters() if weight.is_cuda}
    return sum(map(torch.cuda.memory_reserved, devices))


def share_matmuls(clone: nn.Module) -> None:
    """Changes a shallow copy of a module, so that children whose weights lie side by side share one matmul."""
    for group in sibling_groups(clone):
        linears = list(group.values())
        weight = _as_one([linear.weight for linear in linears])
        bias = None if linears[0].bias is None else _as_one([linear.bias for linear in linears])
        if weight is not None and (bias is None) == (linears[0].bias is None):
            matmul = _SharedMatmul(weight, bias, [len(linear.weight) for linear in linears])
            clone._modules.update({name: _Share(matmul, place) for place, name in enumerate(group)})


def _as_one(tensors: list[Tensor]) -> Tensor | None:
    """Returns a view of them all, if they follow one another in one storage."""
    first = tensors[0].detach()
    offset = tensors[0].storage_offset()
    for tensor in tensors:
        is_beside = tensor.untyped_storage() is first.untyped_storage() and tensor.storage_offset() == offset
        if not (is_beside and tensor.is_contiguous()):
            return None
        offset += tensor.numel()
    return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


class _SharedMatmul:
    """The first sibling that is called computes the outputs of all."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sizes: list[int]) -> None:
        self.weight = weight
        self.bias = bias
        self.sizes = sizes
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # each sibling's input and output

    def output(self, place: int, x: Tensor) -> Tensor:
        if place not in self._waiting or self._waiting[place][0] is not x:
            outputs = F.linear(x, self.weight, self.bias).split(self.sizes, -1)
            self._waiting = {sibling: (x, output) for sibling, output in enumerate(outputs)}
        return self._waiting.pop(place)[1]


class _Share(nn.Module):
    def __init__(self, matmul: _SharedMatmul, place: int) -> None:
        super().__init__()
        self.matmul = matmul
        self.place = place
        self.weight = matmul.weight.split(matmul.sizes)[place]

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul.output(self.place, x)
