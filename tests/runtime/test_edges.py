"""What surrounds a call: its cache, its streamer and its token ids."""

from functools import partial
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from selfspec import SelfSpecError
from selfspec.backends.eager.backend import EagerBackend
from selfspec.bench.limits import streamed_bytes
from selfspec.hf.parts import cache_keyword, stop_tokens
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import Recorder

CALL = tiny.prompts(9) | {"max_new_tokens": 5}


@pytest.mark.parametrize("route", ["generate", "custom_generate", "stock"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cache_from_another_prompt_is_refused_and_stays_as_it_was(family, route):
    base = tiny.make_model(family)
    model = SelfSpecModel.from_model(base)
    cache = {cache_keyword(base): DynamicCache(config=base.config)}
    text = torch.cat([model.generate(**CALL, **cache), torch.tensor([[5, 6]])], 1)
    generate = partial(base.generate, custom_generate=model.custom_generate) if "custom" in route else model.generate
    other = text.index_fill(1, torch.tensor([3]), 259)
    with pytest.raises(SelfSpecError, match="parts from this prompt after 3 tokens"):
        generate(other, max_new_tokens=2, output_hidden_states=route == "stock", **cache)
    assert torch.equal(generate(text, max_new_tokens=5, **cache), base.generate(text, max_new_tokens=5))


@pytest.mark.parametrize("refilled", [False, True])
def test_a_cache_that_was_cropped_to_where_the_prompts_agree_serves(base, model, refilled):
    cache = DynamicCache()
    model.generate(**CALL, **{cache_keyword(base): cache})
    cache.crop(-10)
    other = torch.cat([CALL["input_ids"][:, :3], tiny.prompts(20, seed=1)["input_ids"]], 1)
    if refilled:
        base(other[:, 3:18], **{cache_keyword(base): cache})
    ours = model.generate(other, max_new_tokens=5, **{cache_keyword(base): cache})
    assert torch.equal(ours, base.generate(other, max_new_tokens=5))


def test_a_later_call_may_mask_what_a_cache_holds(base, model):
    def second_turn(generate):
        cache = {cache_keyword(base): DynamicCache()}
        text = generate(**CALL, **cache)
        mask = torch.ones_like(text).index_fill(1, torch.tensor([11, 12]), 0)
        return generate(text, attention_mask=mask, max_new_tokens=5, **cache)

    assert torch.equal(second_turn(model.generate), second_turn(base.generate))


def test_an_interrupt_while_the_cache_is_extended_leaves_it_as_it_was(base, model):
    cache = DynamicCache()
    update = DynamicCache.update
    text = model.generate(**CALL, **{cache_keyword(base): cache})

    def interrupted(self, keys, values, index):
        if index == 2:
            raise KeyboardInterrupt
        return update(self, keys, values, index)

    with mock.patch.object(DynamicCache, "update", interrupted), pytest.raises(KeyboardInterrupt):
        model.generate(text, max_new_tokens=5, **{cache_keyword(base): cache})
    assert [layer.keys.shape[2] for layer in cache.layers] == [13] * 4


@pytest.mark.parametrize("token", [-1, tiny.VOCABULARY])
def test_an_unknown_token_is_an_error_on_every_route(model, token):
    ids = torch.tensor([[3, token, 4]])
    with pytest.raises(SelfSpecError, match=r"outside 0\.\.259"):
        model.generate(ids)
    with pytest.raises(SelfSpecError, match=r"outside 0\.\.259"):
        model.base.generate(ids, custom_generate=model.custom_generate, max_new_tokens=2)
    with pytest.raises((SelfSpecError, IndexError)):
        model(ids)


def test_an_unknown_first_token_or_pad_token_is_an_error_too(model):
    with pytest.raises(SelfSpecError, match=r"outside 0\.\.259"):
        model.generate(bos_token_id=tiny.VOCABULARY, max_new_tokens=2)
    with pytest.raises(SelfSpecError, match="pad token 260"):
        model.generate(**tiny.prompts(4, 4), pad_token_id=260, max_new_tokens=2, return_dict_in_generate=True)


def test_custom_generate_streams_from_behind_a_lambda(base, native):
    ours = Recorder()
    theirs = Recorder()
    base.generate(**CALL, streamer=ours, custom_generate=lambda *a, **k: native.custom_generate(*a, **k))
    base.generate(**CALL, streamer=theirs)
    assert ours.events == theirs.events


@pytest.mark.parametrize("route", ["generate", "custom_generate", "stock"])
def test_the_streamer_ends_whatever_fails(base, native, route):
    streamer = Recorder()
    arguments = {"custom_generate": native.custom_generate} if route == "custom_generate" else {}
    if route == "stock":
        arguments = {"output_hidden_states": True, "logits_processor": [mock.Mock(side_effect=MemoryError)]}
    with mock.patch.object(EagerBackend, "new_cache", side_effect=MemoryError), pytest.raises(MemoryError):
        (base if route == "custom_generate" else native).generate(**CALL, streamer=streamer, **arguments)
    assert streamer.events.count("end") == 1


def test_zero_can_be_a_stop_token():
    assert stop_tokens(tiny.make_model(eos_token_id=0)) == {0}


def test_weights_of_16_and_32_bits_are_told_apart(model_folder):
    full, half = (SelfSpecModel.from_pretrained(model_folder, device="cpu", dtype=t) for t in ("float32", "bfloat16"))
    assert full._runtime.key != half._runtime.key
    weights = sum(weight.numel() for name, weight in tiny.make_model().named_parameters() if "embed" not in name)
    assert streamed_bytes(full.base) == streamed_bytes(tiny.make_model()) == 4 * weights
    norms = 9 * 32  # which stay in float32, while the matrices fit in 12 bits
    assert streamed_bytes(half.base) == 1.5 * (weights - norms) + 4 * norms
