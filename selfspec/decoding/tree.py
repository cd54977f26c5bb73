"""The draft tree. Node 0 is the root, the last emitted token, and node n is cached in slot length + n."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 512  # tokens of plain text in one pass, so that masks grow linearly with the context
SMALLEST_BUCKET = 256


def bucket(slots: int) -> int:
    """Returns the next of 256, 384, 512, 768, 1024, ..., for what cannot afford a shape for every length."""
    power = max(SMALLEST_BUCKET, 1 << (slots - 1).bit_length())
    return power * 3 // 4 if power > SMALLEST_BUCKET and slots <= power * 3 // 4 else power


@dataclass(frozen=True)
class PassLayout:
    """Says where each token of one pass is written, and what it sees."""

    positions: Tensor  # [batch, tokens]
    slots: Tensor  # [batch, tokens]
    prefix: Tensor  # [batch, tokens]: a token sees the slots below this...
    branch: Tensor | None  # [batch, tokens, nodes]: ...and slot prefix + n where this is true
    extent: int  # no slot reaches this, known without reading the device
    first: Tensor | None = None  # [batch]: slots below this are empty
    ends_the_text: bool = False  # every row is plain text whose last token has the last slot of the extent
    tokens: Tensor | None = None  # [batch, tokens], for the families whose layers read them

    @classmethod
    def causal(cls, positions: Tensor, extent: int, first: Tensor | None = None) -> "PassLayout":
        return cls(positions, positions, positions + 1, None, extent, first)


@dataclass(frozen=True)
class Tree:
    tokens: Tensor  # [batch, nodes]
    parents: Tensor  # [batch, nodes]; the root is its own parent
    ancestors: Tensor  # [batch, nodes, nodes]: whether column n lies on the way to the row's node, itself included
    ends: tuple[int, ...] = ()  # if rows differ in size: each one's nodes. A backend may skip those that follow

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    @property
    def row_sizes(self) -> tuple[int, ...]:
        return self.ends or (self.size,) * len(self.tokens)

    @property
    def depths(self) -> Tensor:
        return self.ancestors.sum(-1) - 1

    @classmethod
    def of_root(cls, tokens: Tensor) -> "Tree":
        """`tokens` is [batch, 1]."""
        return cls(tokens, torch.zeros_like(tokens), torch.ones_like(tokens, dtype=torch.bool)[..., None])

    @classmethod
    def of_chain(cls, tokens: Tensor) -> "Tree":
        nodes = torch.arange(tokens.shape[1], device=tokens.device)
        parents = (nodes - 1).clamp(min=0)
        ancestors = nodes <= nodes[:, None]
        return cls(tokens, parents.expand_as(tokens), ancestors.expand(len(tokens), -1, -1))

    @classmethod
    def of_lists(cls, tokens: list[list[int]], parents: list[list[int]]) -> "Tree":
        """Builds it on the CPU. Parents come before their children."""
        ancestors = numpy.zeros((len(tokens), len(tokens[0]), len(tokens[0])), bool)
        for sees, row in zip(ancestors, parents, strict=True):
            for node, parent in enumerate(row):
                sees[node] = sees[parent]
                sees[node, node] = True
        token_ids, parent_ids = (torch.from_numpy(numpy.array(rows, "int64")) for rows in (tokens, parents))
        return cls(token_ids, parent_ids, torch.from_numpy(ancestors))

    def to(self, device: torch.device) -> "Tree":
        return Tree(self.tokens.to(device), self.parents.to(device), self.ancestors.to(device))

    def of_rows(self, rows: slice | Tensor) -> "Tree":
        """Only a slice keeps the `ends`."""
        ends = self.ends[rows] if isinstance(rows, slice) else ()
        return Tree(self.tokens[rows], self.parents[rows], self.ancestors[rows], ends)

    def cut_to(self, sizes: Sequence[int]) -> "Tree":
        """Each row keeps only its first nodes, and the largest keeps all."""
        return replace(self, ends=tuple(sizes)) if min(sizes) < self.size else self

    def select(self, nodes: Tensor) -> "Tree":
        """Returns the tree of `nodes`, [batch, count], which must list parents before their children."""
        rows = self.ancestors.gather(1, nodes[..., None].expand(-1, -1, self.size))
        ancestors = rows.gather(2, nodes[:, None].expand(-1, nodes.shape[1], -1))
        parents = (self.parents.gather(1, nodes)[..., None] == nodes[:, None]).byte().argmax(-1)
        return Tree(self.tokens.gather(1, nodes), parents, ancestors)

    def with_children(self, parents: Tensor, tokens: Tensor) -> "Tree":
        """Appends nodes, [batch, count], whose parents are in the tree already."""
        size = self.size
        count = tokens.shape[1]
        inherited = self.ancestors.gather(1, parents[..., None].expand(-1, -1, size))
        themselves = torch.eye(count, dtype=torch.bool, device=tokens.device).expand(len(tokens), -1, -1)
        ancestors = torch.cat([F.pad(self.ancestors, (0, count)), torch.cat([inherited, themselves], 2)], 1)
        return Tree(torch.cat([self.tokens, tokens], 1), torch.cat([self.parents, parents], 1), ancestors)

    def layout(self, lengths: Tensor, extent: int, start: int = 0) -> PassLayout:
        """Lays out a pass over the nodes from `start` on, after `lengths`, [batch, 1], committed tokens."""
        branch = self.ancestors[:, start:]
        slots = lengths + torch.arange(start, self.size, device=lengths.device)
        positions = branch.sum(-1) + (lengths - 1)
        tokens = self.tokens[:, start:]
        return PassLayout(positions, slots, lengths.expand_as(slots), branch, extent, tokens=tokens)
