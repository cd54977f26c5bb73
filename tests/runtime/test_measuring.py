import pytest

from selfspec.runtime.tuning import MOST_TURNS, steady_times


@pytest.mark.parametrize(
    ("turns", "best", "unused"),
    [
        ([[0.01, 0.02], [0.01, 0.021], [0.001, 0.001]], [0.01, 0.02], 1),  # steady at once
        ([[0.05, 0.09], [0.01, 0.06], [0.01, 0.02], [0.01, 0.02], [0.001, 0.001]], [0.01, 0.02], 1),  # a busy start
        ([[1.5], [0.9], [0.1]], [0.9], 1),  # loading must stay quick
        ([[0.5**turn / 10] for turn in range(MOST_TURNS + 2)], [0.5 ** (MOST_TURNS - 1) / 10], 2),  # never steady
    ],
)
def test_costs_are_timed_again_while_they_are_unsteady(turns, best, unused):
    remaining = iter(turns)
    assert steady_times(remaining.__next__, 2) == best
    assert len(list(remaining)) == unused
