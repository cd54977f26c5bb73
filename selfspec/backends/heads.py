"""Runs an adapter's heads, by their torch forward, over tokens that have been through the trunk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.adapter.config import Exit
from selfspec.adapter.files import Adapter
from selfspec.backends.cache import FINAL, SlotCache
from selfspec.backends.vocabulary import DraftVocabulary
from selfspec.engine.tree import CHUNK, PassLayout, Tree
from selfspec.errors import SelfSpecError
from selfspec.models.parts import ModelParts
from selfspec.models.weights import copy_norm

EMBEDDING = FINAL + 1  # among the cache's states, for a head that runs after the model
CATCH_UP = 64  # tokens; more than a head ever misses in a pause, so that one shape serves them all


class CatchingUp(ABC):
    """Shows heads the tokens that were committed without them."""

    @abstractmethod
    def run_committed(self, cache: SlotCache, layout: PassLayout, keys_only: bool = False) -> Any:
        """Makes these tokens' entries from true states."""

    def catch_up(self, cache: SlotCache, count: int) -> None:
        if cache.keeps_shapes and count <= CATCH_UP:
            cache.launch(self._catch_up, CATCH_UP, reach=CATCH_UP)
        else:
            self._catch_up(cache, count)

    def _catch_up(self, cache: SlotCache, count: int) -> None:
        """A row that is shorter than `count` runs on past its end."""
        starts = (cache.lengths - count).clamp(min=0)
        for offset in range(0, count, CHUNK):
            end = min(offset + CHUNK, count)
            positions = starts + torch.arange(offset, end, device=starts.device)
            layout = PassLayout.causal(positions, cache.extent - count + end, cache.gap)
            self.run_committed(cache, layout, keys_only=True)


class AfterTheModel(CatchingUp):
    """A head that reads a token's embedding and the model's states at the token before, so no trunk runs on a draft.

    A token's entry lies in its own slot. The cache's first tap is the embedding.
    """

    name: str
    prefix_only = runs_trunk = False

    def __init__(
        self, parts: ModelParts, exit: Exit, taps: list[int], vocabulary: DraftVocabulary, prefix_only: bool
    ) -> None:
        if prefix_only:
            raise SelfSpecError(
                f"This method needs drafts whose probabilities follow from the text alone, which {self.name} "
                "cannot give. Use speculation='spectr-block', or an exit head."
            )
        self.parts, self.exits, self.taps, self.vocabulary = parts, [exit], taps, vocabulary

    @abstractmethod
    def true_states(self, cache: SlotCache, slots: Tensor) -> Tensor:
        """What it reads of verified tokens. Its own output stands in for that inside a draft."""

    @abstractmethod
    def run_layer(
        self, cache: SlotCache, layout: PassLayout, embeddings: Tensor, before: Tensor, keys_only: bool = False
    ) -> Tensor: ...

    @abstractmethod
    def normed(self, output: Tensor) -> Tensor: ...

    def logits(self, tree: Tree, cache: SlotCache, start: int, redo: int) -> list[Tensor]:
        layout = tree.layout(cache.lengths, cache.extent, start)
        embeddings = self.parts.embed(tree.tokens[:, start:], layout.positions)
        if start:
            before = cache.read_state(FINAL, cache.lengths + tree.parents[:, start:])
            output = self.run_layer(cache, _without_first(layout, cache), embeddings.to(before), before)
        else:  # the entries of the tokens before the root were made from the head's own outputs, or not at all
            cache.write_state(EMBEDDING, layout.slots, embeddings)
            positions = (cache.lengths + torch.arange(-redo, 1, device=cache.lengths.device)).clamp(min=0)
            output = self.run_committed(cache, PassLayout.causal(positions, cache.extent, cache.gap))[:, -1:]
        cache.write_state(FINAL, layout.slots, output)
        return [self.vocabulary.logits(self.normed(output))]

    def run_committed(self, cache: SlotCache, layout: PassLayout, keys_only: bool = False) -> Tensor:
        embeddings, layout = cache.read_state(EMBEDDING, layout.slots), _without_first(layout, cache)
        return self.run_layer(
            cache, layout, embeddings, self.true_states(cache, (layout.slots - 1).clamp(min=0)), keys_only
        )


def _without_first(layout: PassLayout, cache: SlotCache) -> PassLayout:
    """A row's first token has no state before it, and so no entry that others see."""
    return replace(layout, first=torch.ones_like(cache.rows[:, 0]) if cache.gap is None else cache.gap + 1)


class LoadedHeads(CatchingUp):
    """The first one's output stands in for the last layer's until a token is verified.

    With `prefix_only` they never read the last layer, so their probabilities depend on the text alone.
    """

    runs_trunk = True

    def __init__(
        self,
        backend: Any,
        adapter: Adapter,
        exits: Sequence[int],
        vocabulary: DraftVocabulary,
        prefix_only: bool,
        built: dict[int, nn.Module],
    ) -> None:
        parts, by_layer = backend.parts, {exit.layer: exit for exit in adapter.exits}
        self.backend, self.vocabulary, self.prefix_only = backend, vocabulary, prefix_only
        self.exits, self.taps = [by_layer[layer] for layer in exits], list(exits)
        self.modules: list[tuple[Any, Any]] = [
            (exit, built.get(exit.layer) or exit.new_head(parts).merged(parts, adapter.heads[exit.layer]))
            for exit in self.exits
        ]
        self.twins = [backend.stack([head.twin], parts.depth + index) for index, (_, head) in enumerate(self.modules)]
        self.norm = backend.normalizer(copy_norm(parts))

    def logits(self, tree: Tree, cache: SlotCache, start: int, redo: int) -> list[Tensor]:
        layout = tree.layout(cache.lengths, cache.extent, start)
        self.backend.trunk(tree.tokens[:, start:], layout, cache)
        if start:
            outputs = self._run(cache, replace(layout, first=cache.gap), cache.lengths + tree.parents[:, start:])
        else:  # the entries of the tokens before the root were made from stand-ins, or not at all
            positions = (cache.lengths + torch.arange(-redo, 1, device=cache.lengths.device)).clamp(min=0)
            outputs = self.run_committed(cache, PassLayout.causal(positions, cache.extent, cache.gap))
            outputs = [output[:, -1:] for output in outputs]
        cache.write_state(FINAL, layout.slots, outputs[0])
        return [self.vocabulary.logits(self.norm(output)) for output in outputs]

    def run_committed(self, cache: SlotCache, layout: PassLayout, keys_only: bool = False) -> list[Tensor]:
        return self._run(cache, layout, layout.slots - 1, keys_only)

    def _run(
        self, cache: SlotCache, layout: PassLayout, parent_slots: Tensor, keys_only: bool = False
    ) -> list[Tensor]:
        finals = cache.read_state(FINAL, parent_slots)
        has_parent = (parent_slots >= 0)[..., None].to(finals.device)
        finals = torch.zeros_like(finals) if self.prefix_only else torch.where(has_parent, finals, 0)
        outputs = []
        for state, ((_, head), twin) in enumerate(zip(self.modules, self.twins, strict=True), FINAL + 1):
            exits, before = (cache.read_state(state, slots) for slots in (layout.slots, parent_slots))
            before = torch.where(has_parent, before, 0)
            outputs.append(head(exits, finals, before, lambda x, twin=twin: twin(x, layout, cache, keys_only)))
        return outputs
