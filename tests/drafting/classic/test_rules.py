"""What the engine relies on besides the distribution: rounding, laziness, greedy choices and refusals."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.drafting.classic.drafters import ChainDraw, ShapeDraw
from selfspec.drafting.classic.proposal import Proposal, draw, residual
from selfspec.drafting.classic.rules import Correction, SequentialGBV, block_k_seq, k_seq, multi_step, traversal
from tests.drafting.classic import toys
from tests.drafting.classic.exact import METHODS, bias, chains, propose, spell

seeded = settings(derandomize=True, deadline=None, max_examples=30, database=None)
distributions = (
    st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any).map(lambda weights: toys.probs(*weights))
)


def argmax(weights):
    return int(weights.argmax())


def rounds(model, method, choose, count):
    """The tokens that each of `count` rounds emits."""
    rule, text = SequentialGBV() if method.rule is SequentialGBV else method.rule, ()
    for _ in range(count):
        proposal = propose(model, method, text, choose)
        targets = [model.p(text + spell(proposal, node)) for node in range(len(proposal.tokens))]
        path, extra = rule(proposal, targets.__getitem__, choose)
        assert [proposal.parents[node] for node in path] == [0, *path][:-1]
        emitted = (*(proposal.tokens[node] for node in path), extra)
        text += emitted
        yield emitted


@seeded
@given(p=distributions, q=distributions, name=st.sampled_from(list(METHODS)))
def test_any_pair_of_laws_is_lossless_and_left_unchanged(p, q, name):
    before = torch.stack([p, q])
    assert bias(toys.contextless(p, q), METHODS[name](length=1, width=2), count=2) < 1e-11
    assert torch.equal(torch.stack([p, q]), before)


@seeded
@given(seed=st.integers(0, 999), length=st.integers(1, 4), width=st.integers(1, 4), copied=st.lists(st.integers(0, 2)))
def test_chains_merge_into_one_node_a_prefix(seed, length, width, copied):
    torch.manual_seed(seed)
    proposal = propose(toys.DENSE, chains(multi_step, length, width, copied), (), draw)
    prefixes = [spell(proposal, node) for node in range(len(proposal.tokens))]
    assert len(set(prefixes)) == len(prefixes)
    assert tuple(copied[:length]) in prefixes
    assert list(map(len, prefixes)) == sorted(map(len, prefixes))
    assert sum(map(len, proposal.slots)) == length * width + len(copied[:length])


@seeded
@given(weights=st.lists(st.sampled_from([0.0, 1e-40, 1e-9, 1.0, 1e30]), min_size=1, max_size=6).filter(any))
def test_draw_never_picks_a_zero_weight(weights):
    torch.manual_seed(0)
    assert all(weights[draw(torch.tensor(weights))] > 0 for _ in range(10))


def test_draw_follows_unnormalised_weights():
    torch.manual_seed(0)
    weights = torch.tensor([0.0, 1.0, 0.0, 3.0, 0.0])
    shares = torch.tensor([draw(weights) for _ in range(2000)]).bincount(minlength=5) / 2000
    assert shares.tolist() == pytest.approx([0, 0.25, 0, 0.75, 0], abs=0.03)


@pytest.mark.parametrize("weight", [0.0, math.nan, math.inf])
def test_draw_refuses_weights_with_no_law(weight):
    with pytest.raises(ValueError, match="sum to"):
        draw(torch.tensor([0.0, weight]))


@pytest.mark.parametrize("name", METHODS)
def test_a_perfect_float32_draft_is_accepted_whole(name):
    torch.manual_seed(0)
    p = torch.randn(500).softmax(0)
    model = toys.contextless(p, p.clone())
    assert [len(emitted) for emitted in rounds(model, METHODS[name](3, 3), draw, 5)] == [4] * 5


@pytest.mark.parametrize("name", METHODS)
def test_rejections_that_only_rounding_allows_stay_within_the_target(name):
    torch.manual_seed(0)
    p = torch.tensor([0.0, 0.3, 0.7])
    model = toys.contextless(p, p.nextafter(2 * p))

    def reject(weights):
        assert weights.isfinite().all()
        return 1 if weights.dtype == torch.float64 else draw(weights)  # only coins are float64 here

    assert all(0 not in emitted for emitted in rounds(model, METHODS[name](3, 2), reject, 5))


@pytest.mark.parametrize("weight", [0.0, 1e-300, 0.5, 1.0, 1e300, math.inf])
def test_the_residual_of_equal_laws_is_a_law_at_any_weight(weight):
    p = torch.tensor([0.0, 0.3, 0.7])
    prob, probs = residual(p, p, weight)
    assert prob == (weight >= 1)
    torch.testing.assert_close(probs, p)


@pytest.mark.parametrize("name", METHODS)
def test_greedy_choices_give_the_greedy_text(name):
    model = toys.historic(3, 1, 3)
    text = sum(rounds(model, METHODS[name](3, 2), argmax, 8), ())
    assert text == tuple(argmax(model.p(text[:at])) for at in range(len(text)))
    assert len(text) > 8


@pytest.mark.parametrize("rule", [multi_step, k_seq, traversal, block_k_seq, SequentialGBV()])
def test_no_target_is_asked_for_below_an_impossible_token(rule):
    proposal = propose(toys.contextless(None, toys.probs(1, 0)), chains(rule, 3, 2), (), argmax)
    assert rule(proposal, {0: toys.probs(0, 1)}.__getitem__, argmax) == ([], 1)


@pytest.mark.parametrize("rule", [k_seq, block_k_seq, SequentialGBV()])
def test_rules_for_one_drafter_refuse_several(rule):
    proposal = propose(toys.DENSE, chains(rule, 1, 2, drafters=2), (), argmax)
    with pytest.raises(ValueError, match="one drafter"):
        rule(proposal, lambda node: toys.probs(1, 1, 1), argmax)


def test_a_token_that_its_law_rules_out_is_refused():
    proposal = Proposal()
    proposal.add(0, 1, toys.probs(1, 0))
    with pytest.raises(ValueError, match="Token 1"):
        multi_step(proposal, lambda node: toys.probs(1, 1), argmax)


def test_gbv_refuses_a_draft_shorter_than_its_corrections():
    proposal = propose(toys.A, chains(SequentialGBV, 1), (), argmax)
    with pytest.raises(ValueError, match="length fixed"):
        SequentialGBV((Correction(2, 2.0),))(proposal, toys.A.p, argmax)


def test_copied_nodes_need_no_draft_law():
    drawing = ChainDraw(2, 1, argmax, copied=[1, 1])
    drawing.extend({0: [toys.probs(1, 0)]})
    assert (drawing.proposal.tokens, drawing.frontier) == ([-1, 0, 1], [1])


def test_a_greedy_shape_holds_the_likeliest_tokens_in_order():
    drawing = ShapeDraw((0, 0, 0, 0, 2), argmax)
    drawing.extend({0: [toys.probs(1, 0, 4, 2)]})
    assert drawing.frontier == [2]
    drawing.extend({2: [toys.probs(0, 1, 0, 0)]})
    assert (drawing.proposal.tokens, drawing.proposal.parents) == ([-1, 2, 3, 0, 1], [0, 0, 0, 0, 2])
    assert not drawing.frontier


@pytest.mark.parametrize("parents", [(), (1,), (0, 1), (0, 0, 1, 0)])
def test_a_shape_must_be_breadth_first(parents):
    with pytest.raises(ValueError, match="breadth-first"):
        ShapeDraw(parents, argmax)
