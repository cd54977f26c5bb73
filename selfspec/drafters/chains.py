"""Drafts that need no model: a chain of given tokens, or the root alone."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from selfspec.engine.protocols import Cache, Draft, Drafter
from selfspec.engine.text import Text
from selfspec.engine.tree import Tree
from selfspec.system.machine import upload


class PlainDrafter(Drafter):
    max_nodes = 1

    def draft(self, text: Text, cache: Cache) -> Draft:
        return chain_draft(text, [[]] * len(text.rows))


def chain_draft(text: Text, chains: Sequence[Sequence[int]]) -> Draft:
    """`chains` has equally many tokens for each of `text.rows`."""
    depth, fillers = len(chains[0]), text.fillers or [-1] * len(chains)
    tokens = [
        [text.texts[row][-1], *(chain if filler < 0 else [filler] * depth)]
        for row, chain, filler in zip(text.rows, chains, fillers, strict=True)
    ]
    return Draft(Tree(upload(tokens, text.device), *_links(len(tokens), depth + 1, text.device)), depth, copied=chains)


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _links(rows: int, nodes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    chain = Tree.of_chain(torch.zeros(rows, nodes, dtype=torch.long, device=device))
    return chain.parents.contiguous(), chain.ancestors.contiguous()
