"""Records CUDA graphs for one model."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator

import torch
from torch import nn

from selfspec.models.changes import is_hooked
from selfspec.system.locks import Lock

logger = logging.getLogger(__name__)

_recording = Lock()  # torch allows one capture at a time in a process


def open_recorder(model: nn.Module, device: torch.device) -> "Recorder | None":
    return check_model(Recorder(device), model) if device.type == "cuda" else None


def check_model(recorder: "Recorder", model: nn.Module) -> "Recorder | None":
    """None, with a notice, where a replay would leave out part of the model's work."""
    if {weight.device for weight in model.parameters()} != {recorder.device}:
        recorder.stop("the model is spread over several devices")
    elif any(is_hooked(part) for child in model.children() for part in child.modules()):
        recorder.stop("the model has forward hooks, which a replay would skip")
    return recorder if recorder.is_on else None


class Recorder:
    """Its graphs share their scratch memory, so they must run one after another."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_on = device, True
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

    def release(self) -> None:
        """Lets the scratch memory go with the last graph."""
        self._anchor = None

    def _notice(self, reason: str) -> None:
        if reason in self._noticed:
            return
        self._noticed.add(reason)
        logger.warning(
            "CUDA graphs cannot be used (%s), so rounds run eagerly: the same output, but slower. "
            "compile=False runs them so from the start.",
            reason,
        )

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what repeats `work`, on the same memory."""
        with _recording, _no_collection(), torch.cuda.device(self.device):
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture
            if self._anchor is None:
                self._stream = torch.cuda.Stream()
                self._anchor = self._capture(
                    lambda: torch.zeros((), device=self.device), torch.cuda.graph_pool_handle()
                )
            return self._capture(work, self._anchor.pool()).replay

    def _capture(self, work: Callable[[], object], pool: "torch.cuda._POOL_HANDLE") -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, it leaves the stream, the allocator and the generator sound after a failure."""
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.device.index]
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
            except BaseException:
                self._abandon(graph, pool)
                raise
            graph.capture_end()
        return graph

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # CUDA has voided the capture, and torch would go on allocating for it
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The collector may free a dropped model's graphs, which voids the capture under way (pytorch#161037)."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
