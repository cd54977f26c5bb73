"""A wrong draft never shows in the output, so the kernel's steps are compared with the head's torch forward."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.engine.backend import Backend
from selfspec.engine.cache import KVCache
from selfspec.engine.tree import Tree
from selfspec.heads.drafting import DraftHeads
from selfspec.kernel.library import load_library
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny


def unfused(heads, *arguments):
    with mock.patch.object(heads, "fused_step", None):
        return heads.logits(*arguments)


IN_TORCH = (unfused, Backend.verify, KVCache.keep)


@pytest.fixture(scope="module")
def runtime(adapter_folder):
    if not load_library():
        pytest.skip("no C compiler")
    return runtime_of(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"))


def play(steps, backend, heads, cache, tree, levels, redo, paths):
    (head_logits, verify, keep), results, done = steps, [], 0
    for parents, tokens in levels:
        if heads:
            results, done = results + head_logits(heads, tree, cache, done, redo), tree.size
        tree = tree.with_children(parents, tokens)
    results.append(verify(backend, tree, cache, done))
    keep(cache, paths)
    return results + cache.tensors


@pytest.mark.parametrize(("exits", "prefix_only"), [([], False), ([2], False), ([1], True)])
@given(lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3), redo=st.integers(0, 3), gap=st.booleans())
def test_every_step_gives_what_torch_does(runtime, exits, prefix_only, lengths, redo, gap):
    torch.manual_seed(0)
    backend, batch = runtime.backend, len(lengths)
    heads = exits and runtime.loader.load(exits, prefix_only)
    assert not heads or heads.fused_step
    cache, tokens = backend.new_cache(batch, 24, exits), torch.randint(tiny.VOCABULARY, (batch, 6))
    for tensor in cache.tensors:
        tensor.normal_()
    cache.set_first([length // 2 * gap for length in lengths])
    cache.reserve(lengths, 6)
    levels = [(torch.zeros_like(tokens[:, 1:3]), tokens[:, 1:3]), (torch.randint(1, 3, (batch, 3)), tokens[:, 3:])]
    round = (Tree.of_root(tokens[:, :1]), levels, redo, torch.stack([levels[1][0][:, 2], torch.full((batch,), 5)], 1))
    expected = play(IN_TORCH, backend, heads, copy.deepcopy(cache), *round)
    in_c = (DraftHeads.logits, type(backend).verify, type(cache).keep)
    tolerance = 1e-3 if heads else 1e-4  # only C rounds the inputs of the head's 8-bit matrices
    torch.testing.assert_close(play(in_c, backend, heads, cache, *round), expected, atol=tolerance, rtol=1e-4)


@given(seed=st.integers(0, 99), count=st.integers(1, 24))
def test_the_kernel_finds_the_likeliest_tokens(runtime, seed, count):
    torch.manual_seed(seed)
    vocabulary = runtime.loader.load([1]).vocabulary
    logits = 3 * torch.randn(2, 3, len(vocabulary.tokens)) + vocabulary.bias
    probs, slots = (1.5 * logits).softmax(-1).topk(count)
    torch.testing.assert_close(vocabulary.likeliest(logits, 1.5, count), (probs, vocabulary.tokens[slots]))


@pytest.mark.parametrize(
    ("token", "extent", "error"), [(-1, 4, IndexError), (tiny.VOCABULARY, 4, IndexError), (0, 5, RuntimeError)]
)
def test_what_lies_out_of_bounds_is_never_read(runtime, token, extent, error):
    cache = runtime.backend.new_cache(1, 4)
    cache.extent = extent
    with pytest.raises(error, match=r"outside the model's vocabulary|does not fit"):
        runtime.backend.verify(Tree.of_root(torch.tensor([[token]])), cache)
