"""Runs functions of tensors as recorded graphs: one for each set of shapes, over buffers that stay in place."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from selfspec.backends.recording import Recorder
from selfspec.errors import first_line

MOST_GRAPHS = 256  # a server may meet a new temperature with every request
TOLERANCE = 0.01  # of the largest value; a kernel that sums with atomics does not repeat its own bits


@dataclass(frozen=True)
class Region:
    """The same part of several tensors, to be saved and put back."""

    tensors: Sequence[Tensor] = ()
    index: tuple[slice | Tensor, ...] = ()

    def read(self) -> list[Tensor]:
        return [tensor[self.index] for tensor in self.tensors]

    def write(self, saved: list[Tensor]) -> None:
        for tensor, part in zip(self.tensors, saved, strict=True):
            tensor[self.index] = part


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    inputs: list[Tensor]
    result: Any


class Graphs:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._graphs: dict[Hashable, _Graph] = {}
        self._buffers: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()

    def clear(self) -> None:
        self._graphs.clear()

    def run(
        self,
        name: Hashable,
        step: Callable[..., Any],
        inputs: tuple[Any, ...],
        variant: Hashable = None,
        region: Callable[[], Region] = Region,
    ) -> Any:
        """`step(*inputs)`, whose result holds until the next step of that name. `region` is all else that it writes.

        Tensors may lie inside tuples and dataclasses. Every other input is fixed in the graph, as is `variant`.
        """
        if not self.recorder.may_replay():
            return step(*inputs)
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> Hashable:
            tensors.append(tensor)
            return id(tensor) if _is_buffer(tensor) else (tensor.shape, tensor.dtype)

        key = (name, variant, _map(describe, inputs))
        if (graph := self._graphs.get(key)) is None:
            return self._record(name, key, step, inputs, region())
        _copy(graph.inputs, tensors)
        graph.replay()
        return graph.result

    @torch.inference_mode(False)  # a later call may be outside it
    @torch.no_grad()
    def _record(
        self, name: Hashable, key: Hashable, step: Callable[..., Any], inputs: tuple[Any, ...], region: Region
    ) -> Any:
        """Runs the step eagerly, then undoes that and trusts the graph only if its replay does the same."""
        buffers = self._buffers_for(inputs, (name, "in"), keep=_is_buffer)
        _copy(_tensors(buffers), _tensors(inputs))
        before = region.read()
        eager = step(*buffers)
        after, result = region.read(), self._buffers_for(eager, (name, "out"))
        try:
            # Results leave the scratch memory, which the next graph uses too.
            replay = self.recorder.record(lambda: _copy(_tensors(result), _tensors(step(*buffers))))
            region.write(before)
            for tensor in _tensors(result):
                tensor.zero_()
            replay()
            if not all(map(_agree, [*_tensors(result), *region.read()], [*_tensors(eager), *after])):
                raise RuntimeError("a replay differs from the eager result")
        except Exception as error:  # whatever a model's layers do that a capture cannot
            self.recorder.stop(first_line(error))
            region.write(after)
            return eager
        if len(self._graphs) >= MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = _Graph(replay, _tensors(buffers), result)
        return result

    def _buffers_for(self, value: Any, role: Hashable, keep: Callable[[Tensor], bool] = lambda _: False) -> Any:
        """A step's graphs share their buffers, so that the graph of the step after them needs to know only one."""
        places = itertools.count()

        def buffer(tensor: Tensor) -> Tensor:
            key = (role, next(places), tensor.shape, tensor.dtype)
            if keep(tensor):
                return tensor
            found = self._buffers.setdefault(key, tensor.new_empty(tensor.shape))
            vars(found)["is_graph_buffer"] = True
            return found

        return _map(buffer, value)


def _is_buffer(tensor: Tensor) -> bool:
    return "is_graph_buffer" in vars(tensor)


def _map(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_map(change, part) for part in value])
    if isinstance(value, Tensor):
        return change(value)
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(*[_map(change, part) for part in vars(value).values()])
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, value)
    return found


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if pairs := [(target, source) for target, source in zip(targets, sources, strict=True) if target is not source]:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    if not (eager.is_floating_point() and eager.numel()):
        return torch.equal(replayed, eager)
    largest = float(eager.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(replayed, eager, rtol=0, atol=TOLERANCE * largest, equal_nan=True)
