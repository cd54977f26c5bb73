"""Turns PyTorch code for one token into a program for the kernel, by watching it run.

Every tensor that the code makes becomes a stretch of the token's scratch memory. A view costs nothing, since PyTorch
works out its strides. Any other tensor is a weight, which the program reads where it lies. Code that does anything
else, such as branching on a value, is not understood.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.backends.cpu.kernel.interface import ENUMS
from selfspec.backends.cpu.kernel.programs import Builder, Number, Operation
from selfspec.backends.traced import NotUnderstood

DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool)  # whose values a float32 holds
PASSED_ON = ("_unsafe_view", "arange", "scalar_tensor")  # a view, and constants
TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}  # the result shows them

Lowering = Callable[..., object]  # of the builder, the operator's result, and its arguments
LOWERINGS: dict[str, Lowering] = {}


class Tracer(Builder, TorchDispatchMode):
    """Within `with`, each of PyTorch's operators adds the operations that compute it."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        kwargs = kwargs or {}
        if function.is_view or name in PASSED_ON:
            return function(*args, **kwargs)
        if name == "repeat" and set(args[1]) == {1} and not self.is_traced(args[0]):  # GPT-J's table, for each row
            return args[0].view((1,) * (len(args[1]) - args[0].ndim) + args[0].shape)
        lower = LOWERINGS.get(name.removesuffix("_"))
        if lower is None:
            raise NotUnderstood("branches on a value" if name == "_local_scalar_dense" else f"calls {name}")
        if name.endswith("_") and not self.is_traced(args[0]):
            raise NotUnderstood("changes its own weights")
        if unknown := kwargs and sorted(kwargs.keys() - TENSOR_OPTIONS - inspect.signature(lower).parameters.keys()):
            raise NotUnderstood(f"calls {name} with {unknown[0]}")
        result = function(*args, **kwargs)
        for tensor in result if isinstance(result, tuple) else [result]:
            if tensor.dtype not in DTYPES:
                raise NotUnderstood(f"computes in {tensor.dtype}")
            self.register(tensor)
        lower(self, result, *args, **{key: value for key, value in kwargs.items() if key not in TENSOR_OPTIONS})
        return result


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _directly(kind: int) -> Lowering:
    return lambda to, y, *inputs: to.map(kind, *inputs, out=y)


SAME_IN_THE_KERNEL = {
    **{name: name.upper() for name in ("exp", "log", "sqrt", "rsqrt", "cos", "sin", "floor", "where")},
    **{name: name.upper() for name in ("sigmoid", "silu", "tanh")},
    **{"mul": "MULTIPLY", "maximum": "MAXIMUM", "minimum": "MINIMUM", "clamp_min": "MAXIMUM", "clamp_max": "MINIMUM"},
    **{"lt": "LESS", "eq": "EQUAL", "clone": "COPY"},
}
LOWERINGS |= {name: _directly(getattr(ENUMS, kind)) for name, kind in SAME_IN_THE_KERNEL.items()}
LOWERINGS |= {
    "neg": lambda to, y, x: to.map(ENUMS.MULTIPLY, x, -1, out=y),
    "abs": lambda to, y, x: to.map(ENUMS.MAXIMUM, x, to.map(ENUMS.MULTIPLY, x, -1), out=y),
    "relu": lambda to, y, x: to.map(ENUMS.MAXIMUM, x, 0, out=y),
    "reciprocal": lambda to, y, x: to.map(ENUMS.DIVIDE, 1, x, out=y),
    "expm1": lambda to, y, x: to.map(ENUMS.SUBTRACT, to.map(ENUMS.EXP, x), 1, out=y),
    "log1p": lambda to, y, x: to.map(ENUMS.LOG, to.map(ENUMS.ADD, x, 1), out=y),
    "gt": lambda to, y, a, b: to.map(ENUMS.LESS, b, a, out=y),
    "masked_fill": lambda to, y, x, mask, value: to.map(ENUMS.WHERE, mask, value, x, out=y),
    "add": lambda to, y, a, b, alpha=1: to.map(ENUMS.ADD, a, _times(to, b, alpha), out=y),
    "sub": lambda to, y, a, b, alpha=1: to.map(ENUMS.SUBTRACT, a, _times(to, b, alpha), out=y),
    "rsub": lambda to, y, a, b, alpha=1: to.map(ENUMS.SUBTRACT, b, _times(to, a, alpha), out=y),
    "div": lambda to, y, a, b: to.map(ENUMS.DIVIDE, a, b, out=y),
    "floor_divide": lambda to, y, a, b: to.map(ENUMS.FLOOR, to.map(ENUMS.DIVIDE, a, b), out=y),
    "copy": lambda to, y, _, x, *__: _cast(to, y, x),
    "fill": lambda to, y, _, value: to.map(ENUMS.COPY, value, out=y),
    "full": lambda to, y, _, value: to.map(ENUMS.COPY, value, out=y),
}
LOWERINGS |= dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda to, y, *_: to.map(ENUMS.COPY, 0, out=y))
LOWERINGS |= dict.fromkeys(("ones", "ones_like", "new_ones"), lambda to, y, *_: to.map(ENUMS.COPY, 1, out=y))
# Zeros are good indices while the code is watched.
LOWERINGS |= dict.fromkeys(("empty", "empty_like", "new_empty"), lambda to, y, *_: y.zero_())


def _times(to: Builder, x: Number, factor: float) -> Number:
    return x if factor == 1 else to.map(ENUMS.MULTIPLY, x, factor)


@lowers("bitwise_not", "logical_not")
def _not(to: Builder, y: Tensor, x: Tensor) -> None:
    if y.dtype != torch.bool:
        raise NotUnderstood("inverts the bits of a number")
    to.map(ENUMS.EQUAL, x, 0, out=y)


@lowers("_to_copy")
def _cast(to: Builder, y: Tensor, x: Tensor) -> None:
    if y.dtype == torch.bool:
        to.map(ENUMS.WHERE, x, 1, 0, out=y)
    elif x.is_floating_point() and not y.is_floating_point():
        raise NotUnderstood("rounds to whole numbers")
    else:
        to.map(ENUMS.COPY, x, out=y)


@lowers("gelu")
def _gelu(to: Builder, y: Tensor, x: Tensor, approximate: str = "none") -> None:
    to.map(ENUMS.GELU_TANH if approximate == "tanh" else ENUMS.GELU, x, out=y)


@lowers("softplus")
def _softplus(to: Builder, y: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    if threshold < 20:
        raise NotUnderstood("calls softplus with a low threshold")
    to.map(ENUMS.DIVIDE, to.map(ENUMS.SOFTPLUS, _times(to, x, beta)), beta, out=y)


@lowers("pow")
def _power(to: Builder, y: Tensor, x: Number, exponent: Number) -> None:
    number = None if isinstance(exponent, Tensor) else exponent
    if number in (2, 3):
        to.map(ENUMS.MULTIPLY, x, x if number == 2 else to.map(ENUMS.MULTIPLY, x, x), out=y)
    else:
        to.map(ENUMS.POWER, x, exponent, out=y)


@lowers("clamp")
def _clamp(to: Builder, y: Tensor, x: Tensor, min: Number | None = None, max: Number | None = None) -> None:
    raised = x if min is None else to.map(ENUMS.MAXIMUM, x, min)
    to.map(ENUMS.MINIMUM, raised, math.inf if max is None else max, out=y)


@lowers("cat")
def _concatenate(to: Builder, y: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    for part, place in zip(parts, y.split([part.shape[dim] for part in parts], dim), strict=True):
        to.map(ENUMS.COPY, part, out=place)


@lowers("stack")
def _stack(to: Builder, y: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    _concatenate(to, y, [part.unsqueeze(dim) for part in parts], dim)


@lowers("repeat")
def _repeat(to: Builder, y: Tensor, x: Tensor, counts: Sequence[int]) -> None:
    x = x.view((1,) * (len(counts) - x.ndim) + x.shape)
    places = y.view([size for pair in zip(counts, x.shape, strict=True) for size in pair])
    to.map(ENUMS.COPY, x[(None, slice(None)) * x.ndim], out=places)


def _along(to: Builder, kind: int, x: Tensor, dim: int, y: Tensor, *places: Tensor, count: int = 0) -> None:
    """Adds an operation on whole lines of `x`."""
    x = to.dense(x.movedim(dim, -1), 1)
    lines = [y.movedim(dim, -1), x, *(part.movedim(dim, -1) for part in places)]
    if count > 1 and lines[0].stride(-1) != 1:
        raise NotUnderstood("sorts along an inner axis")
    to.emit(kind, x.shape, [(line, line.stride()) for line in lines], keeps_last_axis=True, index=count)


@lowers("sum")
def _sum(to: Builder, y: Tensor, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> None:
    if dim is None or len(dim) != 1:
        raise NotUnderstood("sums over several axes")
    root = to.square_root_of(x)  # as in every norm, whose squares then need not be written
    sums = y if keepdim else y.unsqueeze(dim[0])
    if root is None:
        _along(to, ENUMS.SUM, x, dim[0], sums)
    else:
        _along(to, ENUMS.SUM_OF_SQUARES, root, dim[0], sums)


@lowers("mean")
def _mean(to: Builder, y: Tensor, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> None:
    _sum(to, y, x, dim, keepdim)
    to.map(ENUMS.DIVIDE, y, x.numel() // y.numel(), out=y)


def _line_sums(to: Builder, kind: int, x: Tensor, dim: int) -> Tensor:
    sums = to.new(*x.narrow(dim, 0, 1).shape)
    _along(to, kind, x, dim, sums)
    return sums


@lowers("linalg_vector_norm")
def _length(to: Builder, y: Tensor, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False) -> None:
    if ord != 2 or dim is None or len(dim) != 1:
        raise NotUnderstood("takes another norm than a vector's length")
    to.map(ENUMS.SQRT, _line_sums(to, ENUMS.SUM_OF_SQUARES, x, dim[0]).view(y.shape), out=y)


@lowers("native_layer_norm")
def _layer_norm(
    to: Builder, results: Any, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float
) -> None:
    if len(shape) != 1:
        raise NotUnderstood("normalises over several axes")
    centred = to.map(ENUMS.SUBTRACT, x, to.map(ENUMS.DIVIDE, _line_sums(to, ENUMS.SUM, x, -1), shape[0]))
    variance = to.map(ENUMS.DIVIDE, _line_sums(to, ENUMS.SUM_OF_SQUARES, centred, -1), shape[0])
    normed = to.map(ENUMS.MULTIPLY, centred, to.map(ENUMS.RSQRT, to.map(ENUMS.ADD, variance, epsilon)))
    scaled = normed if weight is None else to.map(ENUMS.MULTIPLY, normed, weight)
    to.map(ENUMS.COPY, scaled if bias is None else to.map(ENUMS.ADD, scaled, bias), out=results[0])


@lowers("topk")
def _top_k(
    to: Builder, results: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    if not largest:
        raise NotUnderstood("looks for the smallest values")
    _along(to, ENUMS.TOP_K, x, dim, *results, count=k)


@lowers("max")
def _largest(to: Builder, results: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> None:
    if not isinstance(dim, int):
        raise NotUnderstood("takes the largest of a whole tensor")
    _top_k(to, [part if keepdim else part.unsqueeze(dim) for part in results], x, 1, dim)


@lowers("_softmax")
def _softmax(to: Builder, y: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    tops = [to.new(*x.narrow(dim, 0, 1).shape) for _ in range(2)]
    _top_k(to, tops, x, 1, dim)
    weights = to.map(ENUMS.EXP, to.map(ENUMS.SUBTRACT, x, tops[0]))
    to.map(ENUMS.DIVIDE, weights, _line_sums(to, ENUMS.SUM, weights, dim), out=y)


def _by_places(to: Builder, kind: int, y: Tensor, x: Number, dim: int, places: Tensor) -> None:
    """The indexed tensor's axis `dim` is stepped along by `places`, and not by the loop."""
    indexed = y if kind == ENUMS.SCATTER else x
    assert isinstance(indexed, Tensor)
    operands = [(part, list(part.stride()) if isinstance(part, Tensor) else [0] * y.ndim) for part in (y, x, places)]
    _, indexed_strides = operands[0 if kind == ENUMS.SCATTER else 1]
    indexed_strides[dim] = 0
    to.emit(kind, places.shape, [*operands, (indexed.shape[dim], [0] * y.ndim)], index=indexed.stride(dim))


@lowers("gather")
def _gather(to: Builder, y: Tensor, x: Tensor, dim: int, places: Tensor) -> None:
    _by_places(to, ENUMS.GATHER, y, x, dim, places)


@lowers("scatter")
def _scatter(to: Builder, y: Tensor, x: Tensor, dim: int, places: Tensor, source: Number) -> None:
    _by_places(to, ENUMS.SCATTER, to.map(ENUMS.COPY, x, out=y), source, dim, places)


@lowers("embedding")
def _rows(to: Builder, y: Tensor, table: Tensor, places: Tensor, *_: Any) -> None:
    lines = y.view(places.numel(), -1)
    _gather(to, lines, table.view(len(table), -1), 0, to.dense(places).view(-1, 1).expand_as(lines))


@lowers("index")
def _index(to: Builder, y: Tensor, table: Tensor, places: Sequence[Tensor | None]) -> None:
    if len(places) != 1 or places[0] is None or places[0].dtype == torch.bool or not y.is_contiguous():
        raise NotUnderstood("indexes a tensor by a mask, or along an inner axis")
    _rows(to, y, table, places[0])


@lowers("mm")
def _matmul(to: Builder, y: Tensor, x: Tensor, weights: Tensor) -> None:
    if len(x) != 1 or to.is_traced(weights) or not weights.T.is_contiguous():
        raise NotUnderstood("multiplies by a matrix that is not a linear layer's")
    operands = to.operand(y), to.operand(to.dense(x)), to.operand(weights)
    to.operations.append(Operation(ENUMS.DENSE_MATMUL, (1, *weights.T.shape), *operands))


@lowers("addmm")
def _linear(to: Builder, y: Tensor, bias: Tensor, x: Tensor, weights: Tensor) -> None:
    _matmul(to, y, x, weights)
    to.map(ENUMS.ADD, y, bias, out=y)
