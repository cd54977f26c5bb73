"""The backend that calls the model's own layers, one after another. Other backends build on it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from selfspec.backends.eager.layers import ModuleStack
from selfspec.backends.eager.mixers import HybridStack
from selfspec.decoding.backend import Backend, Options, Precision, Stack, Traits
from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import PassLayout, Tree
from selfspec.hf.parts import ModelParts


class EagerBackend(Backend):
    """Serves any family, device and weight format, in the one arithmetic that PyTorch has."""

    def __init__(self, parts: ModelParts, options: Options) -> None:
        super().__init__(parts, options)
        on_cpu = parts.device.type == "cpu"
        self.traits = Traits(
            free_host_reads=on_cpu,
            pays_per_token=on_cpu,
            calls_every_module=True,
            tuning_key=("eager",),
        )
        self._stacks: dict[tuple[int, int], Stack] = {}  # by first layer and end
        self._norm = self.adapt(parts.norm)
        self._lm_head = self.adapt(parts.lm_head)

    def adapt(self, module: nn.Module) -> nn.Module:
        """Returns what runs in place of a layer, the final norm or the LM head. A subclass may give a stand-in."""
        return module

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        stack_type = HybridStack if self.parts.is_hybrid else ModuleStack
        return stack_type(self.parts, layers, first, self.adapt)

    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        return KVCache(self.parts, rows, slots, taps, heads)

    def run_body(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        if cache.recurrent:
            cache.recurrent.begin_text(layout.positions)
        layout = replace(layout, tokens=tokens)
        self._body(self._trunk(tokens, layout, cache, self.parts.depth), layout, cache)

    def run_tail(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        self._tail(cache.read_state(cache.tail_state, layout.slots), replace(layout, tokens=tokens), cache)

    def trunk(self, tree: Tree, cache: KVCache, start: int, depth: int) -> None:
        layout = tree.layout(cache.lengths, cache.extent_for(tree.size), start)
        self._trunk(tree.tokens[:, start:], layout, cache, depth)

    def verify(self, tree: Tree, cache: KVCache, exited: int = 0, *, precision: Precision = Precision.EXACT) -> Tensor:
        return cache.launch(self._verify, tree, exited, reach=tree.size)

    def logits(self, final: Tensor, *, precision: Precision = Precision.EXACT) -> Tensor:
        return self._logits(final)

    def _verify(self, cache: KVCache, tree: Tree, exited: int) -> Tensor:
        layout = tree.layout(cache.lengths, cache.extent_for(tree.size))
        if exited:
            if exited < tree.size:
                self.trunk(tree, cache, exited, self.parts.depth)
            hidden = cache.read_state(cache.state_index(max(cache.taps)), layout.slots)
        else:
            hidden = self._trunk(tree.tokens, layout, cache, self.parts.depth)
        hidden = self._body(hidden, layout, cache)
        if cache.has_tail:
            hidden = self._tail(hidden, layout, cache)
        return self._logits(hidden)

    def _trunk(self, tokens: Tensor, layout: PassLayout, cache: KVCache, depth: int) -> Tensor:
        hidden = self.parts.embed(tokens, layout.positions)
        start = 0
        for stop in sorted([tap for tap in cache.taps if tap <= depth]):
            if stop:  # tap 0 is the embedding
                hidden = self._layers(start, stop)(hidden, layout, cache)
            cache.write_state(cache.state_index(stop), layout.slots, hidden)
            start = stop
        return hidden

    def _body(self, hidden: Tensor, layout: PassLayout, cache: KVCache) -> Tensor:
        hidden = self._layers(max([0, *cache.taps]), cache.tail)(hidden, layout, cache)
        cache.write_state(cache.tail_state, layout.slots, hidden)
        return hidden

    def _tail(self, hidden: Tensor, layout: PassLayout, cache: KVCache) -> Tensor:
        hidden = self._layers(cache.tail, self.parts.depth)(hidden, layout, cache)
        cache.write_state(FINAL, layout.slots, hidden)
        return hidden

    def _logits(self, final: Tensor) -> Tensor:
        parts = self.parts
        logits = self._lm_head(self._norm(final))
        if logits.dtype == torch.float16:  # the acceptors refuse a NaN, but would take an overflow for the best token
            logits = logits.nan_to_num(math.nan, math.nan, -math.inf)
        return parts.shape_logits(logits).to(parts.device, torch.float32)

    def _layers(self, start: int, stop: int) -> Stack:
        if (start, stop) not in self._stacks:
            self._stacks[start, stop] = self.stack(self.parts.layers[start:stop], start)
        return self._stacks[start, stop]
