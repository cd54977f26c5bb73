"""Runs a head of any kind as programs of the backend, by tracing its `draft`."""

import copy
from functools import partial
from typing import Any

from torch import Tensor

from selfspec.backends.traced import ProgramToken, TracingBackend
from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import CHUNK, Tree
from selfspec.heads.base import Head
from selfspec.heads.passes import HeadPass
from selfspec.heads.vocabulary import DraftVocabulary


class TracedPass(HeadPass):
    def __init__(self, token: ProgramToken, head: Head, parents_are_verified: bool) -> None:
        self.token = token
        self.head = head
        self.parents_are_verified = parents_are_verified
        self.positions = token.positions
        self.root_positions = token.lengths
        self.taps = head.taps(head.spec)

    def state(self, tap: int | None = None) -> Tensor:
        return self.token.state(self._index(tap))

    def parent_state(self, tap: int | None = None) -> Tensor:
        return self.token.parent_state(self._index(tap))

    def _index(self, tap: int | None) -> int:
        return FINAL if tap is None else 1 + self.taps.index(tap)

    def run_layer(self, x: Tensor) -> Tensor:
        assert self.head.draft_layer is not None
        return self.token.layers([self.head.draft_layer], self.head.cache_layer, x)

    def store(self, keys: Tensor, values: Tensor, spare: int = 0) -> None:
        self.token.store_entries(self.head.cache_layer + spare, keys, values)

    def attend(self, queries: Tensor, spare: int = 0) -> Tensor:
        return self.token.attend(self.head.cache_layer + spare, queries).transpose(1, 2)

    def attend_in_block(self, queries: Tensor, spare: int, window: int | None, is_causal: bool) -> Tensor:
        return self.token.attend_in_block(self.head.cache_layer + spare, queries, window, is_causal).transpose(1, 2)

    def rotations(self, layer: int) -> Any:
        return self.token.rotations(layer)

    def borrow(self, layer: int, key_heads: Tensor, queries: Tensor) -> Tensor:
        return self.token.borrow(layer, key_heads, queries).transpose(1, 2)


class FusedHead:
    """It takes the same steps as `DraftHeads`, for one head, or raises NotUnderstood if they cannot be traced."""

    def __init__(self, backend: TracingBackend, head: Head, vocabulary: DraftVocabulary, window: int | None) -> None:
        self.backend = backend
        self.head = head
        self.vocabulary = vocabulary
        self.window = window
        self._trunk = backend.trunk_program(head.taps(head.spec), head.spec.layer)
        self._root = backend.trace(partial(self._draft, parents_are_verified=True))
        self._below = backend.trace(partial(self._draft, parents_are_verified=False))
        self._entries = backend.trace(partial(self._draft, parents_are_verified=True, keeps_output=False))
        self._logits = backend.trace(self._read_out)

    def on(self, backend: TracingBackend) -> "FusedHead":
        """Returns the same programs, for the backend's low-bit twin to run."""
        other = copy.copy(self)
        other.backend = backend
        return other

    def logits(self, tree: Tree, cache: KVCache, start: int, redo: int) -> Tensor:
        nodes = self.backend.tree_pass(tree, cache)
        nodes.run(self._trunk, [start])
        if start:
            nodes.run(self._below, [start], self._firsts(cache))
        else:
            nodes.run(self._root, [-redo], self._firsts(cache))
        return nodes.run(self._logits, [start]).view(len(tree.tokens), tree.size - start, -1)

    def run_block(self, block: Tree, cache: KVCache) -> None:
        self.backend.tree_pass(block, cache).run(self._below, [0], self._firsts(cache))

    def catch_up(self, cache: KVCache, count: int) -> None:
        lengths = self.backend.committed(cache)
        for left in range(count, 0, -CHUNK):
            ends = [max(length - max(left - CHUNK, 0), 0) for length in lengths]
            tokens = self.backend.text_pass(ends, cache)
            tokens.run(self._entries, [-min(left, CHUNK)], self._firsts(cache))

    def _firsts(self, cache: KVCache) -> list[int]:
        """Returns the first slot that each row's head sees."""
        skipped = 0 if self.head.sees_first_token else 1
        rows = zip(cache.first, self.backend.committed(cache), strict=True)
        return [max(first + skipped, length - (self.window or length)) for first, length in rows]

    def _traceable(self, token: ProgramToken) -> Head:
        head = copy.copy(self.head)
        head.module = token.traceable(head.module)
        head.model_norm = token.traceable(head.model_norm)
        return head

    def _draft(self, token: ProgramToken, parents_are_verified: bool, keeps_output: bool = True) -> None:
        output = self._traceable(token).draft(TracedPass(token, self.head, parents_are_verified))
        if keeps_output:  # otherwise all that follows its keys and values falls away
            token.keep_state(FINAL, output)

    def _read_out(self, token: ProgramToken) -> Tensor:
        words = self.vocabulary
        normed = self._traceable(token).normalize(token.state(FINAL))
        logits = token.read_out(words.weights, normed)
        return words.shape_logits(logits) + words.bias
