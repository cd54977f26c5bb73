"""Runs heads of any kind on a backend, one draft level at a time."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.backends.traced import NotUnderstood, TracingBackend
from selfspec.decoding.backend import Backend, Stack
from selfspec.decoding.cache import FINAL, KVCache, Taps
from selfspec.decoding.tree import CHUNK, PassLayout, Tree
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadSpec
from selfspec.heads.fused import FusedHead
from selfspec.heads.passes import TensorPass
from selfspec.heads.vocabulary import DraftVocabulary
from selfspec.heads.whole_vocabulary import WholeVocabulary
from selfspec.hf.parts import ModelParts

logger = logging.getLogger(__name__)

# Heads learn on short texts, and in a long one spread their attention too thinly. So they see only this many tokens.
WINDOW = 512
SHIPPED_WINDOW = 4096  # for one that was trained elsewhere, and so learned on long texts too
CATCH_UP = 64  # tokens; more than a head ever misses in a pause, so that one shape serves them all


@dataclass(frozen=True)
class HeadSet:
    """It holds the heads that a model drafts with: an adapter's, a published one, or the one among its own files."""

    specs: list[HeadSpec]
    default: int  # the layer of the one that drafts, unless this machine favours another
    token_counts: Tensor  # [vocabulary size]
    vocabulary: int  # how many of the commonest tokens they choose from
    load: Callable[[ModelParts, HeadSpec], Head]
    kind: type[Head]

    @property
    def default_first(self) -> list[HeadSpec]:
        return sorted(self.specs, key=lambda spec: spec.layer != self.default)

    @property
    def reads_last_states(self) -> bool:
        """A head with a layer of its own may read a whole prompt's. Any other reads only the last token's."""
        return self.kind.reads_last_states and any(spec.has_layer for spec in self.specs)

    def at(self, layer: int) -> HeadSpec:
        return next(spec for spec in self.specs if spec.layer == layer)


class DraftHeads:
    """Runs heads that draft together, mostly one. In a draft the first one's output stands in for the last layer's.

    With `prefix_only` they never read the last layer, so their probabilities depend on the text alone.
    """

    def __init__(self, backend: Backend, heads: list[Head], vocabulary: DraftVocabulary, prefix_only: bool) -> None:
        self.backend = backend
        self.vocabulary = vocabulary
        self.prefix_only = prefix_only
        self.heads = list(map(copy.copy, heads))  # their modules are shared with other groups, but not their places
        self.specs = [head.spec for head in heads]
        taps = list[int]()
        for head in self.heads:
            if prefix_only and not head.can_be_prefix_only:
                raise SelfSpecError(
                    "This method needs drafts whose probabilities follow from the text alone, which this model's "
                    f"{head.title} cannot give. Use speculation='spectr-block', or an exit head."
                )
            head.attach(backend.parts, len(taps), prefix_only)
            taps += head.taps(head.spec)
        first = heads[0]
        self.taps = Taps(taps)
        self.taps.layers = first.own_layers
        self.taps.block = first.block
        self.reach = first.reach
        self.depth = max(spec.layer for spec in self.specs)
        self.runs_trunk = 0 < self.depth == max(self.taps)  # then verifying goes on from where drafting stopped
        self.has_entries = any(spec.has_layer for spec in self.specs)  # otherwise they never need to catch up
        window = SHIPPED_WINDOW if first.is_shipped else min(first.window or WINDOW, SHIPPED_WINDOW)
        self.window = None if prefix_only else window  # it moves a round at a time, not a token
        self.fused = _fuse(backend, self.heads[0], vocabulary, self.window) if len(heads) == 1 else None
        self._layers = self._stacks(backend)

    @cached_property
    def low_bit(self) -> "DraftHeads":
        """These are the same heads, in the rounds of the low-bit backend. They draft from its trunk."""
        backend = self.backend.low_bit
        assert backend is not None
        other = copy.copy(self)
        other.backend = backend
        other._layers = self._stacks(backend)
        if self.fused and isinstance(backend, TracingBackend):
            other.fused = self.fused.on(backend)
        return other

    def _stacks(self, backend: Backend) -> list[Stack]:
        return [backend.stack([head.draft_layer] if head.draft_layer else [], head.cache_layer) for head in self.heads]

    def logits(self, tree: Tree, cache: KVCache, start: int, redo: int) -> list[Tensor]:
        """Takes the nodes from `start` on through the trunk and each head. The root takes `redo` tokens along."""
        logits = self._logits(tree, cache, start, redo)
        head = self.heads[0]
        if head.refines_logits:
            logits[0] = head.refine(logits[0], self._outputs(tree, cache, start), tree.tokens[:, start:])
        return logits

    def _outputs(self, tree: Tree, cache: KVCache, start: int) -> Tensor:
        return cache.read_state(FINAL, cache.lengths + torch.arange(start, tree.size, device=cache.lengths.device))

    def _logits(self, tree: Tree, cache: KVCache, start: int, redo: int) -> list[Tensor]:
        if self.fused:
            return [self.fused.logits(tree, cache, start, redo)]
        layout = tree.layout(cache.lengths, cache.extent, start)
        self.backend.trunk(tree, cache, start, self.depth)
        if start:
            outputs = self._draft(cache, layout, cache.lengths + tree.parents[:, start:], False)
        else:  # the entries of the tokens before the root were made from stand-ins, or not at all
            positions = (cache.lengths + torch.arange(-redo, 1, device=cache.lengths.device)).clamp(min=0)
            outputs = [output[:, -1:] for output in self._run_committed(cache, positions, cache.extent)]
        cache.write_state(FINAL, layout.slots, outputs[0])
        return [self.vocabulary.logits(head.normalize(y)) for head, y in zip(self.heads, outputs, strict=True)]

    def catch_up(self, cache: KVCache, count: int) -> None:
        """Shows the heads the last `count` committed tokens."""
        count = min(count, self.window + CATCH_UP) if self.window else count
        if self.fused:
            self.fused.catch_up(cache, count)
        elif cache.keeps_shapes and count <= CATCH_UP:
            cache.launch(self._catch_up, CATCH_UP, reach=CATCH_UP)
        else:
            self._catch_up(cache, count)

    def _catch_up(self, cache: KVCache, count: int) -> None:
        """A row that is shorter than `count` runs on past its end."""
        starts = (cache.lengths - count).clamp(min=0)
        for offset in range(0, count, CHUNK):
            end = min(offset + CHUNK, count)
            positions = starts + torch.arange(offset, end, device=starts.device)
            self._run_committed(cache, positions, cache.extent - count + end, keys_only=True)

    def _run_committed(self, cache: KVCache, positions: Tensor, extent: int, keys_only: bool = False) -> list[Tensor]:
        """Makes these tokens' entries from true states."""
        return self._draft(cache, PassLayout.causal(positions, extent), positions - 1, True, keys_only)

    def _draft(
        self, cache: KVCache, layout: PassLayout, parents: Tensor, are_verified: bool, keys_only: bool = False
    ) -> list[Tensor]:
        outputs = []
        for head, layer in zip(self.heads, self._layers, strict=True):
            first = cache.gap
            if not head.sees_first_token:
                first = torch.ones_like(cache.rows[:, 0]) if first is None else first + 1
            if self.window and cache.extent > self.window:
                first = (cache.lengths[:, 0] - self.window).clamp(min=0 if first is None else first)
            own = replace(layout, first=first)
            tokens = TensorPass(head.parts, cache, own, parents, are_verified, head.cache_layer, layer, keys_only)
            outputs.append(head.draft(tokens))
        return outputs


class BlockHeads(DraftHeads):
    """Runs a head that guesses a whole block at the root. A later level only reads the output at its nodes' depth.

    The root gets no entry until it is verified, so there is always one more token to catch up on.
    """

    def catch_up(self, cache: KVCache, count: int) -> None:
        super().catch_up(cache, count + 1)

    def _logits(self, tree: Tree, cache: KVCache, start: int, redo: int) -> list[Tensor]:
        """Where a draft cannot stop early, every level will be read. Then the LM head takes the block at once."""
        if not start:
            self._run_block(tree.tokens[:, :1], cache, redo + 1)
        if self.backend.traits.free_host_reads:
            return [self._read_out(self._outputs(tree, cache, start))]
        if not start:
            places = torch.arange(self.heads[0].block, device=cache.lengths.device)
            self._block_logits = self._read_out(cache.read_state(FINAL, cache.lengths + places))
        return [self._block_logits[cache.rows, self._places(tree, start)]]

    def _read_out(self, outputs: Tensor) -> Tensor:
        return self.vocabulary.logits(self.heads[0].normalize(outputs))

    def _outputs(self, tree: Tree, cache: KVCache, start: int) -> Tensor:
        return cache.read_state(FINAL, cache.lengths + self._places(tree, start))

    def _places(self, tree: Tree, start: int) -> Tensor:
        """Returns the place in the block that guesses each node's children."""
        head = self.heads[0]
        return (tree.depths[:, start:] + head.first_guess).clamp(max=head.block - 1)

    def _run_block(self, roots: Tensor, cache: KVCache, stale: int) -> None:
        head = self.heads[0]
        slots = cache.lengths + torch.arange(head.block, device=roots.device)
        cache.write_state(FINAL, slots, head.block_inputs(roots))
        if self.fused:
            self.fused.catch_up(cache, stale)
            self.fused.run_block(Tree.of_chain(roots.expand(-1, head.block)), cache)
        else:
            self._catch_up(cache, stale)
            (outputs,) = self._draft(cache, PassLayout.causal(slots, cache.extent), slots - 1, False)
            cache.write_state(FINAL, slots, outputs)


def _fuse(backend: Backend, head: Head, vocabulary: DraftVocabulary, window: int | None) -> FusedHead | None:
    if not isinstance(backend, TracingBackend):
        return None
    try:
        return FusedHead(backend, head, vocabulary, window)
    except NotUnderstood as part:
        logger.warning("The %s runs outside the CPU kernel, which is slower, as %s.", head.title, part)
        return None


class HeadLoader:
    """Builds a set's heads for one backend, each when it is first asked for."""

    def __init__(self, backend: Backend, heads: HeadSet) -> None:
        self.backend = backend
        self.heads = heads
        self._loaded: dict[int, Head] = {}
        self._groups: dict[tuple[tuple[int, ...], bool], DraftHeads] = {}

    @torch.inference_mode(False)  # later calls may be outside it
    def load(self, layers: Sequence[int], prefix_only: bool = False) -> DraftHeads:
        key = (tuple(layers), prefix_only)
        if key not in self._groups:
            for layer in set(layers) - self._loaded.keys():
                # A new module draws its first weights, and a call is under way.
                with torch.random.fork_rng(devices=[]):
                    self._loaded[layer] = self.heads.load(self.backend.parts, self.heads.at(layer))
            heads = [self._loaded[layer] for layer in layers]
            runner = BlockHeads if heads[0].block else DraftHeads
            self._groups[key] = runner(self.backend, heads, self._vocabulary, prefix_only)
        return self._groups[key]

    @cached_property
    def _vocabulary(self) -> DraftVocabulary:
        parts = self.backend.parts
        counts = self.heads.token_counts
        head = next(iter(self._loaded.values()))
        if head.is_published or (self.heads.vocabulary == len(counts) and not counts.any()):  # it has counted no text
            return WholeVocabulary(parts, head.lm_rows)
        counts = F.pad(counts, (0, parts.vocabulary_size - len(counts)))
        return DraftVocabulary(parts, counts, self.heads.vocabulary, head.bits)
