"""The same round, with each step replayed as a recorded graph. At batch 1 a GPU would otherwise wait for launches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from selfspec.decoding.matching import Picker
from selfspec.decoding.round import Round
from selfspec.decoding.static import StaticRound
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Advisor, Plan
from selfspec.drafting.offers import Hints
from selfspec.drafting.tree import Tree
from selfspec.runtime.graphs import Graphs
from selfspec.runtime.recording import Recorder
from selfspec.runtime.store import Store

CATCH_UP = 64  # tokens; more than the head ever misses in a pause, so that one graph serves them all


class GraphedRound(Round):
    """A step's results hold only until that step runs again."""

    keeps_shapes = True

    def __init__(self, inner: StaticRound, recorder: Recorder) -> None:
        super().__init__(inner.passes, inner.drafter)
        self.inner, self.graphs = inner, Graphs(recorder)

    def new_store(self, batch: int, slots: int, stacked: bool = True) -> Store:
        if not self.inner.keeps_store(batch, slots):
            self.graphs.clear()
        return self.inner.new_store(batch, slots)

    def begin(self, store: Store, slots: int) -> int:
        if not self.inner.has_room(store, slots):
            self.graphs.clear()
        return self.inner.begin(store, slots)

    def catch_up(self, store: Store, roots: Roots, count: int) -> None:
        if count > CATCH_UP:
            return self.inner.catch_up(store, roots, count)
        return self._replay(self.inner.catch_up, store, roots, CATCH_UP, reach=CATCH_UP)

    def draft(
        self, store: Store, roots: Roots, plan: Plan, hints: Hints, advisor: Advisor | None = None
    ) -> tuple[Tree, Tensor]:
        return self._replay(self.inner.draft, store, roots, plan, hints, reach=plan.size + 1)

    def verify(self, store: Store, roots: Roots, tree: Tree, exit_states: Tensor) -> Tensor:
        bare = Roots(tree.tokens, roots.lengths, roots.extent)  # each input costs a copy
        return self._replay(self.inner.verify, store, bare, tree, exit_states, reach=tree.size)

    def match(
        self, tree: Tree, logits: Tensor, picker: Picker, noise: Tensor | None, seen: Tensor | None, depth: int
    ) -> tuple[Tensor, Tensor]:
        return self.graphs.run(self.inner.match, (tree, logits, picker, noise, seen, depth))

    def close_up(self, store: Store, lengths: Tensor, path: Tensor) -> None:
        self.graphs.run(self.inner.close_up, (store, lengths, path), lambda: store.around(lengths, path.shape[1]))

    def _replay(self, step: Callable[..., Any], store: Store, roots: Roots, *inputs: Any, reach: int) -> Any:
        """The step writes no further than `reach` slots from each row's length."""
        return self.graphs.run(step, (store, roots, *inputs), lambda: store.around(roots.lengths, reach))
