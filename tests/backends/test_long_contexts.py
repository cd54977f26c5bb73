"""Attention over many spans, passes that calls share, and what the low-bit draft leaves unread."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.backends.cpu import backend as cpu
from selfspec.backends.cpu import low_bit
from selfspec.backends.cpu.cache import RECENT, VIEW_FROM
from selfspec.backends.cpu.kernel.interface import ENUMS
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.decoding.tree import Tree
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny
from tests.harness import always_in_4_bits, assert_same
from tests.shrinking import save_small

pytestmark = pytest.mark.skipif(not load_library(), reason="no C compiler")
LONG = {"max_position_embeddings": 2048}
FAMILIES = {
    "llama": {"head_dim": 80},
    "gpt_oss": {"sliding_window": 260, "head_dim": 64},
    "qwen3_next": {"linear_value_head_dim": 64},
}


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    base = save_small(folder, request.param, torch.bfloat16, **LONG | FAMILIES[request.param])
    return base, SelfSpecModel.from_pretrained(folder, device="cpu", low_bit_draft=True, remember=False)


def prefilled(backend, length, nodes=1):
    cache = backend.new_cache(1, length + 32)
    backend.prefill(tiny.prompts(length)["input_ids"].tolist(), [0], cache)
    cache.reserve([length], nodes)
    return cache


def test_a_long_text_gets_stocks_tokens_and_logits(pair):
    with always_in_4_bits():
        assert assert_same(*pair, tiny.prompts(760), max_new_tokens=20, output_logits=True).stats.accepted


@settings(max_examples=12)
@given(length=st.sampled_from([3, 250, 253, 256, 510]), threads=st.integers(1, 5), random=st.randoms())
def test_a_node_has_the_bits_of_plain_decoding_on_any_threads_and_beside_any_call(pair, length, threads, random):
    backend, size = runtime_of(pair[1]).backend, random.randint(2, 30)
    parents = [0, *(random.randint(max(node - 3, 0), node) for node in range(size - 1))]
    tree = Tree.of_lists([[random.randrange(256) for _ in parents]], [parents])
    with backend.autograd_off():
        both = backend.join([prefilled(backend, 7, size), prefilled(backend, length, size)])
        both.reserve([7, length], size)
        with mock.patch.object(cpu, "count_threads", lambda: threads):
            logits = backend.verify(tree.of_rows(torch.tensor([0, 0])).cut_to([2, size]), both)[1:]
        cache = prefilled(backend, length)
        for depth, node in enumerate(tree.ancestors[0, -1].nonzero()[:, 0].tolist()):
            cache.reserve([length + depth], 1)
            assert torch.equal(backend.verify(Tree.of_root(tree.tokens[:, node, None]), cache)[0, 0], logits[0, node])


def test_a_draft_reads_the_blocks_that_mattered_and_the_recent_ones_alone(tmp_path):
    save_small(tmp_path, "llama", torch.bfloat16, **LONG)
    backend = runtime_of(SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)).backend
    length, tree = 2 * VIEW_FROM, Tree.of_chain(torch.tensor([[5, 6]]))
    with backend.autograd_off():
        cache = prefilled(backend, length, 2)
        keys, values = cache.layer(0)
        keys[:, :, 320:336] *= 50  # these draw the first layer's attention
        exact = backend.verify(tree, cache)

        def draft():
            with cache.provisionally():
                return backend.verify(tree, cache)

        assert (draft() - exact).norm() < (0.7 * exact).norm()
        read = []
        for block in range(length // 16):
            kept = values[:, 0, 16 * block : 16 * block + 16].clone()
            values[:, 0, 16 * block : 16 * block + 16] = torch.nan
            read += [block] * bool(draft().isnan().any())
            values[:, 0, 16 * block : 16 * block + 16] = kept
        assert torch.equal(backend.verify(tree, cache), exact)
    assert len(read) == (ENUMS.SPAN + RECENT) // 16 and {0, 20, length // 16 - 1} < set(read)


def test_a_draft_reads_a_large_lm_head_only_where_that_foresees_the_text(tmp_path):
    base = save_small(tmp_path, "llama", torch.bfloat16, vocab_size=8192)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)
    backend, tree = runtime_of(model).backend, Tree.of_root(torch.tensor([[5]]))

    def draft_after(tokens):
        vocabulary = backend.low_bit.short_vocabulary()
        vocabulary.follow(tokens)
        with backend.autograd_off():
            cache = prefilled(backend, 4)
            with vocabulary.narrowed():
                return backend.low_bit.verify(tree, cache)[0, 0]

    with mock.patch.multiple(low_bit, COMMON=512, SPECIAL=64):
        short, whole = draft_after([*range(400), 3000]), draft_after(list(range(600, 8000, 32)))
        with always_in_4_bits():
            assert_same(base, model, tiny.prompts(9), max_new_tokens=12, do_sample=True)
    is_read = short.isfinite()
    assert whole.isfinite().all() and torch.equal(short[is_read], whole[is_read])
    assert is_read[[0, 511, 3000, 8191]].all() and is_read.sum() <= 512 + 64 + 32
