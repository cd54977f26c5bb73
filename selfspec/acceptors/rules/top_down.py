"""Rules that walk down from the root and settle one token at a time."""

from selfspec.acceptors.rules.competition import compete
from selfspec.acceptors.rules.proposal import Proposal, Target, Verdict
from selfspec.acceptors.rules.randomness import Choose, coin
from selfspec.acceptors.rules.residual import ratio, residual


def multi_step(proposal: Proposal, target: Target, choose: Choose) -> Verdict:
    """Try each slot against what the earlier ones left of p.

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
    """SpecTr (Sun et al. 2023): the surviving chains compete for each token, and all that hold it go on."""
    node = 0
    while slots := proposal.slots[node]:
        competition = compete(target(node), proposal.shared_probs(node), len(slots))
        token = next((slot.token for slot in slots if coin(competition.prob(slot.token), choose)), None)
        if token is None:
            token = choose(competition.residual().probs)
        child = proposal.child(node, token)
        if child is None:
            return Verdict(proposal.path(node), token)
        node = child
    return Verdict(proposal.path(node), choose(target(node)))
