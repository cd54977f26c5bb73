"""Rules that decide from the leaves up, so that a likely continuation can save an unlikely token.

Both rest on one invariant: averaged over the draws below it, `visit(node, w)` succeeds with probability w, and what
then follows the node has the target's distribution. The root has weight 1 and never fails.
"""

from collections import defaultdict

from selfspec.acceptors.rules.competition import compete
from selfspec.acceptors.rules.proposal import Proposal, Target, Verdict
from selfspec.acceptors.rules.randomness import Choose, coin
from selfspec.acceptors.rules.residual import ratio, residual


def traversal(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """Traversal verification (Weng et al. 2025). On a chain it is block verification (Sun et al. 2024)."""

    def visit(node: int, weight: float) -> Verdict | None:
        if weight == 0 or not proposal.slots[node]:
            return Verdict(proposal.path(node), choose(target(node))) if coin(weight, choose) else None
        p = target(node)
        for token, q, child in proposal.slots[node]:
            if verdict := visit(child, min(1.0, weight * ratio(p, q, token))):
                return verdict
            weight, p = residual(p, q, weight)
        return Verdict(proposal.path(node), choose(p)) if coin(weight, choose) else None

    verdict = visit(0, 1.0)
    assert verdict is not None
    return verdict


def block_k_seq(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """k-Seq on the weighted target: block verification for one chain, and SpecTr for chains of one token."""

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
            if share > 0 and (verdict := visit(child, share / (share + sum(shares.values()) + unclaimed))):
                return verdict
        weight, p = competition.residual()
        return Verdict(proposal.path(node), choose(p)) if coin(weight, choose) else None

    verdict = visit(0, 1.0)
    assert verdict is not None
    return verdict
