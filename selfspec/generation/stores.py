"""Where the prefix cache keeps earlier texts: their keys and values in a trie of blocks, so that a shared start lies
once, and a hybrid's recurrent states at a few places in each.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

BLOCK = 64  # tokens; texts that part inside a block each hold their own copy of its start


@dataclass(eq=False)
class Block:
    tokens: Sequence[Hashable]  # only a text's last block has fewer than BLOCK
    tensors: list[Tensor]
    parent: Hashable  # a Block, or for the first one the layout

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class BlockTrie:
    """A text's `tensors` have a slot for each token on their last axis but one. `layout` says what they hold.

    A text is a key for each token: the token itself, or the token with a salt.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0  # bytes
        self._children: dict[Hashable, list[Block]] = {}
        # Least recently used first. A block is used after its children, so the first is always a leaf.
        self._blocks: OrderedDict[Block, None] = OrderedDict()

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def load(self, text: Sequence[Hashable], tensors: list[Tensor], layout: Hashable, filled: int = 0) -> int:
        """Fills in the longest start of `text` that is known, unless more is `filled`. Returns the longer length."""
        path, known = self._find(text, layout)
        if known <= filled:
            return filled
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
            self.trim(self.budget - (len(kept) - BLOCK * len(path)) * token_size)
            for start in range(BLOCK * len(path), len(kept), BLOCK):
                tokens = kept[start : start + BLOCK]
                copies = [tensor.narrow(-2, start, len(tokens)).clone() for tensor in tensors]
                path.append(self._add(Block(tokens, copies, path[-1] if path else layout)))
        self._touch(path)
        return len(kept) == len(text)

    def discard(self, text: Sequence[Hashable], layout: Hashable) -> None:
        """Drops the blocks that hold nothing but a part of `text`, and that no other text goes on from."""
        path, known = self._find(text, layout)
        if path and BLOCK * (len(path) - 1) + len(path[-1].tokens) == known:
            while path and not self._children.get(path[-1]):
                self._drop(path.pop())

    def trim(self, size: int) -> None:
        while self._blocks and self.size > size:
            self._drop(next(iter(self._blocks)))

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


@dataclass(eq=False)
class Checkpoint:
    """A hybrid's recurrent states after `text`."""

    text: list[Hashable]
    states: list[Tensor]
    layout: Hashable


class Checkpoints:
    """A recurrent state cannot be wound back, so a hybrid goes on only from a place where its states were kept."""

    def __init__(self, budget: int, least: int) -> None:
        """It keeps the `least` latest, whatever their size."""
        self.budget, self.least = budget, least
        self._kept: list[Checkpoint] = []  # least recently used first

    @property
    def size(self) -> int:
        return sum(state.nbytes for checkpoint in self._kept for state in checkpoint.states)

    def find(self, text: list[Hashable], layout: Hashable) -> Checkpoint | None:
        """The last one along `text`."""
        along = (one for one in self._kept if one.layout == layout and text[: len(one.text)] == one.text)
        if found := max(along, key=lambda one: len(one.text), default=None):
            self._kept.remove(found)
            self._kept.append(found)
        return found

    def store(self, text: list[Hashable], states: list[Tensor], layout: Hashable) -> None:
        if not ((found := self.find(text, layout)) and len(found.text) == len(text)):
            self._kept.append(Checkpoint(text.copy(), [state.clone() for state in states], layout))
        while len(self._kept) > self.least and self.size > self.budget:
            self._kept.pop(0)


def shared_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
