"""Drafts a tree with the head: a level at a time, the likeliest prefixes first."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Draft, Drafter
from selfspec.decoding.text import Text
from selfspec.decoding.tree import Tree
from selfspec.drafting.base import Setup, Trail
from selfspec.drafting.copiers import Copier, ListCopier, TensorCopier
from selfspec.drafting.costs import Plan, tree_plan
from selfspec.drafting.pools import DraftInputs, ListPool, Pool, TensorPool
from selfspec.heads.drafting import DraftHeads
from selfspec.utils.machine import upload

LONGEST_REDO = 7  # stale entries that go along with the root; more get a cheaper pass of their own
ADMITTED = 12  # new tokens join the draft vocabulary so many at a time, since one alone costs as much
NOISY_LEVELS = 4  # an early stop rarely goes deeper, and a deeper node only gets a worse guess
BRANCHES = 8  # children that a node offers at least
NOISY_BRANCHES = 24  # noise can lift a lower token to the top, but top-k and top-p mostly cut those below these


@dataclass(frozen=True)
class Roots:
    """A draft starts from these."""

    tokens: Tensor  # [batch, 1]: the last emitted token, not yet in the cache
    redo: int = 0  # committed tokens whose head entries are stale
    filler: Tensor | None = None  # [batch, 1]: the only token that a finished row can emit; -1 for other rows


class TreeBuilder:
    """This holds a tree while it grows. Each node goes through the trunk exactly once."""

    def __init__(self, heads: DraftHeads, cache: KVCache, roots: Roots) -> None:
        self.heads = heads
        self.cache = cache
        self.roots = roots
        self.tree = Tree.of_root(roots.tokens)
        self._consulted = 0  # nodes

    @property
    def exited(self) -> int:
        """So many nodes have been through the trunk. Verifying resumes from their exit states."""
        return self._consulted if self.heads.runs_trunk else 0

    def grow_to(self, tree: Tree) -> None:
        filler = self.roots.filler
        if filler is not None:
            drafts = torch.where(filler < 0, tree.tokens[:, 1:], filler)
            tree = replace(tree, tokens=torch.cat([self.roots.tokens, drafts], 1))
        self.tree = tree

    def consult_heads(self) -> list[Tensor]:
        """Returns each head's logits after the newest nodes."""
        start = self._consulted
        self._consulted = self.tree.size
        return self.heads.logits(self.tree, self.cache, start, self.roots.redo)


class HeadState:
    """This tracks what the heads have seen of one call's text."""

    def __init__(self, heads: DraftHeads, trails: Sequence[Trail], fixed_redo: int | None = None) -> None:
        """With `fixed_redo`, every root takes that many tokens along, so that rounds have one shape."""
        self.heads = heads
        self.fixed_redo = fixed_redo
        self._trails = trails
        self._admitted: dict[int, int] = {}  # each row's tokens that the draft vocabulary has seen

    def roots(self, text: Text, cache: KVCache) -> Roots:
        """Brings the heads up to date, but for the tokens that the roots take along."""
        self._admit(text)
        fillers = text.fillers
        return Roots(
            tokens=upload([text.texts[row][-1:] for row in text.rows], text.device),
            redo=self._redo(text, cache) if self.heads.has_entries else 0,
            filler=upload([[filler] for filler in fillers], text.device) if fillers else None,
        )

    def catch_up(self, text: Text, cache: KVCache, most: int = 0) -> int:
        """Leaves up to `most` entries stale, and returns how many."""
        trails = [self._trails[row] for row in text.rows]
        synced = (
            first if trail.synced is None else trail.synced for trail, first in zip(trails, cache.first, strict=True)
        )
        stale = max(map(operator.sub, text.lengths, synced))
        if stale <= most:
            return max(stale, 0)
        self.heads.catch_up(cache, stale)
        for trail, length in zip(trails, text.lengths, strict=True):
            trail.synced = length
        return 0

    def _redo(self, text: Text, cache: KVCache) -> int:
        """Returns how many stale entries the roots take along."""
        stale = self.catch_up(text, cache, LONGEST_REDO if self.fixed_redo is None else self.fixed_redo)
        for row, length in zip(text.rows, text.lengths, strict=True):
            self._trails[row].synced = length + 1
        return stale if self.fixed_redo is None else self.fixed_redo

    def rewind(self, length: int) -> None:
        for trail in self._trails:
            trail.synced = trail.synced and min(trail.synced, length)
        self._admitted = {row: min(count, length) for row, count in self._admitted.items()}

    def _admit(self, text: Text) -> None:
        if text.is_crowd:
            self.heads.vocabulary.serve_crowd()
            return
        self.heads.vocabulary.serve(self)
        if self._admitted and self.heads.prefix_only:
            return  # a growing vocabulary would change a prefix's probabilities from one round to the next
        if all(len(text.texts[row]) < self._admitted.get(row, -ADMITTED) + ADMITTED for row in text.rows):
            return
        self.heads.vocabulary.admit(token for row in text.rows for token in text.texts[row][self._admitted.get(row) :])
        self._admitted = {row: len(text.texts[row]) for row in text.rows}


class Advisor(Protocol):
    """Stops a draft early. It is shown the best probabilities on offer, and so reads the device."""

    def go_deeper(self, prob: float, nodes: int) -> bool: ...

    def leaves(self, probs: list[list[float]], nodes: int) -> list[int]:
        """Returns how many each row gets."""


class TreeDrafter(Drafter):
    """On its own it drafts the same shape every round. `auto` gives it a plan for each."""

    def __init__(self, setup: Setup, plan: Plan | None = None) -> None:
        shape = setup.shape
        text = setup.text
        self.plan = plan or tree_plan(shape.size or 1, shape.length or 1, shape.width)
        self.max_nodes = self.plan.size + 1
        self.heads = setup.heads()
        self.taps = self.heads.taps
        self.lookups = [trail.lookup for trail in setup.trails]
        self.on_host = setup.backend.traits.free_host_reads
        self.state = HeadState(self.heads, setup.trails, None if self.on_host else self.plan.depth)
        self.temperature = upload(text.temperatures, text.device, torch.float32).view(-1, 1, 1) if text.noise else None

    def draft(self, text: Text, cache: KVCache) -> Draft:
        return self.draft_to(self.plan, text, cache)

    def catch_up(self, text: Text, cache: KVCache) -> None:
        if self.heads.has_entries:
            self.state.catch_up(text, cache)

    def draft_to(
        self,
        plan: Plan,
        text: Text,
        cache: KVCache,
        copied: Sequence[list[int]] = (),
        ngram_probs: Sequence[list[float]] = (),
        advisor: Advisor | None = None,
    ) -> Draft:
        """Each row's copied chain competes with the head's tokens, and `advisor` may stop the draft early."""
        if advisor:
            noisy = min(plan.levels, NOISY_LEVELS)
        elif self.on_host:
            noisy = plan.levels
        else:
            noisy = plan.depth
        inputs = self._inputs(text, noisy, copied, ngram_probs)
        arguments = (self.heads, self.state.roots(text, cache), plan, inputs)
        pool = ListPool if self.on_host else TensorPool
        tree, exited = cache.launch(draft_likely, *arguments, pool, advisor, reach=plan.size + 1)
        return Draft(tree, plan.depth, exited, plan.levels, copied)

    def next_tokens(self, text: Text, cache: KVCache) -> dict[int, float]:
        """Returns the probabilities of the likeliest tokens after the root, for the first row."""
        builder = TreeBuilder(self.heads, cache, self.state.roots(text, cache))
        probs, tokens = head_candidates(builder, self._inputs(text, 1), BRANCHES)
        return dict(zip(tokens[0, 0].tolist(), probs[0, 0].nan_to_num(0).tolist(), strict=True))

    def _inputs(
        self, text: Text, noisy: int, copied: Sequence[list[int]] = (), ngram_probs: Sequence[list[float]] = ()
    ) -> DraftInputs:
        """The first `noisy` levels are shown the noise that sampling will use."""
        return DraftInputs(
            copied=upload(list(copied), text.device) if copied else None,
            ngram_probs=upload(list(ngram_probs), text.device, torch.float32) if copied else None,
            noise=text.noise.peek(text.rows, noisy) if text.noise else None,
            temperature=self.temperature,
            copier=self._copier(text),
        )

    def _copier(self, text: Text) -> Copier:
        texts = [text.texts[row] for row in text.rows]
        if self.on_host:
            return ListCopier([self.lookups[row] for row in text.rows], texts)
        return TensorCopier.of(texts, text.device)


def draft_likely(
    cache: KVCache,
    heads: DraftHeads,
    roots: Roots,
    plan: Plan,
    inputs: DraftInputs,
    pool_type: type[Pool],
    advisor: Advisor | None = None,
) -> tuple[Tree, int]:
    """Returns the tree, and how many of its nodes have been through the trunk.

    Without an advisor it reads no value.
    """
    builder = TreeBuilder(heads, cache, roots)
    pool = pool_type(builder.tree, inputs)
    for level in range(plan.levels):
        if level:
            width = min(plan.width, plan.size - builder.tree.size)
            if width < 1:
                break
            if advisor and not advisor.go_deeper(fmean(best for (best,) in pool.best(1)), builder.tree.size):
                break
            builder.grow_to(pool.take(width))
        branches = max(BRANCHES, plan.width, math.ceil(plan.size / plan.levels))
        pool.add_children(*head_candidates(builder, inputs, branches))
    nodes = builder.tree.size
    room = plan.size + 1 - nodes
    leaves = advisor.leaves(pool.best(room), nodes) if advisor else [room]
    if any(leaves):
        builder.grow_to(pool.take(max(leaves)))
    return builder.tree.cut_to([nodes + count for count in leaves]), builder.exited


def head_candidates(builder: TreeBuilder, inputs: DraftInputs, branches: int) -> tuple[Tensor, Tensor]:
    """Runs the head on the newest nodes. Returns their likeliest children's probs and tokens, [batch, nodes, n]."""
    logits = builder.consult_heads()[0]
    vocabulary = builder.heads.vocabulary
    spec = builder.heads.specs[0]
    sharpness = spec.sharpness
    wanted = branches if inputs.noise is None else max(branches, NOISY_BRANCHES)
    probs, tokens = vocabulary.likeliest(logits, sharpness, wanted)
    probs = probs.to(builder.tree.tokens.device)
    tokens = tokens.to(builder.tree.tokens.device)
    if inputs.copier:
        probs, tokens = inputs.copier.mixed(builder.tree, probs, tokens, spec.copy_weight)
    if inputs.noise is None or inputs.temperature is None:
        return probs, tokens
    # The noise that sampling will use is known already, so the tokens that it favours move up.
    depths = builder.tree.depths[:, -tokens.shape[1] :, None].clamp(max=inputs.noise.shape[1] - 1)
    noise = inputs.noise.flatten(1).gather(1, (depths * inputs.noise.shape[2] + tokens).flatten(1))
    tilted = probs.log() - noise.view_as(tokens).log() * (inputs.temperature * sharpness)
    probs, kept = (tilted.softmax(-1) * probs.sum(-1, keepdim=True)).topk(min(branches, tokens.shape[2]))
    return probs, tokens.gather(2, kept)
