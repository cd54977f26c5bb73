"""A copier mixes the head's candidates at each node with the token that n-gram lookup finds there.

There are two, as there are two pools: one for a CPU, and one for a device that the host must not wait for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.decoding.tree import Tree
from selfspec.drafting.ngram import NgramLookup
from selfspec.heads.copying import COPY_ODDS, LONGEST_MATCH, NOTHING, look_back, mix
from selfspec.utils.machine import upload

SEARCHED = 1024  # of the text's last tokens, on a device; all rounds must have one shape there


class Copier(Protocol):
    def mixed(self, tree: Tree, probs: Tensor, tokens: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """Takes and returns the candidates after the tree's newest nodes, [batch, nodes, count]."""


@dataclass(frozen=True)
class ListCopier:
    lookups: Sequence[NgramLookup]  # of each row
    texts: Sequence[list[int]]

    def mixed(self, tree: Tree, probs: Tensor, tokens: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """It does what `mix` does, since on a CPU tensors this small cost more to call than to compute."""
        all_probs = probs.tolist()
        all_tokens = tokens.tolist()
        for row, (nodes, parents) in enumerate(zip(tree.tokens.tolist(), tree.parents.tolist(), strict=True)):
            for place, node in enumerate(range(tree.size - tokens.shape[1], tree.size)):
                ngram = self.lookups[row].propose(1, self.texts[row] + _path(nodes, parents, node))
                if ngram.match:
                    odds = weight * COPY_ODDS[ngram.match]
                    _mix_in(all_probs[row][place], all_tokens[row][place], ngram.tokens[0], odds)
        return probs.new_tensor(all_probs), tokens.new_tensor(all_tokens)


def _path(tokens: list[int], parents: list[int], node: int) -> list[int]:
    """Returns the drafted tokens on the way to a node, its own included."""
    return [*_path(tokens, parents, parents[node]), tokens[node]] if node else []


def _mix_in(probs: list[float], tokens: list[int], copied: int, weight: float) -> None:
    if copied not in tokens:
        tokens[-1] = copied
        probs[-1] = 0.0
    probs[tokens.index(copied)] += weight
    probs[:] = [prob / (1 + weight) for prob in probs]


@dataclass(frozen=True)
class TensorCopier:
    text: Tensor  # [batch, SEARCHED]; it ends with the root
    odds: Tensor

    @classmethod
    def of(cls, texts: Sequence[list[int]], device: torch.device) -> "TensorCopier":
        ends = [[NOTHING] * (SEARCHED - len(text)) + text[-SEARCHED:] for text in texts]
        return cls(upload(ends, device), upload(list(COPY_ODDS), device, torch.float32))

    def mixed(self, tree: Tree, probs: Tensor, tokens: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        sees = tree.ancestors[:, -tokens.shape[1] :]
        # Each node gets a line: the text's end before the root, and then its own path. Other nodes go to column 0.
        columns = (sees.cumsum(-1) + LONGEST_MATCH - 1) * sees
        before = F.pad(self.text[:, -LONGEST_MATCH - 1 : -1], (0, tree.size))[:, None].expand(-1, sees.shape[1], -1)
        lines = before.scatter(2, columns, tree.tokens[:, None].expand_as(columns))
        last = columns.amax(-1, keepdim=True)
        ends = lines.gather(2, last + torch.arange(1 - LONGEST_MATCH, 1, device=last.device))
        copied, matches = look_back(self.text, ends)
        return mix(probs, tokens, copied, weight * self.odds[matches])
