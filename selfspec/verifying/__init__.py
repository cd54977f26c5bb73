"""The accept rules: functions of probabilities, with no model in sight.

Throughout, p is the target's law of the next token and q the drafter's, both 1-D over the whole vocabulary.
"""

from selfspec.verifying.bottom_up import block_k_seq, traversal
from selfspec.verifying.chance import Choose, draw
from selfspec.verifying.gbv import SequentialGBV
from selfspec.verifying.proposal import Proposal, Rule, Slot, Target, Verdict
from selfspec.verifying.top_down import k_seq, multi_step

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
