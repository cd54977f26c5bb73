"""A conversation's next turn prefills only what is new, and its cache lies in memory once."""

import random
from unittest import mock

import psutil
import pytest
import torch

from selfspec.decoding.cache import KVCache
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny
from tests.harness import DRAFTERS, assert_same
from tests.runtime.test_remembering import PROMPT, ask, batch
from tests.shrinking import save_small

END = [tiny.EOS]
OPENER = [tiny.BOS, 1, 2]


def test_a_conversation_over_the_budget_is_kept_whole_and_once(adapter_folder, base, monkeypatch, caplog):
    monkeypatch.setattr("selfspec.runtime.cache_manager.HOST_TEXTS", 50_000)  # some fifty tokens
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu", remember=True)
    runtime = runtime_of(model)
    text = ask(model).sequences[0].tolist()
    size = runtime.backend.new_cache(1, 1, runtime.default_taps).token_size
    with mock.patch.object(runtime.backend, "new_cache", side_effect=AssertionError):
        for speculation in ("off", "auto", "off"):
            output = assert_same(
                base, model, batch([*text, 3, 4]), ours={"speculation": speculation}, max_new_tokens=4
            )
            assert output.stats.cached_tokens == len(text) - 1
            text = output.sequences[0].tolist()
            assert runtime.caches.kept_size == (len(text) - 1) * size
    ask(model, [9, 9, 9])  # a short aside does not displace it
    assert ask(model, text).stats.cached_tokens == len(text) - 1
    assert "outgrew" not in caplog.text


def test_conversations_that_take_turns_lie_once_each(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", remember=True)
    texts = [PROMPT[:70], PROMPT[70:]]
    for turn in range(6):
        output = ask(model, [*texts[turn % 2], 5])
        assert output.stats.cached_tokens == (len(texts[turn % 2]) - 1 if turn > 1 else 0)
        texts[turn % 2] = output.sequences[0].tolist()
    size = runtime_of(model).backend.new_cache(1, 1).token_size
    assert runtime_of(model).caches.kept_size == (sum(map(len, texts)) - 2) * size


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere freed pages leave when the system likes")
def test_a_growing_cache_is_never_held_twice(fused):
    cache = KVCache(runtime_of(fused).backend.parts, 1, 200_000, ())
    process = psutil.Process()
    for number, tensor in enumerate(cache.tensors):
        tensor.fill_(number + 1)
    held = cache.tensors  # so that only the pages given up on the way count as freed
    before = process.memory_info().rss
    cache.grow(cache.capacity + 1)
    assert process.memory_info().rss - before < 0.2 * sum(tensor.nbytes for tensor in held)
    for number, tensor in enumerate(cache.tensors):
        assert (tensor[..., :200_000, :] == number + 1).all() and not tensor[..., 200_000:, :].any()


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3_5_text", True),
        ("granitemoehybrid", False),
        pytest.param(("lfm2", True), marks=pytest.mark.slow),
        pytest.param(("qwen3_5_text", False), marks=pytest.mark.slow),
    ],
)
def hybrid(request, tmp_path_factory):
    (family, pack) = request.param
    folder = tmp_path_factory.mktemp("hybrid")
    return save_small(folder, family), SelfSpecModel.from_pretrained(folder, device="cpu", pack=pack, remember=True)


def test_a_hybrid_goes_on_from_the_end_of_an_answer_or_of_a_message(hybrid):
    def turn(text):
        arguments = {"eos_token_id": tiny.EOS, "min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True}
        output = assert_same(*hybrid, batch(text), "middling", **arguments)
        return output.stats.cached_tokens, output.sequences[0].tolist()

    hybrid[1].forget()
    system = PROMPT[:20] + END
    question = PROMPT[20:50] + END
    _, text = turn(system + question + OPENER)
    longer = text + END + question + OPENER
    assert turn(longer)[0] == len(text) - 1
    rewritten = [*longer[: -len(OPENER)], tiny.BOS, 7, 7, *END, *question, *OPENER]  # as when reasoning is dropped
    assert turn(rewritten)[0] == len(longer) - len(OPENER)
    assert turn(system + PROMPT[60:70] + END + OPENER)[0] == len(system)
    assert turn([*PROMPT[:19], 259, *END, *OPENER])[0] == 0


def test_any_sequence_of_related_prompts_on_a_hybrid_equals_stock(hybrid):
    rng = random.Random(0)
    texts = [PROMPT[:80]]
    cached = 0
    for _ in range(8):
        starts = [
            rng.choice(texts)[: rng.choice([999, 999, rng.randint(1, 90)])] for _ in range(rng.choice([1, 1, 2]))
        ]
        inputs = batch(*(start + rng.sample([*range(9), *END], rng.choice([0, 1, 9])) for start in starts))
        arguments = {"max_new_tokens": 5, "eos_token_id": tiny.EOS, "output_logits": True}
        output = assert_same(*hybrid, inputs, rng.choice([None, *DRAFTERS]), **arguments)
        texts += [row[row != tiny.PAD].tolist() for row in output.sequences]
        cached += output.stats.cached_tokens
    assert cached


def test_a_hybrid_keeps_nothing_of_an_answer_that_was_cut_off(hybrid):
    hybrid[1].forget()
    with pytest.raises(ConnectionError):
        ask(hybrid[1], streamer=mock.Mock(put=mock.Mock(side_effect=[None, None, None, ConnectionError])))
    assert assert_same(*hybrid, batch(PROMPT), max_new_tokens=4, output_logits=True).stats.cached_tokens == len(PROMPT)


def test_an_answer_is_read_again_where_a_prompt_gets_other_states(tmp_path):
    stock = save_small(tmp_path, "bamba", time_step_limit=(0.1, 0.12))
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    text = assert_same(stock, model, batch(PROMPT[:25]), max_new_tokens=20).sequences[0].tolist()
    turn = assert_same(stock, model, batch([*text, 1, 2, 3]), max_new_tokens=4, output_logits=True)
    assert turn.stats.cached_tokens == 25


def test_a_call_outside_inference_mode_may_follow_one_inside(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False, remember=True)
    with torch.inference_mode():
        text = ask(model).sequences[0].tolist()
    assert ask(model, text).stats.cached_tokens == len(text) - 1
