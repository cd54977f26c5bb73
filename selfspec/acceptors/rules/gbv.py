"""Greedy block verification (Sun et al. 2024), applied to several chains in turn.

GBV accepts as much of one chain as any rule can, but a rejection changes the target of every position up to the end
of that block. Records carry the change to the next chain and to later rounds; without them the output is biased.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from torch import Tensor

from selfspec.acceptors.rules.proposal import Proposal, Target, Verdict
from selfspec.acceptors.rules.randomness import Choose, coin
from selfspec.acceptors.rules.residual import ratio, residual


class Record(NamedTuple):
    """For `positions` more tokens, the target t becomes (weight * t - q)+, normalised."""

    positions: int
    weight: float


class _Place(NamedTuple):
    node: int
    records: tuple[Record, ...]


@dataclass(slots=True)
class SequentialGBV:
    """A rule with memory, for the rounds of one sequence. With one chain it is GBV.

    Every round must draft to the same length, from a q that depends on the prefix alone: a record stands for the q
    that its own round would have used. Every token of a verdict must be emitted, unless the sequence ends.
    """

    records: tuple[Record, ...] = ()

    def __call__(self, proposal: Proposal, target: Target, choose: Choose) -> Verdict:
        @cache
        def owed(node: int, records: tuple[Record, ...]) -> Tensor:
            """The target in force: p, corrected by each record, oldest first."""
            if not records:
                return target(node)
            return residual(owed(node, records[:-1]), proposal.shared_probs(node), records[-1].weight).probs

        def carried(place: _Place, token: int) -> tuple[Record, ...]:
            """The records after `token`. One that q rules out makes their weights infinite, and so ends them."""
            node, records = place
            if not records or (q := proposal.shared_probs(node))[token] == 0:
                return ()
            return tuple(
                Record(positions - 1, weight * ratio(owed(node, records[:older]), q, token))
                for older, (positions, weight) in enumerate(records)
                if positions > 1
            )

        def visit(place: _Place, rest: list[int], weight: float) -> _Place | None:
            """Block verification of the nodes in `rest`, with no cap on the weight."""
            if weight == 0 or not rest:
                return place if coin(weight, choose) else None
            p, q, token = owed(*place), proposal.shared_probs(place.node), proposal.tokens[rest[0]]
            if reached := visit(_Place(rest[0], carried(place, token)), rest[1:], weight * ratio(p, q, token)):
                return reached
            if weight >= 1 or coin(residual(p, q, weight).weight, choose):
                return _Place(place.node, (*place.records, Record(len(rest), weight)))
            return None

        length = min(map(len, proposal.chains), default=0)
        if any(record.positions > length for record in self.records):
            raise ValueError(f"A draft of length {length} ends inside an earlier block; keep the length fixed.")
        place = _Place(0, self.records)
        for chain in proposal.chains:
            path = proposal.path(place.node)
            if chain[: len(path)] == path:
                place = visit(place, chain[len(path) :], 1.0) or place
        extra = choose(owed(*place))
        self.records = carried(place, extra)
        owed.cache_clear()  # the closure is a cycle, so its tensors would otherwise wait for the garbage collector
        return Verdict(proposal.path(place.node), extra)
