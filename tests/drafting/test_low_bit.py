"""The 4-bit model drafts, and the output stays stock's."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.low_bit import ShortVocabulary
from selfspec.decoding.text import Source
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import always_in_4_bits, assert_same, run

pytestmark = pytest.mark.skipif(load_library() is None, reason="no C compiler")
SAMPLING = [
    {},
    {"repetition_penalty": 1.3},
    {"do_sample": True, "temperature": 0.7, "top_k": 0},
    {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1},
    {"no_repeat_ngram_size": 2},
    {"do_sample": True, "output_scores": True, "min_new_tokens": 5},
]


def load(folder, **arguments):
    return SelfSpecModel.from_pretrained(folder, low_bit_draft=True, remember=False, **arguments)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def models(model_folder, adapter_folder):
    return stock(model_folder), load(model_folder), load(adapter_folder)


@settings(max_examples=40)
@given(
    has_head=st.booleans(),
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=2),
    new=st.integers(1, 40),
    sampling=st.sampled_from(SAMPLING),
    shape=st.sampled_from([{}, {}, {"draft_length": 2}, {"draft_size": 1}, {"draft_size": 5}]),
    ends=st.sampled_from([tiny.EOS, list(range(0, 256, 9))]),
)
def test_the_output_is_stocks(models, has_head, lengths, new, sampling, shape, ends):
    inputs = tiny.prompts(*lengths[: 1 if "do_sample" in sampling else 2], seed=new)
    with always_in_4_bits():
        assert_same(
            models[0], models[1 + has_head], inputs, ours=shape, max_new_tokens=new, eos_token_id=ends, **sampling
        )


@pytest.mark.parametrize(
    ("family", "sampling"), list(zip(["llama3", "mistral", "qwen3", "gemma2", "gpt2"], SAMPLING[:4] * 2, strict=False))
)
def test_it_drafts_well_with_no_training(tmp_path, family, sampling):
    folder = tiny.save_model(tmp_path, family, dtype=torch.bfloat16)
    with always_in_4_bits():
        output = assert_same(
            stock(folder), load(folder), tiny.prompts(12), max_new_tokens=48, eos_token_id=None, **sampling
        )
    assert output.stats.tokens_per_round > 1.6


def test_the_head_drafts_for_it(models):
    with always_in_4_bits():
        stats = run(models[2], tiny.prompts(12), max_new_tokens=60, eos_token_id=None)[0].stats
    assert stats.draft_levels > 0
    assert stats.tokens_per_round > 1.6


def test_a_useless_copy_is_dropped(models):
    def wrong(self, logits, count, sharpness):
        return torch.tensor([[0.98, 0.01, 0.01]]), logits.topk(count, largest=False).indices

    with mock.patch.object(ShortVocabulary, "likeliest", autospec=True, side_effect=wrong) as likeliest:
        assert_same(models[0], models[1], tiny.prompts(12), max_new_tokens=200, eos_token_id=None)
    assert 0 < likeliest.call_count < 70


@pytest.mark.parametrize(
    ("dtype", "has_copy"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, False)]
)
def test_it_is_on_where_it_costs_next_to_no_memory(tmp_path, dtype, has_copy):
    folder = tiny.save_model(tmp_path, dtype=dtype)
    assert bool(SelfSpecModel.from_pretrained(folder)._runtime.backend.low_bit) == has_copy
    assert not SelfSpecModel.from_pretrained(folder, low_bit_draft=False)._runtime.backend.low_bit


@pytest.mark.parametrize("arguments", [{"pack": False}, {"compile": True}, {"quantize": "4bit"}])
def test_asking_for_it_in_vain_is_refused(model_folder, arguments):
    with pytest.raises(SelfSpecError, match=r"low_bit_draft=True .* Leave it out"):
        load(model_folder, **arguments)


def test_its_tokens_have_their_own_label(models):
    streamer = mock.Mock()
    with always_in_4_bits():
        models[1].generate(**tiny.prompts(9), max_new_tokens=30, streamer=streamer)
    sources = {call.args[0] for call in streamer.note_source.call_args_list}
    assert Source.LOW_BIT in sources and Source.HEAD not in sources
