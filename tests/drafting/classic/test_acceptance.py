"""Each rule accepts as many tokens as it should. A rule that accepted none would be lossless too.

The expected values come from a separate implementation, in exact fractions where the rule needs no bisection.
"""

import pytest

from tests.drafting.classic.exact import METHODS, expected_accepted
from tests.drafting.classic.toys import A, B, C

# (model, width, length)
CASES = [(A, 2, 2), (A, 2, 3), (A, 3, 2), (B, 2, 2), (C, 2, 2)]
FIRST_ROUND = {
    "speculative": [10 / 9, 38 / 27, 10 / 9, 29 / 25, 0.39],
    "block": [11 / 9, 5 / 3, 11 / 9, 6 / 5, 0.39],
    "gbv": [4 / 3, 50 / 27, 4 / 3, 63 / 50, 0.39],
    "spectr": [1.405486546, 1.821025201, 1.593306362, 1.338486990, 0.39],
    "specinfer": [4 / 3, 139 / 81, 1087 / 729, 3203 / 2500, 0.39],
    "spectr-gbv": [40 / 27, 1493 / 729, 386 / 243, 2763 / 2000, 0.39],
    "spectr-block": [1.479560620, 2.051674476, 1.642914890, 1.373559048, 0.39],
    "traversal-trie": [115 / 81, 1415 / 729, 1136 / 729, 13089 / 10000, 0.39],
    "sequoia": [5 / 3, 19 / 9, 5 / 3, 2353 / 1750, 9 / 8],
    "traversal-star": [16 / 9, 65 / 27, 16 / 9, 2423 / 1750, 9 / 8],
}

# (model, round), at width 2 and length 2
LATER_CASES = [(A, 2), (A, 12), (B, 6)]
LATER_ROUNDS = {
    "block": [11 / 9, 1.222222, 1.164823],
    "gbv": [10 / 9, 1.111111, 1.132385],
    "spectr": [1.405487, 1.405487, 1.293181],
    "spectr-gbv": [338 / 243, 1.365079, 1.247692],
    "spectr-block": [1.479561, 1.479561, 1.327508],
    "traversal-trie": [115 / 81, 1.419753, 1.271958],
}

BISECTED = {"spectr", "spectr-block"}


@pytest.mark.parametrize("name", FIRST_ROUND)
def test_first_round(name):
    found = [expected_accepted(model, METHODS[name](length, width)) for model, width, length in CASES]
    assert found == pytest.approx(FIRST_ROUND[name], abs=3e-6 if name in BISECTED else 1e-11)


@pytest.mark.parametrize("name", LATER_ROUNDS)
def test_later_rounds(name):
    method = METHODS[name](length=2, width=2)
    found = [expected_accepted(model, method, round_number) for model, round_number in LATER_CASES]
    assert found == pytest.approx(LATER_ROUNDS[name], abs=3e-6 if name in BISECTED else 1e-6)
