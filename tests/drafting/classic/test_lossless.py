"""The text has the target's distribution, exactly, and the same check catches rules that are slightly wrong."""

from dataclasses import replace

import pytest

from selfspec.drafting.classic.proposal import Verdict, coin
from selfspec.drafting.classic.rules import SequentialGBV, block_k_seq, k_seq, multi_step, traversal
from tests.drafting.classic import toys
from tests.drafting.classic.exact import METHODS, bias, chains, outcomes, shape, text_probs

EXACT = 1e-11
BIASED = 1e-4


@pytest.mark.parametrize("model", ["ZEROS", "TRIMMED", "ONE_HOT_DRAFT", "ONE_HOT_TARGET"])
@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_lossless(name, model):
    assert bias(getattr(toys, model), METHODS[name](length=2, width=2), count=3) < EXACT


@pytest.mark.parametrize("name", ["speculative", "block", "gbv"])
def test_one_chain_is_lossless(name):
    assert bias(toys.DENSE, METHODS[name](length=2, width=1), count=3) < EXACT
    assert bias(toys.BINARY, METHODS[name](length=3, width=1), count=4) < EXACT


@pytest.mark.parametrize("name", ["spectr-gbv", "traversal-trie", "traversal-star"])
def test_two_chains_of_dense_laws_are_lossless(name):
    assert bias(toys.DENSE, METHODS[name](length=2, width=2), count=3) < EXACT


@pytest.mark.parametrize("name", ["spectr", "specinfer", "spectr-gbv", "spectr-block", "sequoia"])
def test_three_siblings_are_lossless(name):
    assert bias(toys.DENSE, METHODS[name](length=1, width=3), count=2) < EXACT


@pytest.mark.parametrize("rule", [multi_step, traversal])
def test_an_uneven_shape_that_exhausts_the_draft_is_lossless(rule):
    assert bias(toys.ONE_HOT_DRAFT, shape(rule, (0, 0, 0, 0, 1, 1, 3)), count=3) < EXACT


@pytest.mark.parametrize("copied", [(2,), (0, 1, 2)])
def test_several_drafters_and_a_copied_chain_are_lossless(copied):
    assert bias(toys.TRIMMED, chains(multi_step, 2, 2, copied, drafters=2), count=3) < EXACT


@pytest.mark.parametrize("rule", [multi_step, k_seq, traversal, block_k_seq, SequentialGBV])
def test_an_empty_draft_is_plain_sampling(rule):
    assert bias(toys.DENSE, chains(rule, 0, 2), count=2) < EXACT


def test_resampling_from_the_target_is_caught():
    def resample(proposal, target, choose):
        path = multi_step(proposal, target, choose).path
        return Verdict(path, choose(target(path[-1] if path else 0)))

    assert bias(toys.TRIMMED, chains(resample, 2), count=3) > BIASED


def test_dropping_duplicate_slots_is_caught():
    def drop(proposal, target, choose):
        slots = [list({slot.token: slot for slot in slots}.values()) for slots in proposal.slots]
        return multi_step(replace(proposal, slots=slots), target, choose)

    assert bias(toys.TRIMMED, chains(drop, 2, 2), count=3) > BIASED


def test_verifying_distinct_siblings_against_plain_q_is_caught():
    def forget(proposal, target, choose):
        slots = [[slot._replace(probs=slots[0].probs) for slot in slots] for slots in proposal.slots]
        return multi_step(replace(proposal, slots=slots), target, choose)

    assert bias(toys.DENSE, shape(forget, (0, 0, 0)), count=2) > BIASED


def test_gbv_without_carry_over_is_caught():
    forgetful = chains(SequentialGBV, 2, carry=lambda corrections: ())
    probs = text_probs(toys.A, forgetful, count=2)
    assert (probs[1, 0], probs[1, 1]) == pytest.approx((1 / 3, 1 / 3))  # the target gives 2/9 and 4/9
    assert bias(toys.TRIMMED, forgetful, count=3) > BIASED


def test_gbv_with_only_its_newest_correction_is_caught():
    assert bias(toys.TRIMMED, chains(SequentialGBV, 3, carry=lambda corrections: corrections[-1:]), count=3) > BIASED
    assert bias(toys.TRIMMED, chains(SequentialGBV, 3), count=3) < EXACT


def test_the_released_spectr_gbv_formulas_are_biased_where_ours_is_not():
    """The case in docs/methods.md: two drafts of one token."""
    p, q = toys.A.p(()), toys.A.q((), 0)
    accept = (p - p * (1 - (q / p).clamp(max=1)) ** 2) / (1 - (1 - q) ** 2)
    leftover = p * (1 - (q / p).clamp(max=1) ** 2)

    def released(choose):
        drafts = [choose(q), choose(q)]
        token = next((token for token in drafts if coin(accept[token].item(), choose)), None)
        return choose(leftover) if token is None else token

    assert accept.tolist() == pytest.approx([3 / 8, 9 / 10])
    assert sum(prob for token, prob in outcomes(released) if token == 0) == pytest.approx(29 / 80)
    assert text_probs(toys.A, chains(SequentialGBV, 1, 2), count=1)[0,] == pytest.approx(1 / 3)
