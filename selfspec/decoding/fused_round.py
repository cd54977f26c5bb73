"""The same round, with each step in one call to the CPU kernel.

Streaming the weights empties the CPU's caches, so every small tensor operation between two products starts cold.
"""

from typing import Any

import torch
from torch import Tensor

from selfspec.decoding.round import Round
from selfspec.drafting.growth import Growth, Roots
from selfspec.drafting.tree import Tree
from selfspec.runtime.changes import is_hooked
from selfspec.runtime.fused import FusedRunner, FusedStack
from selfspec.runtime.kernel.library import CHead, CModel, CSpan, CTree, address
from selfspec.runtime.matrices import PanelMatrix
from selfspec.runtime.packing import Packed
from selfspec.runtime.passes import FINAL
from selfspec.runtime.store import Store

NO_MEMORY, UNKNOWN_TOKEN = 1, 2  # the kernel's outcomes


def fuse_round(round: Round) -> Round:
    """The round as it is, unless the kernel holds every part of it."""
    anatomy, heads = round.runner.anatomy, round.drafter.heads if round.drafter else []
    if not isinstance(round.runner, FusedRunner) or len(heads) > 1:
        return round
    linears = [anatomy.embedding, anatomy.lm_head, *(head.fuse for head in heads)]
    has_linears = all(isinstance(part, Packed) and isinstance(part.matrix, PanelMatrix) for part in linears)
    has_linears &= not any(map(is_hooked, linears))
    return FusedRound(round) if has_linears and all(isinstance(head.twin, FusedStack) for head in heads) else round


class FusedRound(Round):
    runner: FusedRunner

    def __init__(self, round: Round) -> None:
        super().__init__(round.passes, round.drafter, round.pool_type)
        runner, self.library = self.runner, self.runner.library
        self._layers = FusedStack(runner, runner.anatomy.layers, 0)
        ends = map(_matrix, (runner.anatomy.embedding, runner.anatomy.lm_head))
        exit_layer = max(self.passes.exits, default=0)
        self._model = CModel(
            *ends, self._layers.structs, address(runner.anatomy.norm.weight), exit_layer, runner.depth
        )
        if drafter := self.drafter:
            (head,), words = drafter.heads, drafter.vocabulary
            assert isinstance(head.twin, FusedStack) and isinstance(words.weights, PanelMatrix)
            parts = (_matrix(head.fuse), words.weights.struct, head.twin.structs, address(words.bias))
            self._head = CHead(*parts, drafter.prefix_only)

    def growth(self, store: Store, roots: Roots) -> Growth:
        return _FusedGrowth(self, store, roots)

    def run_trunk(self, store: Store, roots: Roots, tree: Tree, start: int) -> None:
        self._call(self.library.run_trunk, store, roots, tree, start, torch.get_num_threads())

    def run_head(self, store: Store, roots: Roots, tree: Tree, start: int) -> Tensor:
        logits = _floats(store, tree.size - start, self._head.vocabulary.outputs)
        arguments = (start or -roots.redo, torch.get_num_threads(), self._head, logits.data_ptr())
        self._call(self.library.run_head, store, roots, tree, *arguments)
        return logits

    def verify(self, store: Store, roots: Roots, tree: Tree, exit_states: Tensor) -> Tensor:
        logits = _floats(store, tree.size, self._model.lm_head.outputs)
        self._call(self.library.run_rest, store, roots, tree, torch.get_num_threads(), logits.data_ptr())
        return logits

    def close_up(self, store: Store, lengths: Tensor, path: Tensor) -> None:
        lengths, path = lengths.contiguous(), path.contiguous()
        moves = (address(lengths, torch.long), address(path, torch.long), path.shape[1])
        for tensor in store.tensors:
            self.library.close_up(address(tensor), *tensor.shape, *moves)

    def _call(self, step: Any, store: Store, roots: Roots, tree: Tree, *arguments: Any) -> None:
        (keys,), (values,) = store.keys, store.values
        batch, slots = keys.shape[1], keys.shape[3]
        if roots.extent > slots or tree.tokens.shape[0] != batch:
            raise RuntimeError("The round does not fit the cache.")  # C would not notice
        arrays = [array.contiguous() for array in (roots.lengths, tree.tokens, tree.parents)]
        tables = address(roots.first, torch.long), *map(address, (self.runner.rotations(roots.extent), keys, values))
        cache = CSpan(batch, 0, tree.size, roots.extent, None, None, None, None, *tables, *keys.stride()[:3])
        # With no head there is one state, which holds the embeddings until the last layer's output replaces them.
        states = map(address, (store.states[-1], store.states[FINAL]))
        outcome = step(
            self._model, CTree(cache, *states, slots, *(address(array, torch.long) for array in arrays)), *arguments
        )
        if outcome == NO_MEMORY:
            raise MemoryError("No memory left for the CPU kernel's activations.")
        if outcome == UNKNOWN_TOKEN:
            raise IndexError("A token lies outside the model's vocabulary. Check pad_token_id and the prompt.")


class _FusedGrowth(Growth):
    """Exit states stay in the store, where verifying finds them."""

    def __init__(self, round: FusedRound, store: Store, roots: Roots) -> None:
        super().__init__(round.passes, round.drafter, store, roots)
        self.round = round

    def consult_heads(self) -> list[Tensor]:
        start = self._done
        self._reach_exit()
        return [self.round.run_head(self.store, self.roots, self.tree, start)]

    def finish(self) -> tuple[Tree, Tensor]:
        if self._done < self.tree.size:
            self._reach_exit()
        return self.tree, self.store.states[-1]

    def _reach_exit(self) -> None:
        self.round.run_trunk(self.store, self.roots, self.tree, self._done)
        self._done = self.tree.size


def _matrix(module: Any) -> Any:
    return module.matrix.struct


def _floats(store: Store, nodes: int, size: int) -> Tensor:
    return torch.empty(store.rows.shape[0], nodes, size, dtype=torch.float32, device="cpu")
