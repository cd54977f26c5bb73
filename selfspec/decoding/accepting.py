"""Decides which drafted tokens stand, and commits them. Each way returns a path for each row of the round.

A path lists one node for each token emitted: the root, then the accepted nodes.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from selfspec.decoding.ledger import Ledger, Source
from selfspec.decoding.matching import NONE
from selfspec.decoding.noise import Noise
from selfspec.drafting.tree import Tree
from selfspec.verifying import Proposal, Rule, draw


class Acceptor:
    """For one round. `rows` are the ledger's rows, in the order of the round's batch."""

    def __init__(self, ledger: Ledger, noise: Noise | None, rows: list[int], copied: Sequence[Sequence[int]]) -> None:
        self.ledger, self.noise, self.rows, self.copied = ledger, noise, rows, copied
        self.emitted: list[list[int]] = [[] for _ in rows]

    def walk(self, tree: Tree, logits: Tensor, only: Sequence[int] | None = None) -> list[list[int]]:
        """Matching: picks a token as stock would, and goes on while the tree holds it. It suits any tree."""
        ledger, edges = self.ledger, zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True)
        children = [{edge: node for node, edge in reversed([*enumerate(zip(*row, strict=True))][1:])} for row in edges]
        paths: list[list[int]] = [[] for _ in self.rows]
        for places in filter(None, ledger.groups(list(range(len(self.rows)) if only is None else only))):
            group, nodes = [self.rows[place] for place in places], [0] * len(places)
            while any(map(ledger.is_active, group)):
                here = logits[places[0], nodes[0]][None] if len(places) == 1 else logits[places, nodes]
                raw, scores = ledger.score(group, here)
                ledger.keep(group, raw, scores)
                tokens = list(map(ledger.forced, group, self._pick(group, scores)))
                for place, node in zip(places, nodes, strict=True):
                    paths[place].append(node)
                nodes = [
                    children[place].get(edge, 0)
                    for place, edge in zip(places, zip(nodes, tokens, strict=True), strict=True)
                ]
                self._emit(places, tokens, drafted=all(nodes))
                if not all(nodes):
                    break
        return paths

    def take_matched(self, picks: list[list[int]]) -> None:
        """Commits what matching on the device found: tokens, then NONE."""
        for place, (row, tokens) in enumerate(zip(self.rows, picks, strict=True)):
            tokens = [token for token in tokens if token != NONE]
            for step, token in enumerate(tokens):
                if not self.ledger.is_active(row):
                    break
                if self.noise:
                    self.noise.pop(row)
                forced = self.ledger.forced(row, token)
                self._emit([place], [forced], drafted=step + 1 < len(tokens))
                if forced != token:
                    break

    def judge(self, place: int, rule: Rule, proposal: Proposal, logits: Tensor) -> list[int]:
        """Applies a sampling rule to one row. `logits` and the path follow the proposal's numbering."""
        ledger, group = self.ledger, [self.rows[place]]

        @cache
        def scored(node: int) -> tuple[Tensor, Tensor]:
            return ledger.score(group, logits[node][None], [proposal.tokens[step] for step in proposal.path(node)])

        verdict = rule(proposal, cache(lambda node: _law(scored(node)[1])[0].cpu()), draw)
        path, tokens = [0, *verdict.path], [*(proposal.tokens[node] for node in verdict.path), verdict.extra]
        # Before any token is emitted, since `scored` extends the ledger's text.
        kept = [scored(node) for node in path] if ledger.request.keeps_scores or ledger.request.keeps_logits else []
        for step, token in enumerate(tokens):
            if kept:
                ledger.keep(group, *kept[step])
            self._emit([place], [token], drafted=step + 1 < len(tokens))
            if ledger.finished[group[0]]:
                return path[: step + 1]
        return path

    def _pick(self, group: list[int], scores: Tensor) -> list[int]:
        if not self.ledger.request.config.do_sample:
            return _argmax(scores)
        if self.noise:
            return _argmax(_law(scores) / self.noise.pop(group[0]))
        return torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist()

    def _emit(self, places: list[int], tokens: list[int], drafted: bool) -> None:
        sources = []
        for place, token in zip(places, tokens, strict=True):
            (emitted := self.emitted[place]).append(token)
            is_copy = bool(self.copied) and emitted == list(self.copied[place][: len(emitted)])
            sources.append(Source.MODEL if not drafted else Source.COPY if is_copy else Source.HEAD)
        self.ledger.emit([self.rows[place] for place in places], tokens, sources)


def _argmax(scores: Tensor) -> list[int]:
    """Over a vocabulary, numpy's takes a tenth of the time of torch's on a CPU. Both return the first of equals."""
    return (scores.float().numpy() if scores.is_cpu else scores).argmax(-1).tolist()


def _law(scores: Tensor) -> Tensor:
    law = scores.softmax(-1)
    if law[0, 0].isnan():  # softmax spreads one bad score over the whole row
        raise RuntimeError(
            "The probability tensor contains `inf` or `nan`: the model overflowed, or the processors left no token."
        )
    return law
