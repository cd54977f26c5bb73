"""Runs a checkpoint's own MTP head, over the states that verifying has left in the cache."""

from typing import Any

from torch import Tensor

from selfspec.adapter.files import Adapter
from selfspec.backends.cache import FINAL, SlotCache
from selfspec.backends.heads import AfterTheModel
from selfspec.backends.vocabulary import DraftVocabulary
from selfspec.engine.tree import PassLayout
from selfspec.models.packing import is_packed
from selfspec.models.weights import copy_norm, head_like


class LoadedMtp(AfterTheModel):
    name = "an MTP head"

    def __init__(self, backend: Any, adapter: Adapter, vocabulary: DraftVocabulary, prefix_only: bool) -> None:
        super().__init__(parts := backend.parts, adapter.exits[0], [0], vocabulary, prefix_only)
        assert adapter.native is not None
        self.head, self.model_norm, like = adapter.native, copy_norm(parts), head_like(parts)
        if not is_packed(parts.model):
            self.head.to(like.device)  # the user may have moved or cast the model since
            if self.head.norm.weight.dtype != like.dtype:
                self.head.to(like.dtype)
        self.layer = backend.stack([self.head.layer], parts.depth)

    def true_states(self, cache: SlotCache, slots: Tensor) -> Tensor:
        return self.model_norm(cache.read_state(FINAL, slots))

    def normed(self, output: Tensor) -> Tensor:
        return output

    def run_layer(
        self, cache: SlotCache, layout: PassLayout, embeddings: Tensor, before: Tensor, keys_only: bool = False
    ) -> Tensor:
        return self.head(embeddings, before, lambda fused: self.layer(fused, layout, cache, keys_only))
