"""Both pools, driven by a made-up head whose law depends on the last token alone."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.drafting.costs import Plan
from selfspec.drafting.pools import DraftInputs, ListPool, TensorPool
from selfspec.drafting.tree import Roots, draft_likely

WORDS = 5
both_pools = pytest.mark.parametrize("pool", [ListPool, TensorPool])


class Bigrams:
    runs_trunk = True
    specs = (SimpleNamespace(sharpness=1.0),)
    vocabulary = SimpleNamespace(likeliest=lambda logits, sharpness, count: logits.softmax(-1).topk(WORDS))

    def __init__(self, table):
        self.table = table

    def logits(self, tree, cache, start, redo):
        return [self.table[tree.tokens[:, start:]]]


def draft(logits, plan, inputs, pool, roots=(0,)):
    return draft_likely(None, Bigrams(logits), Roots(torch.tensor(roots)[:, None]), plan, inputs, pool)[0]


def prefixes(tree):
    return [tuple(tree.tokens[0, row].tolist()[1:]) for row in tree.ancestors[0, 1:]]


@both_pools
@given(seed=st.integers(0, 99), size=st.integers(1, 4))
def test_best_first_finds_the_likeliest_prefixes(pool, seed, size):
    logits = torch.randn(WORDS, WORDS, generator=torch.Generator().manual_seed(seed))
    probs = logits.log_softmax(-1).tolist()
    texts = [text for length in range(1, size + 1) for text in itertools.product(range(WORDS), repeat=length)]
    prob = {text: sum(probs[a][b] for a, b in itertools.pairwise((0, *text))) for text in texts}
    tree = draft(logits, Plan(levels=size, width=1, size=size), DraftInputs(), pool)
    assert set(prefixes(tree)) == set(sorted(texts, key=prob.get)[-size:])


@given(seed=st.integers(0, 999), levels=st.integers(1, 4), size=st.integers(1, 5))
def test_the_pools_grow_the_same_trees(seed, levels, size):
    torch.manual_seed(seed)
    logits, plan = torch.randn(WORDS, WORDS) + torch.rand(WORDS), Plan(levels, 1, size, copied=5)
    inputs = DraftInputs(torch.randint(WORDS, (3, 5)), torch.rand(3, 5), torch.rand(3, 4, WORDS), torch.tensor(0.7))
    ours, theirs = (draft(logits, plan, inputs, pool, (0, 1, 2)) for pool in (ListPool, TensorPool))
    torch.testing.assert_close(vars(ours), vars(theirs))


@both_pools
def test_a_copy_that_has_never_failed_is_drafted(pool):
    inputs = DraftInputs(copied=torch.tensor([[2, 4]]), ngram_probs=torch.ones(1, 2))
    tree = draft(torch.zeros(WORDS, WORDS), Plan(levels=1, size=2, copied=2), inputs, pool)
    assert prefixes(tree) == [(2,), (2, 4)]


@both_pools
def test_a_copy_and_the_head_share_their_common_token(pool):
    logits = torch.tensor([0.05, 0.3, 0.5, 0.1, 0.05]).log().expand(WORDS, -1)
    inputs = DraftInputs(copied=torch.tensor([[2, 4, 4]]), ngram_probs=torch.tensor([[0.6, 0.8, 0.8]]))
    tree = draft(logits, Plan(levels=1, size=4, copied=3), inputs, pool)
    assert prefixes(tree) == [(2,), (2, 4), (2, 4, 4), (1,)]


@both_pools
def test_a_head_that_gives_no_numbers_still_gives_a_tree(pool):
    logits = torch.full((WORDS, WORDS), torch.nan)
    tree = draft(logits, Plan(levels=3, width=2, size=9), DraftInputs(), pool)
    assert (tree.parents[0, 1:] < torch.arange(1, 10)).all()
    assert torch.equal(tree.depths[0, 1:], tree.depths[0, tree.parents[0, 1:]] + 1)
