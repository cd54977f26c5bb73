"""The four steps of a round. Given a fixed plan, none of them reads a value from the device."""

import torch
from torch import Tensor

from selfspec.decoding.matching import Picker, follow
from selfspec.drafting.growth import Growth, Roots
from selfspec.drafting.head_drafter import HeadDrafter
from selfspec.drafting.likely import Advisor, Plan, Pool, draft_likely
from selfspec.drafting.offers import Hints
from selfspec.drafting.tensor_pool import TensorPool
from selfspec.drafting.tree import Tree
from selfspec.runtime.passes import Passes
from selfspec.runtime.store import Store


class Round:
    keeps_shapes = False  # whether a new shape is dear, so that finished rows had better stay

    def __init__(self, passes: Passes, drafter: HeadDrafter | None, pool_type: type[Pool] = TensorPool) -> None:
        self.passes, self.drafter, self.runner, self.pool_type = passes, drafter, passes.runner, pool_type

    def new_store(self, batch: int, slots: int, stacked: bool = True) -> Store:
        heads = len(self.passes.exits)
        return self.runner.new_store(batch, slots, heads=heads, states=self.passes.states, stacked=stacked)

    def begin(self, store: Store, slots: int) -> int:
        """Makes room for a round that reaches `slots`, and returns its extent."""
        store.reserve(slots)
        return slots

    def catch_up(self, store: Store, roots: Roots, count: int) -> None:
        """Gives the head the last `count` committed tokens."""
        assert self.drafter is not None
        self.drafter.catch_up(store, roots.lengths, count, roots.extent, roots.first)

    def growth(self, store: Store, roots: Roots) -> Growth:
        return Growth(self.passes, self.drafter, store, roots)

    def draft(
        self, store: Store, roots: Roots, plan: Plan, hints: Hints, advisor: Advisor | None = None
    ) -> tuple[Tree, Tensor]:
        return draft_likely(self.growth(store, roots), plan, hints, self.pool_type, advisor)

    def verify(self, store: Store, roots: Roots, tree: Tree, exit_states: Tensor) -> Tensor:
        """The model's logits after every node, [batch, nodes, vocabulary]."""
        final = self.passes.rest(exit_states, tree.span(roots.lengths, roots.extent), store)
        return self.runner.logits(self.runner.norm(final))

    def match(
        self, tree: Tree, logits: Tensor, picker: Picker, noise: Tensor | None, seen: Tensor | None, depth: int
    ) -> tuple[Tensor, Tensor]:
        """The accepted nodes and the tokens to emit, as `follow` gives them."""
        return follow(tree, picker.pick(tree, logits, noise, seen), depth)

    def close_up(self, store: Store, lengths: Tensor, path: Tensor) -> None:
        """Moves the cache entries of the accepted nodes, [batch, count], to follow the root."""
        store.move(lengths + path, lengths + torch.arange(1, path.shape[1] + 1, device=path.device))
