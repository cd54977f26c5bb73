"""The mixture of a head's candidates with n-gram lookup, on the host and on a device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.decoding.tree import Tree
from selfspec.drafting.copiers import ListCopier, TensorCopier
from selfspec.drafting.ngram import NgramLookup


def copiers(texts):
    return ListCopier([NgramLookup(text) for text in texts], texts), TensorCopier.of(texts, torch.device("cpu"))


@pytest.mark.parametrize("which", [0, 1])
def test_a_drafted_token_is_followed_as_it_was_before(which):
    """After the root 9 nothing is known. Its child 1 came before 2, and a grandchild 2 then matches two tokens."""
    tree = Tree.of_lists([[9, 1, 2]], [[0, 0, 1]])
    offered = torch.tensor([0.6, 0.3]).expand(1, 3, 2), torch.tensor([2, 7]).expand(1, 3, 2)
    probs, tokens = copiers([[1, 2, 3, 9]])[which].mixed(tree, *offered, weight=2.0)
    assert tokens[0].tolist() == [[2, 7], [2, 7], [2, 3]]
    torch.testing.assert_close(probs[0], torch.tensor([[0.6, 0.3], [1.1 / 1.5, 0.2], [0.2, 2 / 3]]))


@given(seed=st.integers(0, 999), length=st.integers(1, 30), newest=st.integers(1, 4))
def test_both_mix_alike(seed, length, newest):
    torch.manual_seed(seed)
    texts = [torch.randint(6, (size,)).tolist() for size in (length, 25)]
    nodes = [[text[-1], *torch.randint(6, (3,)).tolist()] for text in texts]
    tree = Tree.of_lists(nodes, [[0, 0, 1, 1], [0, 0, 0, 2]])
    probs, tokens = torch.randn(2, newest, 6).softmax(-1).topk(3)
    ours, theirs = (copier.mixed(tree, probs, tokens, 0.7) for copier in copiers(texts))
    torch.testing.assert_close(ours, theirs)
