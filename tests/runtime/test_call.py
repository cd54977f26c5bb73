"""What speculation cannot serve runs through stock `generate`, and bad arguments get a clear error."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

from selfspec import SelfSpecError
from selfspec.hf.parts import cache_keyword
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import Recorder

INPUTS = tiny.prompts(7)


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("beam search", lambda base: INPUTS | {"num_beams": 2}),
        ("output_attentions", lambda base: INPUTS | {"output_attentions": True}),
        ("output_hidden_states", lambda base: INPUTS | {"output_hidden_states": True}),
        ("inputs_embeds", lambda base: {"inputs_embeds": base.model.embed_tokens(INPUTS["input_ids"])}),
        ("assisted generation", lambda base: INPUTS | {"prompt_lookup_num_tokens": 3}),
        ("assistant_model", lambda base: INPUTS | {"assistant_model": tiny.make_model(seed=1)}),
        ("cache_implementation", lambda base: INPUTS | {"cache_implementation": "static"}),
        ("StaticCache", lambda base: INPUTS | {cache_keyword(base): StaticCache(base.config, max_cache_len=32)}),
        ("position_ids", lambda base: INPUTS | {"position_ids": torch.arange(7)[None] * 2}),
        ("right padding", lambda base: {name: tensor.flip(1) for name, tensor in tiny.prompts(3, 7).items()}),
    ],
)
def test_stock_runs_with_one_notice(base, adapter_folder, caplog, reason, arguments):
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True}
    expected = base.generate(**arguments(base), **settings)
    for _ in range(2):
        output = model.generate(**arguments(base), **settings)
        assert torch.equal(output.sequences, expected.sequences)
        assert output.keys() == expected.keys()
        assert output.stats.accepted == 0
    (notice,) = [message for message in caplog.messages if "cannot serve" in message]
    assert reason in notice and "For full speed, " in notice


@pytest.mark.parametrize(
    ("lengths", "speculation", "count"), [((3, 7), "auto", 1), ((3, 7), "off", 0), ((7,), "auto", 0)]
)
def test_rows_that_advance_in_step_get_one_notice(adapter_folder, caplog, lengths, speculation, count):
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")
    call = tiny.prompts(*lengths) | {"max_new_tokens": 3, "speculation": speculation}
    model.generate(**call)
    assert "in step" not in caplog.text
    for _ in range(2):
        model.generate(**call, logits_processor=[lambda ids, scores: scores])
    assert caplog.text.count("in step") == count


def test_a_method_that_cannot_be_replayed_gets_one_notice(adapter_folder, caplog):
    for compile in (False, True):
        model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu", compile=compile)
        for _ in range(2):
            model.generate(**INPUTS, max_new_tokens=3, speculation="spectr")
        assert caplog.text.count("changes its shape") == compile


def test_a_fallback_streams_the_prompt_once(base, native):
    ours = Recorder()
    theirs = Recorder()
    for model, streamer in ((native, ours), (base, theirs)):
        model.generate(
            **INPUTS, max_new_tokens=3, output_hidden_states=True, return_dict_in_generate=True, streamer=streamer
        )
    assert ours.events == theirs.events


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(INPUTS["input_ids"], max_new_tokens=9),
        lambda model: model.generate(inputs=INPUTS["input_ids"].int(), max_new_tokens=9),
        lambda model: model.generate(max_new_tokens=9),
        lambda model: model.generate(tiny.prompts(2, 7)["input_ids"], max_new_tokens=9),
        lambda model: model.generate(**INPUTS, max_new_tokens=9, use_cache=False),
        lambda model: model.generate(**INPUTS, max_new_tokens=9, guidance_scale=2.0),
        lambda model: model.generate(
            **INPUTS, max_new_tokens=9, bad_words_ids=[[3, 4], [9]], sequence_bias=[[[5], 2.0]]
        ),
        lambda model: model.generate(**INPUTS, max_new_tokens=9, prefill_chunk_size=3),
        lambda model: model.generate(**tiny.prompts(510), max_new_tokens=9),
    ],
)
def test_other_ways_to_call(base, model, call):
    assert torch.equal(call(model), call(base))


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_new_token": 3},
        {"max_new_tokens": 0},
        {"do_sample": True, "temperature": 0.0},
        {"num_return_sequences": 2},
        {"max_length": 3},
    ],
)
def test_bad_arguments_get_stocks_error(base, native, arguments):
    with pytest.raises(ValueError) as theirs:
        base.generate(**INPUTS, **arguments)
    with pytest.raises(ValueError) as ours:
        native.generate(**INPUTS, **arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, "empty"),
        ({"inputs": "Hello"}, "tensor of token ids"),
        ({"inputs": torch.tensor([1, 2])}, "tensor of token ids"),
        ({"inputs": torch.tensor([[1, 260]])}, "outside 0..259"),
        ({"inputs": torch.tensor([[-1]])}, "outside 0..259"),
        (INPUTS | {"stop_strings": "a"}, "pass tokenizer="),
    ],
)
def test_a_bad_prompt_is_named(model, arguments, message):
    with pytest.raises(SelfSpecError, match=message):
        model.generate(**arguments, max_new_tokens=2)


def test_a_cache_that_does_not_fit_the_prompt(base, native):
    cache = {cache_keyword(base): DynamicCache()}
    native.generate(**INPUTS, max_new_tokens=5, **cache)
    with pytest.raises(SelfSpecError, match="holds 11 tokens"):
        native.generate(**INPUTS, max_new_tokens=5, **cache)
    with pytest.raises(SelfSpecError, match="1 rows"):
        native.generate(**tiny.prompts(20, 20), max_new_tokens=5, **cache)


def test_sampling_with_no_token_left_fails_as_in_stock(model):
    with pytest.raises(RuntimeError, match="nan"):
        model.generate(**INPUTS, max_new_tokens=5, do_sample=True, suppress_tokens=list(range(tiny.VOCABULARY)))
