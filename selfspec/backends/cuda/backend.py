"""The backend for devices on which launching a kernel costs more than running it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from selfspec.backends.cuda.cache import CompiledCache, Compiler, StaticCache
from selfspec.backends.cuda.fusions import fused
from selfspec.backends.cuda.graphs import Recorder, check_model
from selfspec.backends.eager.backend import EagerBackend
from selfspec.decoding.backend import Options
from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import CHUNK
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import emulates_bfloat16

GPU_CHUNK = 2048  # tokens of a prompt; a smaller pass takes longer to launch than to run


class CudaBackend(EagerBackend):
    """Gives rounds a few fixed shapes, fuses or compiles the layers' operations, and replays each round as a graph.

    Other accelerators, such as MPS, and `compile=True` on a CPU share all of it but the graphs. Even rounds that are
    not replayed gain from few shapes: CUDA splits attention evenly, and MPS plans each shape.
    """

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return parts.device.type != "cpu" or bool(options.compile)

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.recorder = None if options.compile is False else self.open_recorder(parts)
        self.compiler = Compiler() if options.compile else None
        super().__init__(parts, options)  # whose `adapt` asks for both
        on_cuda = parts.device.type == "cuda"
        self.traits = replace(
            self.traits,
            free_host_reads=False,
            calls_every_module=False,
            tuning_key=("cuda", bool(self.compiler), bool(self.recorder)),
            prompt_chunk=GPU_CHUNK if on_cuda else CHUNK,
        )
        self.notice = _gpu_notice(parts) if on_cuda else None

    @staticmethod
    def open_recorder(parts: ModelParts) -> Recorder | None:
        if parts.device.type != "cuda":
            return None
        return check_model(Recorder(parts.device), parts.model)

    @property
    def description(self) -> str:
        return "on CUDA graphs" if self.recorder else super().description

    def adapt(self, module: nn.Module) -> nn.Module:
        if self.compiler:  # which fuses more by itself
            return module
        return fused(module, is_recorded=self.recorder is not None)

    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        self._cut_at(taps)
        return super().new_cache(rows, slots, taps, heads)

    def cache_for_rounds(self, rows: int, slots: int, taps: Sequence[int] = (), trial: bool = False) -> KVCache:
        compiler = None if trial else self.compiler
        if not (compiler or self.recorder) and self.parts.device.type == "cpu":
            return self.new_cache(rows, slots, taps)
        self._cut_at(taps)
        if compiler:
            return CompiledCache(compiler, self.parts, rows, slots, taps, self.recorder)
        return StaticCache(self.parts, rows, slots, taps, self.recorder)

    def release(self) -> None:
        if self.recorder:
            self.recorder.release()

    def _cut_at(self, taps: Sequence[int]) -> None:
        """Builds the stacks between these taps now, since a compiled step could not."""
        tail = KVCache.first_of_tail(self.parts, taps)
        for start, stop in itertools.pairwise([0, *sorted(taps), tail, self.parts.depth]):
            self._layers(start, stop)


def _gpu_notice(parts: ModelParts) -> str | None:
    settings = getattr(parts.model.config, "quantization_config", None)
    if getattr(settings, "load_in_8bit", False) and getattr(settings, "llm_int8_threshold", 0):
        return (
            "bitsandbytes picks this model's outliers over a whole pass. So its rounds cannot be replayed, and drafts "
            "change its rounding. Quantise it with llm_int8_threshold=0, as quantize='8bit' does."
        )
    if parts.dtype == torch.bfloat16 and emulates_bfloat16(parts.device):
        return "This GPU only emulates bfloat16, which is slow. Use float16 unless the model overflows in it."
    return None
