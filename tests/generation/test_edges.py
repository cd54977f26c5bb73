"""What surrounds a call: its cache, its streamer and its token ids."""

from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from selfspec import SelfSpecError
from selfspec.bench.limits import streamed_bytes
from selfspec.engine.backend import Backend
from selfspec.model import SelfSpecModel
from selfspec.models.parts import cache_keyword, stop_tokens
from tests import tiny
from tests.harness import Recorder

CALL = tiny.prompts(9) | {"max_new_tokens": 5}


def test_a_cache_from_another_prompt_gets_a_warning(base, model):
    cache = {cache_keyword(base): DynamicCache()}
    model.generate(**CALL, **cache)
    with pytest.warns(UserWarning, match="filled from other tokens"):
        model.generate(**tiny.prompts(30, seed=1), max_new_tokens=2, **cache)


def test_an_interrupt_while_the_cache_is_extended_leaves_it_as_it_was(base, model):
    cache, update = DynamicCache(), DynamicCache.update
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


def test_custom_generate_streams_from_behind_a_lambda(base, native):
    ours, theirs = Recorder(), Recorder()
    base.generate(**CALL, streamer=ours, custom_generate=lambda *a, **k: native.custom_generate(*a, **k))
    base.generate(**CALL, streamer=theirs)
    assert ours.events == theirs.events


@pytest.mark.parametrize("route", ["generate", "custom_generate", "stock"])
def test_the_streamer_ends_whatever_fails(base, native, route):
    streamer = Recorder()
    arguments = {"custom_generate": native.custom_generate} if route == "custom_generate" else {}
    if route == "stock":
        arguments = {"output_hidden_states": True, "logits_processor": [mock.Mock(side_effect=MemoryError)]}
    with mock.patch.object(Backend, "new_cache", side_effect=MemoryError), pytest.raises(MemoryError):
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
