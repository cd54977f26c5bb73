"""The accept rules: functions of probabilities, with no model in sight.

Throughout, p is the target's distribution of the next token and q the drafter's, both 1-D over the whole vocabulary.
"""

from selfspec.acceptors.rules.bottom_up import block_k_seq, traversal
from selfspec.acceptors.rules.gbv import SequentialGBV
from selfspec.acceptors.rules.proposal import Proposal, Rule, Slot, Target, Verdict
from selfspec.acceptors.rules.randomness import Choose, draw
from selfspec.acceptors.rules.top_down import k_seq, multi_step

__all__ = [
    "Choose",
    "Proposal",
    "Rule",
    "SequentialGBV",
    "Slot",
    "Target",
    "Verdict",
    "block_k_seq",
    "draw",
    "k_seq",
    "multi_step",
    "traversal",
]
