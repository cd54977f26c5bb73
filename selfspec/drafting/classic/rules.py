"""These rules accept a sampled draft. They are functions of probabilities, with no model in sight.

`multi_step` and `k_seq` walk down from the root, and settle one token at a time. The others decide from the leaves
up, so that a likely continuation can save an unlikely token. They rest on one invariant: averaged over the draws
below it, `visit(node, w)` succeeds with probability w, and what then follows the node has the target's distribution.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from torch import Tensor

from selfspec.drafting.classic.proposal import Choose, Proposal, Target, Verdict, coin, compete, ratio, residual


def multi_step(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """Tries each slot against what the earlier ones left of p.

    On a chain this is speculative sampling (Leviathan et al. 2023; Chen et al. 2023). On a tree it is the rule of
    SpecInfer (Miao et al. 2024) and of Sequoia (Chen et al. 2024), which differ only in the slots' distributions.
    """
    node = 0
    while True:
        p = target(node)
        for token, q, child in proposal.slots[node]:
            if coin(ratio(p, q, token), choose):
                node = child
                break
            p = residual(p, q).probs
        else:
            return Verdict(proposal.path(node), choose(p))


def k_seq(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """In SpecTr (Sun et al. 2023) the surviving chains compete for each token, and all that hold it go on."""
    node = 0
    while proposal.slots[node]:
        slots = proposal.slots[node]
        competition = compete(target(node), proposal.shared_probs(node), len(slots))
        token = next((slot.token for slot in slots if coin(competition.prob(slot.token), choose)), None)
        if token is None:
            token = choose(competition.residual().probs)
        child = proposal.child(node, token)
        if child is None:
            return Verdict(proposal.path(node), token)
        node = child
    return Verdict(proposal.path(node), choose(target(node)))


def traversal(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """This is traversal verification (Weng et al. 2025), and on a chain block verification (Sun et al. 2024)."""

    def visit(node: int, weight: float) -> Verdict | None:
        if weight == 0 or not proposal.slots[node]:
            return Verdict(proposal.path(node), choose(target(node))) if coin(weight, choose) else None
        p = target(node)
        for token, q, child in proposal.slots[node]:
            verdict = visit(child, min(1.0, weight * ratio(p, q, token)))
            if verdict:
                return verdict
            weight, p = residual(p, q, weight)
        return Verdict(proposal.path(node), choose(p)) if coin(weight, choose) else None

    verdict = visit(0, 1.0)
    assert verdict is not None
    return verdict


def block_k_seq(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """Runs k-Seq on the weighted target.

    It is block verification for one chain, and SpecTr for chains of one token.
    """

    def visit(node: int, weight: float) -> Verdict | None:
        slots = proposal.slots[node]
        if weight == 0 or not slots:
            return Verdict(proposal.path(node), choose(target(node))) if coin(weight, choose) else None
        competition = compete(target(node), proposal.shared_probs(node), len(slots), weight)

        # The probability that k-Seq would pick each child, and that it would pick none.
        shares: dict[int, float] = defaultdict(float)
        unclaimed = 1.0
        for token, _, child in slots:
            prob = competition.prob(token)
            shares[child] += unclaimed * prob
            unclaimed *= 1 - prob

        for child in list(shares):
            # A child's weight is its share, given that the children before it have failed.
            share = shares.pop(child)
            if share > 0:
                verdict = visit(child, share / (share + sum(shares.values()) + unclaimed))
                if verdict:
                    return verdict
        weight, p = competition.residual()
        return Verdict(proposal.path(node), choose(p)) if coin(weight, choose) else None

    verdict = visit(0, 1.0)
    assert verdict is not None
    return verdict


class Correction(NamedTuple):
    """For `positions` more tokens, the target t becomes (weight * t - q)+, normalised."""

    positions: int
    weight: float


class _Place(NamedTuple):
    node: int
    corrections: tuple[Correction, ...]


@dataclass(slots=True)
class SequentialGBV:
    """Applies greedy block verification (Sun et al. 2024) to several chains in turn, over one sequence's rounds.

    GBV accepts as much of one chain as any rule can, but a rejection changes the target of every position up to the
    end of that block. Corrections carry the change to the next chain and to later rounds, or the output is biased.

    Every round must draft to the same length, from a q that depends on the prefix alone: a correction stands for
    the q that its own round would have used. Every token of a verdict must be emitted, unless the text ends.
    """

    corrections: tuple[Correction, ...] = ()

    def __call__(self, proposal: Proposal, target: Target, choose: Choose) -> Verdict:
        @cache
        def owed(node: int, corrections: tuple[Correction, ...]) -> Tensor:
            """Returns the target in force: p, corrected by each correction, oldest first."""
            if not corrections:
                return target(node)
            return residual(owed(node, corrections[:-1]), proposal.shared_probs(node), corrections[-1].weight).probs

        def carried(place: _Place, token: int) -> tuple[Correction, ...]:
            """Returns the corrections after `token`.

            One that q rules out makes their weights infinite, and so ends them.
            """
            node, corrections = place
            if not corrections:
                return ()
            q = proposal.shared_probs(node)
            if q[token] == 0:
                return ()
            return tuple(
                Correction(positions - 1, weight * ratio(owed(node, corrections[:older]), q, token))
                for older, (positions, weight) in enumerate(corrections)
                if positions > 1
            )

        def visit(place: _Place, rest: list[int], weight: float) -> _Place | None:
            """Verifies the nodes in `rest` as a block, with no cap on the weight."""
            if weight == 0 or not rest:
                return place if coin(weight, choose) else None
            p = owed(*place)
            q = proposal.shared_probs(place.node)
            token = proposal.tokens[rest[0]]
            child = _Place(rest[0], carried(place, token))
            reached = visit(child, rest[1:], weight * ratio(p, q, token))
            if reached:
                return reached
            if weight >= 1 or coin(residual(p, q, weight).weight, choose):
                return _Place(place.node, (*place.corrections, Correction(len(rest), weight)))
            return None

        length = min(map(len, proposal.chains), default=0)
        if any(correction.positions > length for correction in self.corrections):
            raise ValueError(f"A draft of length {length} ends inside an earlier block; keep the length fixed.")
        place = _Place(0, self.corrections)
        for chain in proposal.chains:
            path = proposal.path(place.node)
            if chain[: len(path)] == path:
                place = visit(place, chain[len(path) :], 1.0) or place
        extra = choose(owed(*place))
        self.corrections = carried(place, extra)
        owed.cache_clear()  # the closure is a cycle, so its tensors would otherwise wait for the garbage collector
        return Verdict(proposal.path(place.node), extra)
