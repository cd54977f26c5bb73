"""The backend for hybrids. It calls the model's own layers, whose mixers get our scans and convolutions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from selfspec.backends.cache import SlotCache
from selfspec.backends.hybrid.cache import HybridCache
from selfspec.backends.hybrid.mixers import STAND_INS, MixerWriter
from selfspec.backends.layers import ModuleStack, Stack, with_clones
from selfspec.backends.modules import ModuleBackend, Options
from selfspec.compat import set_forward, with_functions
from selfspec.engine.tree import PassLayout
from selfspec.models.kinds import is_mixer
from selfspec.models.parts import ModelParts

logger = logging.getLogger(__name__)


class HybridStack(ModuleStack):
    writer_type = MixerWriter

    def __init__(self, parts: ModelParts, layers: Sequence[nn.Module], first: int) -> None:
        super().__init__(parts, layers, first)
        self.layers = [with_clones(layer, is_mixer, _stand_in) for layer in self.layers]


def _stand_in(clone: nn.Module) -> None:
    if is_mixer(clone):
        set_forward(clone, with_functions(type(clone).forward, STAND_INS))


class HybridBackend(ModuleBackend):
    cache_type = HybridCache

    def __init__(self, parts: ModelParts, options: Options) -> None:
        if options.compile or (options.compile is None and parts.device.type == "cuda"):
            logger.warning("A hybrid's rounds are neither compiled nor replayed as graphs, so they run eagerly.")
        super().__init__(parts, replace(options, compile=False))
        self.pads_prompts = False  # padding would enter the states

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return HybridStack(self.parts, layers, first)

    @contextmanager
    def lend_cache(self, rows: int, slots: int, exits: Sequence[int] = (), trial: bool = False) -> Iterator[SlotCache]:
        yield self.new_cache(rows, slots, exits)

    def run(self, tokens: Tensor, layout: PassLayout, cache: Any) -> Tensor:
        if layout.branch is None:
            cache.begin_text(layout.positions)
        return super().run(tokens, layout, cache)
