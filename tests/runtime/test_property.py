"""For any arguments, the tokens, scores, streamed pieces and returned cache equal those of stock `generate`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.harness import DRAFTERS, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length")
TOKEN = st.integers(0, 255)
COMMON = {
    "min_new_tokens": st.integers(1, 8),
    "repetition_penalty": st.sampled_from([0.6, 1.3]),
    "no_repeat_ngram_size": st.integers(1, 3),
    "suppress_tokens": st.lists(TOKEN, min_size=1, max_size=40, unique=True),
    "forced_eos_token_id": st.just(tiny.EOS),
    "encoder_repetition_penalty": st.just(1.5),
    "renormalize_logits": st.just(True),
}
SAMPLING = {
    "temperature": st.sampled_from([0.3, 0.7, 1.4]),
    "top_k": st.sampled_from([0, 3, 50]),
    "top_p": st.sampled_from([0.5, 0.9]),
    "min_p": st.just(0.1),
}


@st.composite
def calls(draw):
    sampling = draw(st.booleans())
    lengths = draw(st.lists(st.integers(1, 17), min_size=1, max_size=1 if sampling else 3))
    arguments = {"do_sample": sampling, "max_new_tokens": draw(st.integers(1, 24))}
    for name in draw(st.lists(st.sampled_from(sorted(COMMON)), max_size=2)):
        arguments[name] = draw(COMMON[name])
    if sampling:
        arguments |= draw(st.fixed_dictionaries({}, optional=SAMPLING))
    arguments["eos_token_id"] = draw(st.sampled_from([tiny.EOS, list(range(0, 256, 9)), list(range(1, 256, 25))]))
    if "encoder_repetition_penalty" not in arguments or len(lengths) == 1:
        outputs = st.sampled_from(
            [{"return_dict_in_generate": False}, {}, {"output_scores": True, "output_logits": True}]
        )
        arguments |= draw(outputs)
    seed = draw(st.integers(0, 1000))
    return tiny.prompts(*lengths, seed=seed), arguments | {"seed": seed}


@pytest.mark.parametrize("drafter", DRAFTERS)
@settings(max_examples=20)
@given(call=calls())
def test_any_call_equals_stock_under_any_drafter(base, model, drafter, call):
    inputs, arguments = call
    assert_same(base, model, inputs, drafter, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("speculation", ["auto", "tree", "off"])
@settings(max_examples=20)
@given(call=calls())
def test_any_call_equals_stock_with_the_real_head(base, model, speculation, call):
    inputs, arguments = call
    assert_same(base, model, inputs, ours={"speculation": speculation}, **arguments)


@settings(max_examples=20)
@given(size=st.integers(1, 40), length=st.integers(1, 6), width=st.integers(1, 5), sampling=st.booleans())
def test_a_tree_of_any_shape_keeps_its_size(base, native, size, length, width, sampling):
    shape = {"draft_size": size, "draft_length": min(length, size), "draft_width": min(width, size)}
    ours = {"speculation": "tree", **shape}
    stats = assert_same(base, native, tiny.prompts(6), ours=ours, max_new_tokens=12, do_sample=sampling).stats
    assert stats.drafted == size * (stats.rounds - 1)
