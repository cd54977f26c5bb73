"""Records functions of tensors as CUDA graphs, checks each recording once, and replays it from then on."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from selfspec.errors import first_line
from selfspec.hf.changes import is_hooked
from selfspec.utils.compat import release_voided_capture
from selfspec.utils.garbage import no_collection
from selfspec.utils.locks import Lock

logger = logging.getLogger(__name__)


_recording = Lock()  # torch allows one capture at a time in a process
MOST_GRAPHS = 256  # a server may meet a new temperature with every request
MOST_FAILURES = 3  # shapes of one step, after which no other of its shapes is tried
TOLERANCE = 0.01  # of the largest value; a kernel that sums with atomics does not repeat its own bits


def check_model(recorder: "Recorder", model: nn.Module) -> "Recorder | None":
    """Returns the recorder, or None and a notice where a replay would leave out part of the model's work."""
    if {weight.device for weight in model.parameters()} != {recorder.device}:
        recorder.stop("the model is spread over several devices")
    elif any(is_hooked(part) for child in model.children() for part in child.modules()):
        recorder.stop("the model has forward hooks, which a replay would skip")
    return recorder if recorder.is_on else None


class Recorder:
    """Records CUDA graphs for one model. They share their scratch memory, so they must run one after another."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_on = True
        self.failures: Counter[Hashable] = Counter()  # of each step
        self._noticed: set[str] = set()
        self._stream: torch.cuda.Stream | None = None
        self._anchor: torch.cuda.CUDAGraph | None = None  # a memory pool lasts only as long as one of its graphs

    def may_replay(self) -> bool:
        if self.is_on and torch.is_autocast_enabled(self.device.type):
            self._notice("the call is under torch.autocast")
            return False
        return self.is_on

    def stop(self, reason: str) -> None:
        self.is_on = False
        self._notice(reason)

    def give_up(self, step: Hashable, reason: str) -> None:
        """Gives up one graph. The others still replay, and the next gets scratch memory that no failure touched."""
        self.failures[step] += 1
        self.release()
        self._notice(reason, "a step of some rounds runs")

    def release(self) -> None:
        """Lets the scratch memory go with the last graph."""
        self._anchor = None

    def _notice(self, reason: str, what: str = "rounds run") -> None:
        if reason in self._noticed:
            return
        self._noticed.add(reason)
        logger.warning(
            "CUDA graphs cannot be used (%s), so %s eagerly: the same output, but slower. "
            "compile=False runs all rounds so from the start.",
            reason,
            what,
        )

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what repeats `work`, on the same memory."""
        # The collector may free a dropped model's graphs, which voids the capture under way (pytorch#161037).
        with _recording, no_collection(), torch.cuda.device(self.device):
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture
            if self._anchor is None:
                self._stream = torch.cuda.Stream()
                self._anchor = self._capture(
                    lambda: torch.zeros((), device=self.device), torch.cuda.graph_pool_handle()
                )
            return self._capture(work, self._anchor.pool()).replay

    def _capture(self, work: Callable[[], object], pool: "torch.cuda._POOL_HANDLE") -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, it leaves the stream, the allocator and the generator sound after a failure."""
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.device.index]
        with torch.cuda.stream(self._stream):
            # A capture locks the generator's state against every thread, so it is given a spare one.
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
            try:
                work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph, pool)
                raise
        return graph

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            release_voided_capture(graph, self.device, pool)


@dataclass(frozen=True)
class Region:
    """Names the same part of several tensors, so that it can be saved and put back."""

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
    """Keeps one graph for each function and set of shapes, over buffers that stay in place."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._graphs: dict[Hashable, _Graph | None] = {}  # None where recording failed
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
        """Calls or replays `step(*inputs)`. Its result holds until the next step of that name.

        `region` is what else the step changes. It may leave out what the step writes before it reads.
        Tensors may lie inside tuples and dataclasses. Every other input is fixed in the graph, as is `variant`.
        """
        if not self.recorder.may_replay():
            return step(*inputs)
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> Hashable:
            tensors.append(tensor)
            return id(tensor) if _is_buffer(tensor) else (tensor.shape, tensor.dtype)

        key = (name, variant, _map(describe, inputs))
        if key not in self._graphs and self.recorder.failures[name] < MOST_FAILURES:
            return self._record(name, key, step, inputs, region())
        graph = self._graphs.get(key)
        if graph is None:
            return step(*inputs)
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
        if len(self._graphs) >= MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        before = region.read()
        eager = step(*buffers)
        after = region.read()
        result = self._buffers_for(eager, (name, "out"))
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
            self.recorder.give_up(name, first_line(error))
        else:
            self._graphs[key] = _Graph(replay, _tensors(buffers), result)
            return result
        self._graphs[key] = None
        region.write(before)
        return step(*buffers)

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
    pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target is not source]
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    if not (eager.is_floating_point() and eager.numel()):
        return torch.equal(replayed, eager)
    largest = float(eager.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(replayed, eager, rtol=0, atol=TOLERANCE * largest, equal_nan=True)
