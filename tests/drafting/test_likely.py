"""Both pools, driven by a made-up head whose law depends on the last token alone."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.drafting.likely import Plan, draft_likely
from selfspec.drafting.list_pool import ListPool
from selfspec.drafting.offers import Hints
from selfspec.drafting.tensor_pool import TensorPool
from selfspec.drafting.tree import Tree

WORDS = 5
both_pools = pytest.mark.parametrize("pool", [ListPool, TensorPool])


class Bigrams:
    def __init__(self, logits, roots=(0,)):
        self.logits, self.tree, self.done = logits, Tree.of_root(torch.tensor(roots)[:, None]), 0
        vocabulary = SimpleNamespace(likeliest=lambda logits, sharpness, count: logits.softmax(-1).topk(WORDS))
        self.drafter = SimpleNamespace(vocabulary=vocabulary, exit=SimpleNamespace(sharpness=1.0))

    def grow_to(self, tree):
        self.tree = tree

    def consult_heads(self):
        start, self.done = self.done, self.tree.size
        return [self.logits[self.tree.tokens[:, start:]]]

    def finish(self):
        return self.tree, None


def prefixes(tree):
    return [tuple(tree.tokens[0, row].tolist()[1:]) for row in tree.ancestors[0, 1:]]


@both_pools
@given(seed=st.integers(0, 99), size=st.integers(1, 4))
def test_best_first_finds_the_likeliest_prefixes(pool, seed, size):
    logits = torch.randn(WORDS, WORDS, generator=torch.Generator().manual_seed(seed))
    law = logits.log_softmax(-1).tolist()
    texts = [text for length in range(1, size + 1) for text in itertools.product(range(WORDS), repeat=length)]
    chance = {text: sum(law[a][b] for a, b in itertools.pairwise((0, *text))) for text in texts}
    tree, _ = draft_likely(Bigrams(logits), Plan(levels=size, width=1, size=size), Hints(), pool)
    assert set(prefixes(tree)) == set(sorted(texts, key=chance.get)[-size:])


@given(seed=st.integers(0, 999), levels=st.integers(0, 4), size=st.integers(1, 5))
def test_the_pools_grow_the_same_trees(seed, levels, size):
    torch.manual_seed(seed)
    logits, plan = torch.randn(WORDS, WORDS) + torch.rand(WORDS), Plan(levels, 1, size, copied=5)
    hints = Hints(torch.randint(WORDS, (3, 5)), torch.rand(3, 5), torch.rand(3, 4, WORDS), torch.tensor(0.7))
    ours, theirs = (draft_likely(Bigrams(logits, (0, 1, 2)), plan, hints, pool)[0] for pool in (ListPool, TensorPool))
    torch.testing.assert_close(vars(ours), vars(theirs))


@both_pools
def test_a_copy_that_has_never_failed_is_drafted(pool):
    hints = Hints(copied=torch.tensor([[2, 4]]), copy_chances=torch.ones(1, 2))
    tree, _ = draft_likely(Bigrams(torch.zeros(WORDS, WORDS)), Plan(levels=1, size=2, copied=2), hints, pool)
    assert prefixes(tree) == [(2,), (2, 4)]


@both_pools
def test_a_copy_and_the_head_share_their_common_token(pool):
    logits = torch.tensor([0.05, 0.5, 0.3, 0.1, 0.05]).log().expand(WORDS, -1)
    hints = Hints(copied=torch.tensor([[2, 4, 4]]), copy_chances=torch.tensor([[0.6, 0.8, 0.8]]))
    tree, _ = draft_likely(Bigrams(logits), Plan(levels=1, size=4, copied=3), hints, pool)
    assert prefixes(tree) == [(2,), (2, 4), (2, 4, 4), (1,)]


@both_pools
def test_a_head_that_gives_no_numbers_still_gives_a_tree(pool):
    head = Bigrams(torch.full((WORDS, WORDS), torch.nan))
    tree, _ = draft_likely(head, Plan(levels=3, width=2, size=9), Hints(), pool)
    assert (tree.parents[0, 1:] < torch.arange(1, 10)).all()
    assert torch.equal(tree.depths[0, 1:], tree.depths[0, tree.parents[0, 1:]] + 1)
