"""A wrong draft never shows in the output, so the kernel's round is compared with the tensor one, step by step."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.decoding.fused_round import FusedRound
from selfspec.decoding.methods import Method
from selfspec.decoding.round import Round
from selfspec.drafting.growth import Roots
from selfspec.drafting.tree import Tree
from selfspec.runtime.kernel.library import load_library
from tests import tiny

SLOTS = 24


@pytest.fixture(scope="module")
def engine(fused):
    return fused._engine if load_library() else pytest.skip("no C compiler")


def play(round, store, roots, levels, path):
    growth, results = round.growth(store, roots), []
    for parents, tokens in levels:
        results += growth.consult_heads() if round.drafter else []
        growth.grow_to(growth.tree.with_children(parents, tokens))
    results.append(round.verify(store, roots, *growth.finish()))
    round.close_up(store, roots.lengths, path)
    return results + store.tensors


@pytest.mark.parametrize("speculation", ["off", "tree", "spectr-gbv"])
@given(lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3), redo=st.integers(0, 3), gap=st.booleans())
def test_every_step_gives_what_the_tensor_round_does(engine, speculation, lengths, redo, gap):
    torch.manual_seed(0)
    fused, batch, lengths = engine.round_for(Method(speculation)), len(lengths), torch.tensor(lengths)[:, None]
    assert isinstance(fused, FusedRound)
    store = fused.new_store(batch, SLOTS)
    for tensor in store.tensors:
        tensor.normal_()
    tokens = torch.randint(tiny.VOCABULARY, (batch, 6))
    roots = Roots(tokens[:, :1], lengths, SLOTS, redo, lengths[:, 0] // 2 if gap else None)
    levels = [(torch.zeros_like(tokens[:, 1:3]), tokens[:, 1:3]), (torch.randint(1, 3, (batch, 3)), tokens[:, 3:])]
    path = torch.stack([levels[1][0][:, 2], torch.full((batch,), 5)], 1)
    expected = play(Round(fused.passes, fused.drafter), copy.deepcopy(store), roots, levels, path)
    torch.testing.assert_close(play(fused, store, roots, levels, path), expected, atol=1e-4, rtol=1e-4)


@given(seed=st.integers(0, 99), count=st.integers(1, 24))
def test_the_kernel_finds_the_likeliest_tokens(engine, seed, count):
    torch.manual_seed(seed)
    vocabulary = engine.heads.vocabulary
    logits = 3 * torch.randn(2, 3, len(vocabulary.tokens)) + vocabulary.bias
    chances, slots = (1.5 * logits).softmax(-1).topk(count)
    torch.testing.assert_close(vocabulary.likeliest(logits, 1.5, count), (chances, vocabulary.tokens[slots]))


@pytest.mark.parametrize(
    ("token", "extent", "error"), [(-1, 4, IndexError), (tiny.VOCABULARY, 4, IndexError), (0, 5, RuntimeError)]
)
def test_what_lies_out_of_bounds_is_never_read(engine, token, extent, error):
    round, roots = engine.round_for(Method("off")), Roots(torch.tensor([[token]]), torch.tensor([[3]]), extent)
    with pytest.raises(error, match=r"outside the model's vocabulary|does not fit"):
        round.run_trunk(round.new_store(1, 4), roots, Tree.of_root(roots.tokens), 0)
