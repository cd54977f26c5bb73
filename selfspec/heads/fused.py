"""Runs a head of any kind in the CPU kernel, by tracing its `draft`."""

import copy
from typing import cast

import torch
from torch import Tensor

from selfspec.backends.cpu.backend import CpuBackend, KernelPass
from selfspec.backends.cpu.cache import KernelCache
from selfspec.backends.cpu.layers import TracedToken
from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import CHUNK, Tree
from selfspec.heads.base import Head, HeadPass
from selfspec.heads.vocabulary import DraftVocabulary


class TracedPass(HeadPass):
    def __init__(self, token: TracedToken, head: Head, parents_are_verified: bool) -> None:
        self.token = token
        self.head = head
        self.parents_are_verified = parents_are_verified
        self.positions = token.positions
        self.taps = head.taps(head.spec)

    def state(self, tap: int) -> Tensor:
        return self.token.state(1 + self.taps.index(tap))

    def parent_state(self, tap: int | None = None) -> Tensor:
        return self.token.parent_state(FINAL if tap is None else 1 + self.taps.index(tap))

    def run_layer(self, x: Tensor) -> Tensor:
        assert self.head.draft_layer is not None
        return self.token.layers([self.head.draft_layer], self.head.cache_layer, x)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, spare: int = 0) -> Tensor:
        self.token.store_entries(index := self.head.cache_layer + spare, keys, values)
        return self.token.attend(index, queries).transpose(1, 2)


class FusedHead:
    """The same steps as `DraftHeads`, for one head. It raises NotUnderstood if the kernel cannot run that."""

    def __init__(self, backend: CpuBackend, head: Head, vocabulary: DraftVocabulary, window: int | None) -> None:
        self.backend = backend
        self.head = head
        self.vocabulary = vocabulary
        self.window = window
        self._trunk = backend.trunk_program(head.taps(head.spec), head.spec.layer)
        self._root, self._below = (backend.trace(self._draft, is_root) for is_root in (True, False))
        self._entries, self._logits = backend.trace(self._draft, True, False), backend.trace(self._read_out)

    def logits(self, tree: Tree, cache: KVCache, start: int, redo: int) -> Tensor:
        nodes = KernelPass.over(self.backend, [(tree, cache)])
        nodes.run(self._trunk, [start])
        nodes.run(self._below if start else self._root, [start or -redo], self._firsts(cache))
        return nodes.run(self._logits, [start]).view(len(tree.tokens), tree.size - start, -1)

    def catch_up(self, cache: KVCache, count: int) -> None:
        lengths = cast(KernelCache, cache).committed
        none = torch.empty(len(cache.rows), 0, dtype=torch.long, device="cpu")
        for left in range(count, 0, -CHUNK):
            ends = [max(length - max(left - CHUNK, 0), 0) for length in lengths]
            tokens = KernelPass(self.backend, [(cache, none, None, ends)])
            tokens.run(self._entries, [-min(left, CHUNK)], self._firsts(cache))

    def _firsts(self, cache: KVCache) -> list[int]:
        rows = zip(cache.first, cast(KernelCache, cache).committed, strict=True)
        return [
            max(first + (not self.head.sees_first_token), length - (self.window or length)) for first, length in rows
        ]

    def _traceable(self, token: TracedToken) -> Head:
        head = copy.copy(self.head)
        head.module = token.traceable(head.module)
        head.model_norm = token.traceable(head.model_norm)
        return head

    def _draft(self, token: TracedToken, parents_are_verified: bool, keeps_output: bool = True) -> None:
        output = self._traceable(token).draft(TracedPass(token, self.head, parents_are_verified))
        if keeps_output:  # otherwise all that follows its keys and values falls away
            token.keep_state(FINAL, output)

    def _read_out(self, token: TracedToken) -> Tensor:
        words = self.vocabulary
        normed = self._traceable(token).normalize(token.state(FINAL))
        logits = token.read_out(words.weights, normed)
        return words.shape_logits(logits) + words.bias
