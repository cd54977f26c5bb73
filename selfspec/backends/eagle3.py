"""Runs an EAGLE-3 head, by its torch forward, over the states that verifying has left in the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.adapter.files import Adapter
from selfspec.backends.cache import FINAL, SlotCache
from selfspec.backends.heads import AfterTheModel
from selfspec.backends.layers import visible
from selfspec.backends.vocabulary import DraftVocabulary
from selfspec.engine.tree import PassLayout
from selfspec.models.parts import ModelParts

TAPS = (FINAL + 2, FINAL + 3, FINAL + 4)  # among the cache's states


class LoadedEagle3(AfterTheModel):
    """A token's entry lies one slot later than in the engines. Rotary attention sees only distances."""

    name = "an EAGLE-3 head"

    def __init__(self, parts: ModelParts, adapter: Adapter, vocabulary: DraftVocabulary, prefix_only: bool) -> None:
        (exit,) = adapter.exits
        super().__init__(parts, exit, exit.taps, vocabulary, prefix_only)
        self.head = exit.new_head(parts).merged(parts, adapter.heads[exit.layer])

    def true_states(self, cache: SlotCache, slots: Tensor) -> Tensor:
        return self.head.fc(torch.cat([cache.read_state(state, slots) for state in TAPS], -1))

    def normed(self, output: Tensor) -> Tensor:
        return self.head.norm(output)

    def run_layer(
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
            mask = visible(layout, None)[:, None].to(queries.device)
            seen = ([part[:, :, : layout.extent] for part in cache.layer(layer)] for layer in layers)
            mixed = [
                F.scaled_dot_product_attention(some, some_keys, some_values, mask, enable_gqa=True)
                for some, (some_keys, some_values) in zip(queries.chunk(count, 1), seen, strict=True)
            ]
            return torch.cat(mixed, 1)

        return self.head(embeddings, before, layout.positions, attend)
