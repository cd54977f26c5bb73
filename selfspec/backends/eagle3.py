"""Runs an EAGLE-3 head, by its torch forward, over the states that verifying has left in the cache."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.adapter.files import Adapter
from selfspec.backends.cache import FINAL, SlotCache
from selfspec.backends.heads import CatchingUp
from selfspec.backends.layers import visible
from selfspec.backends.vocabulary import DraftVocabulary
from selfspec.engine.tree import PassLayout, Tree
from selfspec.errors import SelfSpecError
from selfspec.models.parts import ModelParts

EMBEDDING, TAPS = FINAL + 1, (FINAL + 2, FINAL + 3, FINAL + 4)  # among the cache's states


class LoadedEagle3(CatchingUp):
    """A token's entry lies in its own slot, one later than in the engines. Rotary attention sees only distances."""

    prefix_only = runs_trunk = False

    def __init__(self, parts: ModelParts, adapter: Adapter, vocabulary: DraftVocabulary, prefix_only: bool) -> None:
        if prefix_only:
            raise SelfSpecError(
                "This method needs drafts whose probabilities follow from the text alone, which an EAGLE-3 head "
                "cannot give. Use speculation='spectr-block', or an exit head."
            )
        (exit,), self.parts = adapter.exits, parts
        self.exits, self.taps, self.vocabulary = [exit], exit.taps, vocabulary
        self.head = exit.new_head(self.parts).merged(self.parts, adapter.heads[exit.layer])

    def logits(self, tree: Tree, cache: SlotCache, start: int, redo: int) -> list[Tensor]:
        layout = tree.layout(cache.lengths, cache.extent, start)
        embeddings = self.parts.embed(tree.tokens[:, start:], layout.positions)
        if start:
            before = cache.read_state(FINAL, cache.lengths + tree.parents[:, start:])
            output = self._run(cache, layout, embeddings.to(before), before)
        else:  # the entries of the tokens before the root were made from the head's own outputs, or not at all
            cache.write_state(EMBEDDING, layout.slots, embeddings)
            positions = (cache.lengths + torch.arange(-redo, 1, device=cache.lengths.device)).clamp(min=0)
            output = self.run_committed(cache, PassLayout.causal(positions, cache.extent, cache.gap))[:, -1:]
        cache.write_state(FINAL, layout.slots, output)
        return [self.vocabulary.logits(self.head.norm(output))]

    def run_committed(self, cache: SlotCache, layout: PassLayout, keys_only: bool = False) -> Tensor:
        taps = torch.cat([cache.read_state(state, (layout.slots - 1).clamp(min=0)) for state in TAPS], -1)
        return self._run(cache, layout, cache.read_state(EMBEDDING, layout.slots), self.head.fc(taps), keys_only)

    def _run(
        self, cache: SlotCache, layout: PassLayout, embeddings: Tensor, before: Tensor, keys_only: bool = False
    ) -> Tensor:
        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            """The head has more keys and values than one of the model's layers, so it fills several of the cache's."""
            count = keys.shape[1] // self.parts.shapes[-1].heads
            layers = range(self.parts.depth, self.parts.depth + count)
            for layer, *entries in zip(layers, keys.chunk(count, 1), values.chunk(count, 1), strict=True):
                cache.write(layer, layout.slots, *entries)
            if keys_only:
                return queries
            # A row's first token has no state before it, and so no entry that others see.
            first = torch.ones_like(cache.rows[:, 0]) if cache.gap is None else cache.gap + 1
            mask = visible(replace(layout, first=first), None)[:, None].to(queries.device)
            seen = ([part[:, :, : layout.extent] for part in cache.layer(layer)] for layer in layers)
            mixed = [
                F.scaled_dot_product_attention(some, some_keys, some_values, mask, enable_gqa=True)
                for some, (some_keys, some_values) in zip(queries.chunk(count, 1), seen, strict=True)
            ]
            return torch.cat(mixed, 1)

        return self.head(embeddings, before, layout.positions, attend)
