"""A wrong draft never shows in the output, so the kernel's steps are compared with the head's torch forward."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.packed import PackedBackend
from selfspec.decoding.backend import Options
from selfspec.decoding.tree import Tree
from selfspec.heads.drafting import WINDOW, HeadLoader
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny

pytestmark = pytest.mark.skipif(not load_library(), reason="no C compiler")


@pytest.fixture(scope="module")
def runtime(adapter_folder):
    return runtime_of(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"))


@pytest.fixture(scope="module")
def loaders(runtime, eagle3_folder):
    """For each kind of head: in the kernel, and by PyTorch's operators."""
    runtimes = {"exit": runtime, "eagle3": runtime_of(SelfSpecModel.from_pretrained(eagle3_folder, device="cpu"))}
    return {
        kind: [
            HeadLoader(backend, one.heads) for backend in (one.backend, PackedBackend(one.backend.parts, Options()))
        ]
        for kind, one in runtimes.items()
    }


def play(loader, layers, prefix_only, lengths, redo, gap):
    torch.manual_seed(0)
    backend, batch, results, done = loader.backend, len(lengths), [], 0
    heads = loader.load(layers, prefix_only) if layers else None
    assert not heads or bool(heads.fused) == backend.traits.traces
    if heads and heads.window:
        heads.window = (heads.fused or heads).window = 9
    cache = backend.new_cache(batch, 24, heads.taps if heads else ())
    shared = [*cache.keys, *cache.values, *cache.head_states]  # only the kernel's cache has a tail here
    for tensor in shared:
        tensor.normal_()
    cache.set_first([length // 2 * gap for length in lengths])
    cache.reserve(lengths, 6)
    tokens, parents = torch.randint(tiny.VOCABULARY, (batch, 6)), torch.randint(1, 3, (batch, 3))
    tree = Tree.of_root(tokens[:, :1])
    if heads:
        heads.catch_up(cache, min(lengths))
    for level in [(torch.zeros_like(tokens[:, 1:3]), tokens[:, 1:3]), (parents, tokens[:, 3:])]:
        if heads:
            results, done = results + heads.logits(tree, cache, done, redo), tree.size
        tree = tree.with_children(*level)
    results.append(backend.verify(tree, cache, done if heads and heads.runs_trunk else 0))
    cache.keep(torch.stack([parents[:, 2], torch.full((batch,), 5)], 1))
    return results + shared


@pytest.mark.parametrize(
    ("kind", "layers", "prefix_only"),
    [("exit", [], False), ("exit", [2], False), ("exit", [1], True), ("eagle3", [0], False)],
)
@settings(max_examples=25)
@given(lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3), redo=st.integers(0, 3), gap=st.booleans())
def test_every_step_gives_what_torch_does(loaders, kind, layers, prefix_only, lengths, redo, gap):
    with torch.no_grad():
        ours, expected = (play(loader, layers, prefix_only, lengths, redo, gap) for loader in loaders[kind])
    tolerance = 2e-3 if layers else 1e-4  # only C rounds the inputs of the head's 8-bit matrices
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("way", [0, 1])
def test_a_head_sees_only_its_window(loaders, way):
    loader = HeadLoader(loaders["exit"][way].backend, loaders["exit"][way].heads)
    heads, cache = loader.load([1]), loader.backend.new_cache(1, WINDOW + 41, [1])
    cache.reserve([WINDOW + 40], 1)

    def minds(slot):
        (values := cache.layer(loader.backend.parts.depth)[1]).zero_()
        values[:, :, slot] = 1e6
        with torch.no_grad():
            return heads.logits(Tree.of_root(torch.tensor([[5]])), cache, 0, 0)[0]

    assert torch.equal(minds(0), minds(39)) and not torch.equal(minds(0), minds(40))


def test_calls_that_draft_in_turns_each_keep_their_own_vocabulary(loaders):
    class Call: ...

    for loader in loaders["eagle3"]:
        vocabulary, x = loader.load([0]).vocabulary, torch.randn(1, 1, 32)
        rare = [token for token in range(tiny.VOCABULARY) if token not in vocabulary.common]
        calls, seen = [Call(), Call()], []
        for call, tokens in zip(calls, (rare[:3], rare[3:8]), strict=True):
            vocabulary.serve(call)
            vocabulary.admit(tokens)
            seen.append((vocabulary.tokens.clone(), vocabulary.logits(x)))
        assert [int(logits.isfinite().sum()) - vocabulary.common_slots for _, logits in seen] == [3, 5]
        for call, expected in zip(calls, seen, strict=True):
            vocabulary.serve(call)
            torch.testing.assert_close((vocabulary.tokens, vocabulary.logits(x)), expected, atol=0, rtol=0)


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
    cache.committed = [extent - 1]
    with pytest.raises(error, match=r"outside the model's vocabulary|does not fit"):
        runtime.backend.verify(Tree.of_root(torch.tensor([[token]])), cache)
