"""The pool, driven by a made-up head whose law depends on the last token alone."""

import itertools
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.drafting.likely import Hints, Plan, draft_likely
from selfspec.drafting.tree import Tree

WORDS = 5


class Bigrams:
    def __init__(self, logits):
        self.logits, self.tree, self.done = logits, Tree.of_root(torch.zeros(1, 1, dtype=torch.long)), 0
        vocabulary = SimpleNamespace(tokens=torch.arange(WORDS), common_slots=WORDS)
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


@given(seed=st.integers(0, 99), size=st.integers(1, 4))
def test_best_first_finds_the_likeliest_prefixes(seed, size):
    logits = torch.randn(WORDS, WORDS, generator=torch.Generator().manual_seed(seed))
    law = logits.log_softmax(-1).tolist()
    texts = [text for length in range(1, size + 1) for text in itertools.product(range(WORDS), repeat=length)]
    chance = {text: sum(law[a][b] for a, b in itertools.pairwise((0, *text))) for text in texts}
    tree, _ = draft_likely(Bigrams(logits), Plan(levels=size, width=1, size=size), Hints())
    assert set(prefixes(tree)) == set(sorted(texts, key=chance.get)[-size:])


def test_a_copy_and_the_head_share_their_common_token():
    logits = torch.tensor([0.05, 0.5, 0.3, 0.1, 0.05]).log().expand(WORDS, -1)
    hints = Hints(copied=torch.tensor([[2, 4, 4]]), copy_chances=torch.tensor([[0.6, 0.8, 0.8]]))
    tree, _ = draft_likely(Bigrams(logits), Plan(levels=1, size=4, copied=3), hints)
    assert prefixes(tree) == [(2,), (2, 4), (2, 4, 4), (1,)]


def test_a_head_that_gives_no_numbers_still_gives_a_tree():
    tree, _ = draft_likely(Bigrams(torch.full((WORDS, WORDS), torch.nan)), Plan(levels=3, width=2, size=9), Hints())
    assert (tree.parents[0, 1:] < torch.arange(1, 10)).all()
    assert torch.equal(tree.depths[0, 1:], tree.depths[0, tree.parents[0, 1:]] + 1)
