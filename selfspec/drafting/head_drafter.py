"""Runs the exit heads over tokens that have been through the trunk."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from selfspec.adapter.files import Adapter
from selfspec.adapter.head import DraftHead, ExitHead, check_tensors, unit
from selfspec.drafting.vocabulary import DraftVocabulary
from selfspec.runtime.native import NativeRunner
from selfspec.runtime.passes import CHUNK, FINAL
from selfspec.runtime.store import Span, Store
from selfspec.runtime.weights import copy_norm, head_like


class Heads:
    """An adapter's heads, built when first used, and the vocabulary that they share."""

    def __init__(self, runner: NativeRunner, adapter: Adapter) -> None:
        self.runner, self.adapter = runner, adapter
        blank = ExitHead(runner)
        for exit in adapter.exits:
            check_tensors(blank, exit, adapter.heads[exit.layer])
        self.vocabulary = DraftVocabulary(runner, adapter.token_counts, adapter.config.vocabulary)
        self.norm = runner.normalizer(copy_norm(runner))
        self._built: dict[tuple[int, int], DraftHead] = {}

    def get(self, layer: int, index: int) -> DraftHead:
        """The head at exit `layer`, using the `index`-th cache layer after the model's own."""
        if (layer, index) not in self._built:
            exit = next(exit for exit in self.adapter.exits if exit.layer == layer)
            tensors = self.adapter.heads[layer]
            self._built[layer, index] = DraftHead.build(self.runner, exit, tensors, self.runner.depth + index)
        return self._built[layer, index]


class HeadDrafter:
    """The heads in use. The first one's output stands in for the last layer's until a token is verified.

    With `prefix_only` they never read the last layer, so their law depends on the text alone.
    """

    def __init__(self, heads: Heads, exits: Sequence[int], prefix_only: bool = False) -> None:
        self.heads = [heads.get(layer, index) for index, layer in enumerate(exits)]
        self.vocabulary, self.norm, self.prefix_only = heads.vocabulary, heads.norm, prefix_only
        self.exit, self.device = self.heads[0].exit, head_like(heads.runner).device

    def catch_up(self, store: Store, lengths: Tensor, count: int, extent: int, first: Tensor | None) -> None:
        """Fills the heads' cache for the `count` tokens before `lengths`. A shorter row runs on past its end."""
        starts = (lengths - count).clamp(min=0)
        for offset in range(0, count, CHUNK):
            end = min(offset + CHUNK, count)
            positions = starts + torch.arange(offset, end, device=lengths.device)
            self._run(store, Span.causal(positions, extent - count + end, first), positions - 1, keys_only=True)

    def at_root(self, store: Store, lengths: Tensor, redo: int, extent: int, first: Tensor | None) -> list[Tensor]:
        """Each head's logits after the root, [batch, 1, slots].

        The `redo` tokens before the root go along, since their entries were made from stand-ins, or not at all.
        """
        positions = (lengths + torch.arange(-redo, 1, device=lengths.device)).clamp(min=0)
        outputs = self._run(store, Span.causal(positions, extent, first), positions - 1)
        return self._propose(store, lengths, [output[:, -1:] for output in outputs])

    def at_nodes(self, store: Store, span: Span, parent_slots: Tensor, first: Tensor | None) -> list[Tensor]:
        """Each head's logits after the nodes of `span`, [batch, nodes, slots]."""
        return self._propose(store, span.slots, self._run(store, replace(span, first=first), parent_slots))

    def _run(self, store: Store, span: Span, parent_slots: Tensor, keys_only: bool = False) -> list[Tensor]:
        before = store.read_state(FINAL, parent_slots)
        has_parent = (parent_slots >= 0)[..., None].to(self.device)
        before = torch.zeros_like(before) if self.prefix_only else torch.where(has_parent, before, 0)
        outputs = []
        for state, head in enumerate(self.heads, FINAL + 1):
            parent = torch.where(has_parent, store.read_state(state, parent_slots), 0)
            inputs = unit(torch.stack([store.read_state(state, span.slots), before, parent], 2)).flatten(2)
            outputs.append(head.twin(head.fuse(inputs), span, store, keys_only))
        return outputs

    def _propose(self, store: Store, slots: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        store.write_state(FINAL, slots, outputs[0])
        return [self.vocabulary.logits(self.norm(output)) for output in outputs]
