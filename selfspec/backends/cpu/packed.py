"""The backend for a packed model whose layers the kernel cannot trace. Only its matrices run in the kernel."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from selfspec.backends.cpu import views
from selfspec.backends.cpu.latent import with_latent_attention
from selfspec.backends.cpu.low_bit import ShortVocabulary, make_copies
from selfspec.backends.cpu.packing import is_packed, packed_matrices, packing_obstacle
from selfspec.backends.eager.backend import EagerBackend
from selfspec.decoding.backend import Options, Precision, Stack, Traits
from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import PassLayout, Tree
from selfspec.hf.parts import ModelParts


class PackedBackend(EagerBackend):
    """It calls the model's own layers. Its 4-bit and rounded twins call copies of them, which multiply otherwise."""

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return is_packed(parts.model)

    def __init__(self, parts: ModelParts, options: Options) -> None:
        super().__init__(parts, options)
        self.traits = self._own_traits()
        self.in_4_bits = False
        self._view: Callable[[nn.Module], nn.Module] = lambda module: module
        if make_copies(parts.model, options.low_bit_draft, options.get_tokenizer):
            low_bit = self._twin(views.in_4_bits)
            low_bit.in_4_bits = True
            self.low_bit = low_bit

    def _own_traits(self) -> Traits:
        return replace(self.traits, calls_every_module=False)

    def _twin(self, view: Callable[[nn.Module], nn.Module]) -> "PackedBackend":
        """Returns a backend over the same caches, which runs `view` of each module that this one runs."""
        own_view = self._view
        twin = copy.copy(self)
        twin._view = lambda module: view(own_view(module))
        twin._stacks = {}
        twin._lm_head = view(self._lm_head)
        return twin

    @cached_property
    def _rounded(self) -> "PackedBackend":
        return self._twin(views.rounded)

    def _multiplying(self, precision: Precision) -> "PackedBackend":
        return self._rounded if precision is Precision.ROUNDED else self

    def short_vocabulary(self) -> ShortVocabulary:
        """Returns a new one, for one call's drafts."""
        return ShortVocabulary(self.parts, self._weights)

    @cached_property
    def _weights(self) -> int:
        return sum(matrix.shape.numel() for matrix in packed_matrices(self.parts.model))

    def adapt(self, module: nn.Module) -> nn.Module:
        return with_latent_attention(module)

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return super().stack([self._view(layer) for layer in layers], first)

    def autograd_off(self) -> AbstractContextManager[None]:
        """A packed model is our own, so the quicker inference mode can taint nothing of the user's."""
        return torch.inference_mode()

    def run_body(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        EagerBackend.run_body(self._multiplying(precision), tokens, layout, cache)

    def run_tail(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        EagerBackend.run_tail(self._multiplying(precision), tokens, layout, cache)

    def verify(self, tree: Tree, cache: KVCache, exited: int = 0, *, precision: Precision = Precision.EXACT) -> Tensor:
        return EagerBackend.verify(self._multiplying(precision), tree, cache, exited)

    def logits(self, final: Tensor, *, precision: Precision = Precision.EXACT) -> Tensor:
        return EagerBackend.logits(self._multiplying(precision), final)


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
