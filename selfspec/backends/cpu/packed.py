"""The backend for a packed model whose layers the kernel cannot trace. Only its matrices run in the kernel."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.library import matmuls_in_order, rounded_matmuls, unrounded_matmuls
from selfspec.backends.cpu.low_bit import LowBitModel, make_copies
from selfspec.backends.cpu.packing import is_packed, packing_obstacle
from selfspec.backends.eager.backend import EagerBackend
from selfspec.decoding.backend import Options, Precision
from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import PassLayout, Tree
from selfspec.hf.parts import ModelParts


class PackedBackend(EagerBackend):
    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return is_packed(parts.model)

    def __init__(self, parts: ModelParts, options: Options) -> None:
        super().__init__(parts, options)
        self.traits = replace(self.traits, calls_every_module=False)
        if make_copies(parts.model, options.low_bit_draft):
            self.low_bit = LowBitModel(parts)

    def autograd_off(self) -> AbstractContextManager[None]:
        """A packed model is our own, so the quicker inference mode can taint nothing of the user's."""
        return torch.inference_mode()

    def prefill(
        self, texts: list[list[int]], starts: list[int], cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> Tensor:
        if self.options.prefill_in_16_bits:
            precision = Precision.ROUNDED
        return super().prefill(texts, starts, cache, precision=precision)

    def run(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> Tensor:
        with matmuls_of(precision):
            return super().run(tokens, layout, cache)

    def verify(self, tree: Tree, cache: KVCache, exited: int = 0, *, precision: Precision = Precision.EXACT) -> Tensor:
        with matmuls_in_order(), matmuls_of(precision):
            return super().verify(tree, cache, exited)

    def logits(self, final: Tensor, *, precision: Precision = Precision.EXACT) -> Tensor:
        with matmuls_of(precision):
            return super().logits(final)


def matmuls_of(precision: Precision) -> AbstractContextManager[None]:
    """The default leaves in force whatever the caller has set."""
    if precision is Precision.ROUNDED:
        return rounded_matmuls()
    return unrounded_matmuls() if precision is Precision.UNROUNDED else nullcontext()


def cpu_notice(parts: ModelParts, options: Options, obstacle: str | None) -> str | None:
    """Tells the user why a model on the CPU is slower than it could be. The tracer has met `obstacle`, if any."""
    if obstacle:
        return f"Only this model's matrices run in the CPU kernel, which is slower, as {obstacle}."
    if parts.device.type != "cpu" or options.compile or is_packed(parts.model):
        return None
    cause = (
        packing_obstacle(parts.model)
        or "it must own the weights. Use from_pretrained without pack=False, or `selfspec serve`"
    )
    return f"This model runs several times slower than it would on the CPU kernel, as {cause}."
