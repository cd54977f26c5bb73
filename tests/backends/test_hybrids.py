import copy
import functools
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, StoppingCriteria

from selfspec.decoding.recurrent import Scan
from selfspec.decoding.tree import Tree
from selfspec.hf.parts import cache_keyword
from selfspec.model import SelfSpecModel
from selfspec.runtime.methods import METHODS
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Decode, Prefill
from tests import tiny
from tests.harness import DRAFTERS, always_in_4_bits, assert_same, assert_same_cache, scripted
from tests.shrinking import save_small, small_model

KINDS = ["qwen3_5_text", "granitemoehybrid", "lfm2"]  # a delta net, Mamba-2 and a short convolution
OTHERS = ["qwen3_5", "qwen3_next", "bamba", "falcon_h1", "nemotron_h", "jamba", "kimi_linear"]


@functools.cache
def wrapped(family):
    base = small_model(family)
    return base, SelfSpecModel.from_model(base, remember=False)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("family", KINDS)
def test_states_are_stocks_after_any_draft(family, drafter):
    output = assert_same(*wrapped(family), tiny.prompts(2, 9), drafter, max_new_tokens=9, output_logits=True)
    assert (output.stats.accepted > 0) == (drafter != "useless")


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS + OTHERS)
def test_a_hybrid_trains_and_drafts_trees(family, tmp_path):
    base = save_small(tmp_path / "model", family, torch.bfloat16)
    adapter = tiny.train_adapter(tmp_path / "model", tmp_path / "adapter", tokens=600, answer_tokens=24)
    model = SelfSpecModel.from_pretrained(adapter, device="cpu", low_bit_draft=True)
    tree = {"speculation": "tree", "draft_size": 12}
    assert assert_same(
        base, model, tiny.prompts(3, 70), ours=tree, max_new_tokens=20, output_logits=True
    ).stats.accepted
    with always_in_4_bits():
        assert assert_same(base, model, tiny.prompts(9), max_new_tokens=20, output_logits=True).stats.accepted
    for method in METHODS if family == KINDS[0] else ():
        assert_same(base, model, tiny.prompts(4, 6), ours={"speculation": method}, max_new_tokens=8)


@pytest.mark.parametrize("family", KINDS)
def test_each_node_of_a_tree_has_its_own_ancestors_state(family):
    base, model = wrapped(family)
    backend = model._runtime.backend
    prompt = [5, 6, 7]
    tokens = [10, 11, 12, 13, 14, 15]
    tree = Tree.of_lists([tokens], [[0, 0, 0, 2, 1, 3]])
    cache = backend.new_cache(1, 16, [2])
    with torch.no_grad():
        backend.prefill([prompt], [0], cache)
        cache.reserve([3], 6)
        first = tree.select(torch.tensor([[0, 1, 2]]))
        backend.trunk(first, cache, 0, backend.parts.depth)
        logits = backend.verify(tree, cache, exited=3)[0]
        for node, sees in enumerate(tree.ancestors[0]):
            text = torch.tensor([prompt + torch.tensor(tokens)[sees].tolist()])
            torch.testing.assert_close(logits[node], base(text).logits[0, -1], atol=1e-4, rtol=1e-3)
        cache.keep(torch.tensor([[2, 3, 5]]))
        cache.reserve([6], 1)  # the text ended before the path did
        after = backend.verify(Tree.of_lists([[20]], [[0]]), cache)[0, 0]
        expected = base(torch.tensor([[*prompt, 10, 12, 13, 20]])).logits[0, -1]
    torch.testing.assert_close(after, expected, atol=1e-4, rtol=1e-3)


def test_the_weights_are_large_enough_for_a_stale_state_to_show():
    with mock.patch.object(Scan, "commit"), pytest.raises(AssertionError):
        assert_same(*wrapped(KINDS[0]), tiny.prompts(9), "perfect", max_new_tokens=9, return_dict_in_generate=False)


@pytest.mark.parametrize("family", KINDS)
def test_a_conversation_goes_on_after_a_stop_inside_a_draft(family):
    base, model = wrapped(family)
    inputs = tiny.prompts(6)
    whole = base.generate(**inputs, max_new_tokens=8, eos_token_id=None)
    name = cache_keyword(base)
    with scripted("perfect", whole, inputs["attention_mask"]):
        first = model.generate(**inputs, max_new_tokens=8, eos_token_id=int(whole[0, 9]), return_dict_in_generate=True)
    assert first.sequences.shape[1] <= 10
    ids = torch.cat([first.sequences, torch.tensor([[1, 2]])], 1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    output = assert_same(
        base, model, turn, "middling", fresh=lambda: {name: copy.deepcopy(first[name])}, max_new_tokens=6
    )
    assert torch.equal(output.sequences, base.generate(**turn, max_new_tokens=6))


def test_an_interrupt_leaves_the_callers_cache_as_it_was():
    class Interrupt(StoppingCriteria):
        def __call__(self, ids, scores, **_):
            if ids.shape[1] > 11:
                raise KeyboardInterrupt
            return torch.zeros(1, dtype=torch.bool)

    base, model = wrapped(KINDS[0])
    first = model.generate(**tiny.prompts(6), max_new_tokens=2, return_dict_in_generate=True)
    name = cache_keyword(base)
    before = copy.deepcopy(first[name])
    with pytest.raises(KeyboardInterrupt):
        model.generate(first.sequences, **{name: first[name]}, max_new_tokens=9, stopping_criteria=[Interrupt()])
    assert_same_cache(first[name], before, torch.ones(1, 6))


def test_a_row_that_ends_early_takes_its_state_along():
    base, model = wrapped(KINDS[1])
    inputs = tiny.prompts(5, 3, 7)
    stop = int(base.generate(**inputs, max_new_tokens=3)[0, -1])
    assert_same(base, model, inputs, "middling", max_new_tokens=10, eos_token_id=stop, return_dict_in_generate=False)


def test_a_repeated_prompt_starts_from_no_stale_state():
    base = wrapped(KINDS[0])[0]
    model = SelfSpecModel.from_model(base, remember=True)
    for _ in range(2):
        assert_same(base, model, tiny.prompts(6), max_new_tokens=4, output_logits=True)


def test_padding_that_stock_lets_into_the_state_goes_to_stock(caplog):
    base = small_model("lfm2", conv_bias=True)
    assert_same(base, SelfSpecModel.from_model(base), tiny.prompts(2, 9), max_new_tokens=4, output_logits=True)
    assert "padding on a hybrid" in caplog.text


def test_the_teacher_starts_each_text_from_a_clean_state():
    base, model = wrapped(KINDS[0])
    plan = [Prefill([1, 2, 3]), Decode(4, 0), Prefill([4, 5]), Decode(3, 0, is_answer=True)]
    stop = int(base.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2)[0, -1])  # which is left out of a prompt
    teacher = Teacher(model._runtime.backend, [2], {stop}, 64)
    samples = teacher.write(iter([plan] * 3), 100, 2, torch.Generator())
    assert len(samples) == 3
    for sample in samples:
        expected = base(sample.tokens[None]).logits[0, sample.learned].amax(-1)
        torch.testing.assert_close(sample.top_logits[:, 0], expected, atol=1e-4, rtol=1e-3)


def test_an_offloaded_hybrid(tmp_path):
    base = save_small(tmp_path / "model", KINDS[0])
    places = {"model.layers": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    offloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path)
    assert_same(base, SelfSpecModel.from_model(offloaded), tiny.prompts(5), "middling", max_new_tokens=5)
