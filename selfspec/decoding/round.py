"""The four steps of a round. Given a fixed plan, none of them reads a value from the device."""

import torch
from torch import Tensor

from selfspec.drafting.growth import Growth, Roots
from selfspec.drafting.head_drafter import HeadDrafter
from selfspec.drafting.likely import Advisor, Plan, Pool, draft_likely
from selfspec.drafting.offers import Hints
from selfspec.drafting.tensor_pool import TensorPool
from selfspec.drafting.tree import Tree
from selfspec.runtime.passes import Passes
from selfspec.runtime.store import Store


class Round:
    def __init__(self, passes: Passes, drafter: HeadDrafter | None, pool_type: type[Pool] = TensorPool) -> None:
        self.passes, self.drafter, self.runner, self.pool_type = passes, drafter, passes.runner, pool_type

    def new_store(self, batch: int, slots: int, stacked: bool = True) -> Store:
        heads = len(self.passes.exits)
        return self.runner.new_store(batch, slots, heads=heads, states=self.passes.states, stacked=stacked)

    def begin(self, store: Store, slots: int) -> int:
        """Makes room for a round that reaches `slots`, and returns its extent."""
        store.reserve(slots)
        return slots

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

    def match(self, tree: Tree, scores: Tensor, noise: Tensor | None, depth: int) -> tuple[Tensor, Tensor]:
        """Follows the model's own picks down the tree, which is no deeper than `depth`.

        Returns the accepted nodes, [batch, depth], and the tokens to emit, [batch, depth + 1], ended by -1.
        A row whose law is not a number emits none.
        """
        depths = tree.depths
        if noise is not None:
            scores = scores.softmax(-1) / noise.gather(1, depths[..., None].expand_as(scores))
        best, picks = scores.max(-1)
        wrong = (tree.tokens != picks.gather(1, tree.parents)) & (depths > 0)
        reached = ~(tree.ancestors & wrong[:, None]).any(-1)
        last = (depths * reached).argmax(1)
        on_path = tree.ancestors.gather(1, last[:, None, None].expand(-1, 1, tree.size))
        at_depth = on_path & (depths[:, None] == torch.arange(depth + 1, device=depths.device)[:, None])
        path = at_depth.byte().argmax(-1)
        stands = at_depth.any(-1)
        if noise is not None:
            stands = stands & ~best.gather(1, path).isnan().any(1, keepdim=True)
        return path[:, 1:].contiguous(), torch.where(stands, picks.gather(1, path), -1)

    def close_up(self, store: Store, lengths: Tensor, path: Tensor) -> None:
        """Moves the cache entries of the accepted nodes, [batch, count], to follow the root."""
        store.move(lengths + path, lengths + torch.arange(1, path.shape[1] + 1, device=path.device))
