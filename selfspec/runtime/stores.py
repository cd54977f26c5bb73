"""Where the prefix cache keeps earlier texts: their keys and values in a trie of blocks, so that a shared start lies
once, and a hybrid's recurrent states at a few places in each.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

BLOCK = 64  # the most tokens in a block


@dataclass(eq=False)
class Block:
    tokens: Sequence[Hashable]
    tensors: list[Tensor]
    parent: Hashable  # a Block, or for the first one the layout

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class BlockTrie:
    """It is a radix tree: a block ends where two texts part, so finding a text takes no longer among many others.

    A text is a key for each token: the token itself, or the token with a salt. Its `tensors` have a slot for each
    token on their last axis but one, and `layout` says what they hold.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget  # bytes
        self.size = 0
        self._children: dict[Hashable, dict[Hashable, Block]] = {}  # by parent, and then by first token
        # Least recently used first. A block is used after its children, so the first is always a leaf.
        self._blocks: OrderedDict[Block, None] = OrderedDict()

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def load(self, text: Sequence[Hashable], tensors: list[Tensor], layout: Hashable, filled: int = 0) -> int:
        """Fills in the longest start of `text` that is known, unless more is `filled`. Returns the longer length."""
        path, known = self._find(text, layout)
        if known <= filled:
            return filled
        start = 0
        for block in path:
            count = min(len(block.tokens), known - start)
            for target, source in zip(tensors, block.tensors, strict=True):
                target.narrow(-2, start, count).copy_(source.narrow(-2, 0, count))
            start += count
        return known

    def store(self, text: Sequence[Hashable], tensors: list[Tensor], layout: Hashable) -> bool:
        """Keeps as much of the start of `text` as the budget holds, and returns whether that is all."""
        token_size = sum(tensor.nbytes // tensor.shape[-2] for tensor in tensors)
        kept = text[: self.budget // token_size]
        path, known = self._find(kept, layout)
        if known < len(kept):
            surplus = _length(path) - known
            if surplus:
                path[-1] = self._split(path[-1], len(path[-1].tokens) - surplus)
            self._touch(path)
            self.trim(self.budget - (len(kept) - known) * token_size)
            for start in range(known, len(kept), BLOCK):
                tokens = kept[start : start + BLOCK]
                parent = path[-1] if path else layout
                path.append(self._add(Block(tokens, _copies(tensors, start, len(tokens)), parent)))
        self._touch(path)
        return len(kept) == len(text)

    def discard(self, text: Sequence[Hashable], layout: Hashable) -> None:
        """Drops the blocks that hold nothing but a part of `text`, and that no other text goes on from."""
        path, known = self._find(text, layout)
        if _length(path) == known:
            while path and not self._children.get(path[-1]):
                self._drop(path.pop())

    def trim(self, size: int) -> None:
        while self._blocks and self.size > size:
            self._drop(next(iter(self._blocks)))

    def _find(self, text: Sequence[Hashable], layout: Hashable) -> tuple[list[Block], int]:
        """Returns the blocks along `text`, and how many of its tokens they hold. The last may go on otherwise."""
        path: list[Block] = []
        known = 0
        children = self._children.get(layout, {})
        while known < len(text) and text[known] in children:
            block = children[text[known]]
            path.append(block)
            count = shared_length(block.tokens, text[known : known + BLOCK])
            known += count
            if count < len(block.tokens):
                break
            children = self._children.get(block, {})
        return path, known

    def _split(self, block: Block, count: int) -> Block:
        """Moves its first `count` tokens into a new parent, and returns that."""
        first = Block(block.tokens[:count], _copies(block.tensors, 0, count), block.parent)
        block.tensors = _copies(block.tensors, count, len(block.tokens) - count)
        block.tokens = block.tokens[count:]
        block.parent = first
        self._children[first] = {block.tokens[0]: block}
        self.size -= first.size
        return self._add(first)

    def _touch(self, path: list[Block]) -> None:
        for block in reversed(path):
            self._blocks.move_to_end(block)

    def _add(self, block: Block) -> Block:
        self._children.setdefault(block.parent, {})[block.tokens[0]] = block
        self._blocks[block] = None
        self.size += block.size
        return block

    def _drop(self, leaf: Block) -> None:
        del self._children[leaf.parent][leaf.tokens[0]]
        self._children.pop(leaf, None)
        del self._blocks[leaf]
        self.size -= leaf.size


def _length(path: list[Block]) -> int:
    return sum(len(block.tokens) for block in path)


def _copies(tensors: list[Tensor], start: int, count: int) -> list[Tensor]:
    return [tensor.narrow(-2, start, count).clone() for tensor in tensors]


@dataclass(eq=False)
class Checkpoint:
    """Holds a hybrid's recurrent states after `text`."""

    text: list[Hashable]
    states: list[Tensor]
    layout: Hashable

    @property
    def size(self) -> int:
        return sum(state.nbytes for state in self.states)


class Checkpoints:
    """A recurrent state cannot be wound back, so a hybrid goes on only from a place where its states were kept."""

    def __init__(self, budget: int, least: int) -> None:
        """It keeps the `least` latest, whatever their size."""
        self.budget = budget
        self.least = least
        self.size = 0
        self._kept: OrderedDict[int, Checkpoint] = OrderedDict()  # by hash, least recently used first

    def find(self, text: list[Hashable], layout: Hashable) -> Checkpoint | None:
        """Returns the last one along `text`."""
        for key in filter(self._kept.__contains__, reversed(_hashes_of_starts(text, layout))):
            found = self._kept[key]
            if found.layout == layout and found.text == text[: len(found.text)]:
                self._kept.move_to_end(key)
                return found
        return None

    def store(self, text: list[Hashable], states: list[Tensor], layout: Hashable) -> None:
        self.find(text, layout)  # which counts as a use of the one that this goes on from
        key = _hashes_of_starts(text, layout)[-1]
        if key not in self._kept:
            self._kept[key] = Checkpoint(text.copy(), [state.clone() for state in states], layout)
            self.size += self._kept[key].size
        self.trim(self.budget, self.least)

    def trim(self, size: int, least: int = 0) -> None:
        while len(self._kept) > least and self.size > size:
            self.size -= self._kept.popitem(last=False)[1].size


def _hashes_of_starts(text: list[Hashable], layout: Hashable) -> list[int]:
    return list(accumulate(text, lambda before, key: hash((before, key)), initial=hash(layout)))


def shared_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
