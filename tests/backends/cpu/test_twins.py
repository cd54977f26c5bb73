"""The 4-bit backend and the rounded passes multiply otherwise, and leave the model's own arithmetic alone."""

import itertools

import pytest
import torch

from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.training import round_experts
from selfspec.decoding.backend import Precision
from selfspec.decoding.tree import Tree
from selfspec.hf.weights import copy_last_layer
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny
from tests.shrinking import save_small

pytestmark = pytest.mark.skipif(not load_library(), reason="no C compiler")
TRACED = {"qwen3_moe": True, "deepseek_v3": False, "bailing_hybrid": False}
TEXT = tiny.prompts(150)["input_ids"][0].tolist()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def backend_of(family, **loading):
        folder = tmp_path_factory.mktemp(family)
        save_small(folder, family, torch.bfloat16)
        return runtime_of(SelfSpecModel.from_pretrained(folder, device="cpu", **loading)).backend

    return backend_of


@torch.inference_mode()
def final_state(backend, ends=(150,), precision=Precision.EXACT):
    cache = backend.new_cache(1, len(TEXT))
    for start, end in itertools.pairwise([0, *ends]):
        final = backend.prefill([TEXT[:end]], [start], cache, precision=precision)
    return final


def assert_near_but_other(ours, exact, tolerance):
    assert 0 < (ours - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("family", TRACED)
def test_the_low_bit_backend_reads_the_copies_over_the_same_cache(load, family):
    backend = load(family, low_bit_draft=True)
    assert backend.traits.traces == TRACED[family]
    tree = Tree.of_chain(torch.tensor([[5, 6]]))
    with backend.autograd_off():
        cache = backend.new_cache(1, 16)
        backend.prefill([TEXT[:9]], [0], cache)
        cache.reserve([9], tree.size)
        exact = backend.verify(tree, cache)
        exact_state = cache.states[0][0, 0, 0, 9].clone()
        assert_near_but_other(backend.low_bit.verify(tree, cache), exact, 0.8)
        assert_near_but_other(cache.states[0][0, 0, 0, 9], exact_state, 0.8)
        assert torch.equal(backend.verify(tree, cache), exact)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_rounded_pass_leaves_the_next_one_exact(load, family):
    backend = load(family, quantize="8bit")  # whose inputs any CPU rounds
    exact = final_state(backend)
    logits = backend.logits(exact)
    if not TRACED[family]:  # a program rounds the inputs of quantised weights in any case
        assert_near_but_other(final_state(backend, precision=Precision.ROUNDED), exact, 0.2)
    assert_near_but_other(backend.logits(exact, precision=Precision.ROUNDED), logits, 0.02)
    assert torch.equal(final_state(backend), exact)
    assert torch.equal(backend.logits(exact), logits)


def test_a_prompt_gets_the_same_bits_in_pieces_of_any_size(load):
    backend = load("qwen3_moe")
    assert torch.equal(final_state(backend), final_state(backend, ends=(1, 8, 30, 149, 150)))


def test_a_learning_head_rounds_its_experts_and_not_the_models(load):
    parts = load("qwen3_moe", quantize="8bit").parts
    layer = copy_last_layer(parts)
    routed = (
        torch.randn(3, 32, generator=torch.Generator().manual_seed(0)),
        torch.tensor([[0], [1], [0]]),
        torch.ones(3, 1),
    )
    exact = layer.mlp.experts(*routed)
    round_experts(layer)
    assert_near_but_other(layer.mlp.experts(*routed), exact, 0.05)
    assert torch.equal(parts.layers[-1].mlp.experts(*routed), exact)


def test_the_heads_of_the_low_bit_rounds_draft_from_its_trunk(adapter_folder):
    runtime = runtime_of(SelfSpecModel.from_pretrained(adapter_folder, device="cpu", low_bit_draft=True))
    heads = runtime.loader.load([2])
    root = Tree.of_root(torch.tensor([[5]]))

    @torch.inference_mode()
    def exit_state(run_trunk):
        cache = runtime.backend.new_cache(1, 4, heads.taps)
        cache.reserve([0], 1)
        run_trunk(cache)
        return cache.states[cache.state_index(2)][0, 0, 0, 0]

    drafted = exit_state(lambda cache: heads.low_bit.logits(root, cache, 0, 0))
    assert torch.equal(drafted, exit_state(lambda cache: runtime.backend.low_bit.trunk(root, cache, 0, 2)))
    assert not torch.equal(drafted, exit_state(lambda cache: heads.logits(root, cache, 0, 0)))
