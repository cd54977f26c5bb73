"""A list of the kernel's operations, laid out in memory and described to C. interface.h says what each one does."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.interface import ENUMS, ffi
from selfspec.backends.traced import NotUnderstood

LINE = 16  # floats in a cache line
AXES = 3  # of an operation
LOOK_BACK = 64  # operations, for a matmul to join
Number = Tensor | float
# Returns an operation's struct, and then all that this points to. It is told whether to read the 4-bit copies.
Details = Callable[[bool], list[Any]]


@dataclass(eq=False)
class Value:
    """It stands for floats that each token has for itself."""

    size: int
    offset: int | None = None  # in its scratch memory


class Operand(NamedTuple):
    source: Value | Tensor | float = 0.0
    offset: int = 0
    strides: tuple[int, ...] = (0, 0, 0)


@dataclass(eq=False)
class Operation:
    kind: int
    sizes: tuple[int, ...]
    y: Operand = field(default_factory=Operand)
    a: Operand = field(default_factory=Operand)
    b: Operand = field(default_factory=Operand)
    c: Operand = field(default_factory=Operand)
    index: int = 0
    details: Details | None = None

    @property
    def values(self) -> list[Value]:
        return [operand.source for operand in (self.y, self.a, self.b, self.c) if isinstance(operand.source, Value)]

    @property
    def results(self) -> list[Any]:
        return [self.y.source, self.b.source] if self.kind == ENUMS.TOP_K else [self.y.source]

    @property
    def writes_cache(self) -> bool:
        return self.kind in (ENUMS.STORE, ENUMS.STORE_NEW, ENUMS.CONVOLVE, ENUMS.SCAN)


class Program:
    def __init__(self, operations: Sequence[Operation], buffers: Sequence[Hashable], output: Value | None) -> None:
        """`buffers` names the parts of a cache that the operations refer to by number."""
        self.operations = _needed(operations, output)
        self.buffers = list(buffers)
        self._homes = _share_memory(self.operations)
        self._output = output and self._homes[output]
        self.output_size = output.size if output else 0
        self._offsets, self._scratch_size = _lay_out(self.operations, self._homes, self._output)
        self.operations = [step for step in self.operations if not self._is_idle(step)]
        self.is_recurrent = any(step.kind in (ENUMS.CONVOLVE, ENUMS.SCAN) for step in self.operations)
        self._kept: list[Any] = []  # what the structs point into

    @cached_property
    def struct(self) -> Any:
        """This is C's `Program`, over the model's own weights."""
        return self._build_struct(in_4_bits=False)

    @cached_property
    def struct_in_4_bits(self) -> Any:
        """This is C's `Program`, over the 4-bit copies of the matrices that have one."""
        return self._build_struct(in_4_bits=True)

    def _build_struct(self, in_4_bits: bool) -> Any:
        fields = []
        for step in self.operations:
            details = step.details(in_4_bits) if step.details else [ffi.NULL]
            self._kept.append(details)
            operands = map(self._describe, (step.y, step.a, step.b, step.c))
            fields.append((step.kind, step.sizes, *operands, step.index, details[0]))
        operations = ffi.new("Operation[]", fields)
        self._kept.append(operations)
        return ffi.new("Program *", [operations, len(fields), self._scratch_size, self.output_size])

    def _is_idle(self, step: Operation) -> bool:
        return step.kind == ENUMS.COPY and self._describe(step.y) == self._describe(step.a)

    def _describe(self, operand: Operand) -> dict[str, Any]:
        source, offset, strides = operand
        if isinstance(source, Tensor):
            return {"space": ENUMS.CONSTANT, "strides": strides, "address": ffi.cast("float *", source.data_ptr())}
        if not isinstance(source, Value):
            return {"space": ENUMS.NUMBER, "number": source}
        home = self._homes[source]
        if home is self._output:
            return {"space": ENUMS.OUTPUT, "strides": strides, "offset": offset}
        return {"space": ENUMS.SCRATCH, "strides": strides, "offset": self._offsets[home] + offset}


def _needed(operations: Sequence[Operation], output: Value | None) -> list[Operation]:
    """Returns the operations on which the output or the cache depends."""
    wanted = {output}
    needed = []
    for step in reversed(operations):
        if step.writes_cache or not wanted.isdisjoint(step.results):
            wanted.update(step.values)
            needed.append(step)
    return needed[::-1]


def _share_memory(operations: Sequence[Operation]) -> dict[Value, Value]:
    """Returns whose memory each value uses. An elementwise result overwrites an input that nothing reads again."""
    last_use = {value: step for step in operations for value in step.values}
    homes: dict[Value, Value] = {}
    for step in operations:
        result = step.y.source
        inputs = (step.a, step.b, step.c)
        if step.kind <= ENUMS.WHERE and isinstance(result, Value) and result not in homes:
            is_whole = step.sizes[0] * step.sizes[1] * step.sizes[2] == result.size
            for old in step.values[1:]:
                is_free = old in homes and old.offset is None and last_use[old] is step and old.size == result.size
                if is_whole and is_free and all(read[1:] == step.y[1:] for read in inputs if read.source is old):
                    homes[result] = homes[old]
        for value in step.values:
            homes.setdefault(value, value)
    return homes


def _lay_out(
    operations: Sequence[Operation], homes: dict[Value, Value], output: Value | None
) -> tuple[dict[Value, int], int]:
    """Gives each home the first offset that is free while it is in use. Also returns the scratch memory's size."""
    last_use = {homes[value]: step for step in operations for value in step.values}
    offsets: dict[Value, int] = {}
    taken: dict[Value, tuple[int, int]] = {}
    size = LINE  # the header's
    for step in operations:
        used = dict.fromkeys(homes[value] for value in step.values)
        for home in (home for home in used if home not in offsets and home is not output):
            if home.offset is not None:
                offsets[home] = home.offset
                continue
            start = LINE
            length = -(-home.size // LINE) * LINE
            for first, end in sorted(taken.values()):
                if start + length <= first:
                    break
                start = end
            offsets[home] = start
            taken[home] = (start, start + length)
            size = max(size, start + length)
        for home in (home for home in used if last_use[home] is step):
            taken.pop(home, None)
    return offsets, size | LINE  # tokens that lay a power of two apart would evict one another from the caches


class Builder:
    """Collects operations. Tensors stand for their operands: it reads their storages and strides, not numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.buffers: dict[Hashable, int] = {}
        self._values: dict[int, Value | str] = {}  # by the address of the storage; a text describes a placeholder
        self._tensors: list[Tensor] = []  # kept, so that no address is used twice
        self._last_map: tuple[Any, ...] = (None,) * 4

    def program(self, output: Tensor | None = None) -> Program:
        """Operations that neither the cache nor the output needs are left out."""
        copy = None if output is None else self.operand(self.map(ENUMS.COPY, output, out=self.new(*output.shape)))
        return Program(self.operations, list(self.buffers), cast(Value, copy.source) if copy else None)

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self.register(tensor)
        return tensor

    def header(self, field: int, dtype: torch.dtype) -> Tensor:
        """Returns what the kernel tells a token of itself, [1, 1]."""
        tensor = self.new(1, 1, dtype=dtype)
        self._values[_address(tensor)] = Value(1, field)
        return tensor

    def placeholder(self, what: str, *shape: int) -> Tensor:
        """Returns a tensor that the code may hand on, but not compute with."""
        tensor = self.new(*shape)
        self._values[_address(tensor)] = what
        return tensor

    def buffer(self, key: Hashable) -> int:
        return self.buffers.setdefault(key, len(self.buffers))

    def operand(self, x: Number, strides: Sequence[int] = ()) -> Operand:
        if not isinstance(x, Tensor):
            return Operand(float(x))
        strides = (0,) * (AXES - len(strides)) + tuple(strides)
        value = self._values.get(_address(x))
        if isinstance(value, str):
            raise NotUnderstood(f"computes with {value}")
        if value:
            return Operand(value, int(x.storage_offset()), strides)
        if x.dtype != torch.float32 or not x.is_cpu:
            raise NotUnderstood(f"has weights in {x.dtype} on {x.device}")
        return Operand(x, 0, strides)

    def is_traced(self, x: Tensor) -> bool:
        return _address(x) in self._values

    def dense(self, x: Tensor, axes: int | None = None) -> Tensor:
        """Returns it in scratch memory, with its last `axes` side by side."""
        is_dense = x.is_contiguous() if axes is None else x[(0,) * (x.ndim - axes)].is_contiguous()
        return x if is_dense and self.is_traced(x) else self.map(ENUMS.COPY, x, out=self.new(*x.shape))

    def map(self, kind: int, *inputs: Number, out: Tensor | None = None) -> Tensor:
        """Adds an elementwise operation, with broadcasting."""
        if out is None:
            out = self.new(*torch.broadcast_shapes(*(x.shape for x in inputs if isinstance(x, Tensor))))
        inputs = tuple(map(self._readable, inputs))
        self.emit(kind, out.shape, [(x, _strides(x, out.ndim)) for x in (out, *inputs)])
        self._last_map = kind, out, inputs, len(self.operations)
        return out

    def square_root_of(self, x: Tensor) -> Tensor | None:
        """Returns the tensor that the last operation has squared into `x`, if it has."""
        kind, out, inputs, count = self._last_map
        is_last = count == len(self.operations) and kind == ENUMS.MULTIPLY and out is x
        return inputs[0] if is_last and inputs[0] is inputs[1] and inputs[0] is not x else None

    def emit(
        self,
        kind: int,
        sizes: Sequence[int],
        operands: Sequence[tuple[Number, Sequence[int]]],
        keeps_last_axis: bool = False,
        index: int = 0,
    ) -> None:
        """Adds a loop over axes of these sizes, with each operand's strides. Axes that can be one are merged."""
        if not all(sizes):
            return
        axes = list(zip(sizes, zip(*(strides for _, strides in operands), strict=True), strict=True))
        last = [axes.pop()] if keeps_last_axis else []
        merged: list[tuple[int, tuple[int, ...]]] = []
        for size, strides in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1][0]):
            if merged and merged[-1][1] == tuple(size * stride for stride in strides):
                size *= merged.pop()[0]
            merged.append((size, strides))
        merged += last
        if len(merged) > AXES:
            raise NotUnderstood("shuffles a tensor along too many axes")
        described = [self.operand(x, [strides[n] for _, strides in merged]) for n, (x, _) in enumerate(operands)]
        shape = (1,) * (AXES - len(merged)) + tuple(size for size, _ in merged)
        y, a, b, c = (*described, Operand(), Operand())[:4]
        self.operations.append(Operation(kind, shape, y, a, b, c, index))

    def matmul(self, x: Tensor, outputs: int, matrix: Details) -> Tensor:
        """It joins an earlier one of the same input, so that the threads meet only once for both."""
        if x.numel() != x.shape[-1]:
            raise NotUnderstood("multiplies several vectors of one token by a matrix")
        y = self.new(*x.shape[:-1], outputs)
        step = Operation(ENUMS.MATMUL, (1, outputs, x.numel()), self.operand(y), self.operand(self.dense(x)))
        step.details = matrix
        place = len(self.operations)
        for number, earlier in reversed(list(enumerate(self.operations[-LOOK_BACK:], max(place - LOOK_BACK, 0)))):
            if step.a.source in [result for result in earlier.results if isinstance(result, Value)]:
                break
            if earlier.kind == ENUMS.MATMUL and (earlier.a, earlier.sizes[2]) == (step.a, step.sizes[2]):
                place = number + 1
                break
        self.operations.insert(place, step)
        return y

    def _readable(self, x: Number) -> Number:
        """The kernel has only floats, so whole numbers and truth values are floats there too."""
        if not isinstance(x, Tensor) or self.is_traced(x) or x.dtype == torch.float32:
            return x
        if x.is_floating_point() and x.ndim:
            return x
        return x.item() if x.numel() == 1 else x.float()

    def register(self, tensor: Tensor) -> None:
        """Gives it room in scratch memory."""
        self._values.setdefault(_address(tensor), Value(tensor.untyped_storage().nbytes() // tensor.itemsize))
        self._tensors.append(tensor)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _strides(x: Number, axes: int) -> list[int]:
    """Returns the strides by which broadcasting reads it."""
    if not isinstance(x, Tensor):
        return [0] * axes
    own = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return [0] * (axes - x.ndim) + own
