"""What one call leaves for the next: the prefix cache, and earlier answers for n-gram lookup.

The prefix cache holds the keys, values and states of earlier texts in a trie of blocks, so a shared start lies once.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from selfspec.drafters.ngram import Answers
from selfspec.engine.cache import KVCache
from selfspec.engine.text import Text
from selfspec.errors import SelfSpecError
from selfspec.models.changes import Values
from selfspec.models.parts import ModelParts
from selfspec.utils.machine import free_memory

BLOCK = 64  # tokens; texts that part inside a block each hold their own copy of its start
BUDGET_VARIABLE = "SELFSPEC_PREFIX_CACHE_MB"
HOST_BUDGET = 512_000_000  # bytes
ANSWER_TOKENS = 1 << 15  # about 10 MB with their index
ANSWER_STORES = 16  # one for each choice of adapters and each owner


@dataclass(frozen=True)
class Scope:
    """Whose texts a call may reuse. By default it shares everything with every other call that has the default.

    A text is filed under its `keys`, and two texts share no state from the first key on in which they differ.
    """

    owner: Hashable = None
    salts: Mapping[int, Hashable] = field(default_factory=dict)  # by position in the text

    @property
    def shares_answers(self) -> bool:
        """As drafts. A draft is taken token by token, so it could be guessed token by token."""
        return not self.salts

    def keys(self, text: Sequence[int]) -> list[Hashable]:
        keys: list[Hashable] = list(text)
        for position, salt in self.salts.items():
            if position < len(keys):
                keys[position] = (salt, keys[position])
        return [(self.owner, first) for first in keys[:1]] + keys[1:]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the calls of `generate` within."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    return _CURRENT.get() or Scope()


@dataclass(eq=False)
class Block:
    tokens: Sequence[Hashable]  # only a text's last block has fewer than BLOCK
    tensors: list[Tensor]
    parent: Hashable  # a Block, or for the first one the layout

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class PrefixCache:
    """A text's `tensors` have a slot for each token on their last axis but one. `layout` says what they hold.

    A text is a key for each token: the token itself, or the token with a salt.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0  # bytes
        self._children: dict[Hashable, list[Block]] = {}
        # Least recently used first. A block is used after its children, so the first is always a leaf.
        self._blocks: OrderedDict[Block, None] = OrderedDict()

    def load(self, text: Sequence[Hashable], tensors: list[Tensor], layout: Hashable) -> int:
        """Fills in the longest start of `text` that is known, and returns its length."""
        path, known = self._find(text, layout)
        for start, block in zip(range(0, known, BLOCK), path, strict=True):
            count = min(BLOCK, known - start)
            for target, source in zip(tensors, block.tensors, strict=True):
                target.narrow(-2, start, count).copy_(source.narrow(-2, 0, count))
        return known

    def store(self, text: Sequence[Hashable], tensors: list[Tensor], layout: Hashable) -> bool:
        """Keeps as much of the start of `text` as the budget holds, and returns whether that is all."""
        token_size = sum(tensor.nbytes // tensor.shape[-2] for tensor in tensors)
        kept = text[: self.budget // token_size]
        path, known = self._find(kept, layout)
        if known < len(kept):
            if known % BLOCK and len((last := path.pop()).tokens) == known % BLOCK:
                self._drop(last)  # the text goes on from its end, so a longer block replaces it
            self._touch(path)
            while self.size + (len(kept) - BLOCK * len(path)) * token_size > self.budget:
                self._drop(next(iter(self._blocks)))
            for start in range(BLOCK * len(path), len(kept), BLOCK):
                tokens = kept[start : start + BLOCK]
                copies = [tensor.narrow(-2, start, len(tokens)).clone() for tensor in tensors]
                path.append(self._add(Block(tokens, copies, path[-1] if path else layout)))
        self._touch(path)
        return len(kept) == len(text)

    def _find(self, text: Sequence[Hashable], layout: Hashable) -> tuple[list[Block], int]:
        """The blocks along `text`, and how many of its tokens they hold. The last may go on otherwise."""
        path: list[Block] = []
        known = 0
        while known == BLOCK * len(path) and (children := self._children.get(path[-1] if path else layout)):
            wanted = text[known : known + BLOCK]
            count, best = max(
                ((shared_length(child.tokens, wanted), child) for child in children), key=lambda pair: pair[0]
            )
            if not count:
                break
            path.append(best)
            known += count
        return path, known

    def _touch(self, path: list[Block]) -> None:
        for block in reversed(path):
            self._blocks.move_to_end(block)

    def _add(self, block: Block) -> Block:
        self._children.setdefault(block.parent, []).append(block)
        self._blocks[block] = None
        self.size += block.size
        return block

    def _drop(self, leaf: Block) -> None:
        self._children[leaf.parent].remove(leaf)
        self._children.pop(leaf, None)
        del self._blocks[leaf]
        self.size -= leaf.size


def shared_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class Memory:
    """For one state of the model's weights. To forget is to make a new one, which no call under way can write to."""

    def __init__(self, parts: ModelParts, remember: bool | None, notice: Callable[[str], None]) -> None:
        """With `remember=None` it keeps answers alone, which no change to the weights can make wrong."""
        self.device, self.notice, self._is_hybrid = parts.device, notice, parts.is_hybrid
        self._adapters: Hashable = ()
        self._answers: dict[Hashable, Answers] | None = None if remember is False else {}  # least recently used first
        self.prefixes = PrefixCache(_budget(parts.device) if remember else 0)
        self._values = Values(parts.model) if self.prefixes.budget else None

    def switch(self, adapters: Hashable) -> None:
        """A call sees only what was left under the same choice of peft's adapters."""
        self._adapters = adapters

    @property
    def answers(self) -> Answers | None:
        if self._answers is None or not (scope := current_scope()).shares_answers:
            return None
        key = (self._adapters, scope.owner)
        answers = self._answers.pop(key, None) or Answers(ANSWER_TOKENS)
        self._answers = dict([*self._answers.items(), (key, answers)][-ANSWER_STORES:])
        return answers

    def is_stale(self) -> bool:
        return self._values is not None and self._values.have_changed()

    def may_reuse(self) -> bool:
        """Whether, in this call, a token's states depend on nothing but the text and the weights."""
        if self._values is None:
            return False
        if self._is_hybrid:
            self.notice(
                "The prefix cache is off for a hybrid. To continue a conversation, pass its cache to generate."
            )
            return False
        if self._values.has_hooks():
            self.notice("A hook may change what the layers compute, so the prefix cache is off until you remove it.")
            return False
        if torch.is_autocast_enabled(self.device.type):
            self.notice("The prefix cache is off under autocast. Load the model with that dtype instead.")
            return False
        return True

    def load_prefixes(self, text: Text, cache: KVCache) -> list[int]:
        """Returns how many tokens of each row the empty `cache` now holds."""
        texts = map(current_scope().keys, text.texts)
        return [self.prefixes.load(keys, *self._row(cache, row)) for row, keys in enumerate(texts)]

    @contextmanager
    def keeping_prefixes(self, text: Text, cache: KVCache) -> Iterator[None]:
        """Around the answering of prompts that `cache` holds. However that ends, the prompts are kept."""
        prompts = [list(tokens) for tokens in text.texts]
        if is_batch := len(prompts) > 1:  # a row that ends early leaves the cache
            self._store(prompts, cache)
        try:
            yield
        except BaseException:
            if not is_batch:
                self._store(prompts, cache)
            raise
        self._store([text.texts[row][:-1] for row in text.rows], cache)

    def _store(self, texts: list[list[int]], cache: KVCache) -> None:
        try:
            keyed = map(current_scope().keys, texts)
            fit = [self.prefixes.store(keys, *self._row(cache, row)) for row, keys in enumerate(keyed)]
        except BaseException as error:
            self.prefixes = PrefixCache(self.prefixes.budget)  # it was left half changed
            if not isinstance(error, torch.OutOfMemoryError):  # which is not worth a finished answer
                raise
            self.notice(f"The prefix cache ran out of memory, and was emptied. Lower {BUDGET_VARIABLE}.")
        else:
            if not all(fit):
                self.notice(
                    f"A text outgrew the prefix cache's {self.prefixes.budget / 1e6:.0f} MB, so only its start is "
                    f"kept. Set {BUDGET_VARIABLE} to raise that."
                )

    def store_answers(self, text: Text) -> None:
        if (answers := self.answers) is not None:
            for tokens, length in zip(text.texts, text.request.mask.sum(1).tolist(), strict=True):
                answers.store(tokens[:length], tokens[length:])

    def _row(self, cache: KVCache, place: int) -> tuple[list[Tensor], Hashable]:
        """With other taps a cache holds other states. A head's own layer comes along, though the head redoes it."""
        tensors = [tensor[:, place] for tensor in cache.tensors]
        return tensors, (self._adapters, tuple(cache.taps), tuple(map(len, tensors)))


def _budget(device: torch.device) -> int:
    if chosen := os.environ.get(BUDGET_VARIABLE):
        if not chosen.isdecimal():
            raise SelfSpecError(f"{BUDGET_VARIABLE} must be a whole number of megabytes, not {chosen!r}.")
        return int(chosen) * 1_000_000
    free = free_memory(device)
    return free // 10 if device.type == "cuda" else min(HOST_BUDGET, free // 4)
