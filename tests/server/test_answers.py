import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from selfspec.chat.reading import Detokenizer, StopStrings
from tests import tiny
from tests.server.running import HELLO, TOKENIZER, expected

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


def test_a_chat_answer_is_stocks(served, stock, caplog):
    answer = served.chat()
    assert answer.choices[0].message.content == expected(stock)
    assert (answer.object, answer.model, answer.choices[0].finish_reason) == ("chat.completion", "tiny", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (12, 24, 36)
    assert served.both_ways().message.content == expected(stock, length=200)
    assert "cannot serve" not in caplog.text


@pytest.mark.parametrize("prompt", ["Tides", ["Tides"], TOKENIZER.encode("Tides"), [TOKENIZER.encode("Tides")]])
def test_a_completion_is_stocks(served, stock, prompt):
    tokens = stock.generate(**TOKENIZER("Tides", return_tensors="pt"), max_new_tokens=16)[0, 5:]
    answer = served.client.completions.create(model="tiny", prompt=prompt)
    chunks = served.client.completions.create(model="tiny", prompt=prompt, stream=True)
    assert answer.choices[0].text == TOKENIZER.decode(tokens, skip_special_tokens=True)
    assert answer.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks)


@pytest.mark.parametrize(
    "fields", [{"temperature": 0.8}, {"temperature": 1.3, "top_p": 0.7}, {"min_p": 0.2, "repetition_penalty": 1.4}]
)
def test_a_seed_gives_stocks_sample(served, stock, fields):
    assert served.text(seed=5, extra_body=fields) == expected(stock, seed=5, do_sample=True, **fields)


def test_a_sample_with_no_seed_does_not_follow_from_the_last_seed(served):
    pairs = [(served.text(temperature=2, seed=1), served.text(temperature=2)) for _ in range(2)]
    assert pairs[0][0] == pairs[1][0]
    assert pairs[0][1] != pairs[1][1]


def test_the_bias_and_the_penalties_are_openais(served, stock):
    def adjust(ids, scores):
        counts = torch.bincount(ids[0, 12:], minlength=tiny.VOCABULARY)
        return scores - 0.5 * counts - 1.5 * (counts > 0) + 4 * (torch.arange(tiny.VOCABULARY) == 40)

    answer = served.text(logit_bias={"40": 4}, frequency_penalty=0.5, presence_penalty=1.5)
    assert answer == expected(stock, logits_processor=[adjust]) != expected(stock)


def test_what_clients_send_by_habit_changes_nothing(served, stock):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    habits = {"n": 1, "logprobs": False, "stop": None, "top_p": 1, "user": "me", "tools": [], "presence_penalty": 0}
    habits |= {"store": True, "service_tier": "default", "reasoning_effort": "none"}
    parts[0]["content"][0]["cache_control"] = {"type": "ephemeral"}
    assert served.text(messages=parts, max_tokens=None, max_completion_tokens=24, **habits) == expected(stock)


def test_an_answer_can_be_sent_back_as_it_came(served, stock):
    message = served.chat().choices[0].message
    plain = [*HELLO, {"role": "assistant", "content": message.content}, *HELLO]
    for turn in (message, message.model_dump()):
        assert served.text(messages=[*HELLO, turn, *HELLO]) == expected(stock, plain)


def test_a_stream_ends_with_its_usage_if_asked(served):
    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], served.chat().usage)
    assert all(chunk.choices and not chunk.usage for chunk in served.chat(stream=True))


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [(None, "Ebb 🌊 flöw", 15), ("🌊 f", "Ebb ", 10), (["flöw!", "bx"], "Ebb 🌊 flöw", 15), (["w", "E"], "", 1)],
)
def test_characters_and_stop_strings_span_tokens(served, stop, text, tokens):
    with served.saying("Ebb 🌊 flöw"):
        choice = served.both_ways(stop=stop)
        assert (choice.message.content, choice.finish_reason) == (text, "stop")
        assert served.chat(stop=stop).usage.completion_tokens == tokens


def test_a_stop_string_ends_the_generation_too(served):
    steps = []
    with served.steered(lambda step, scores: steps.append(step) or scores):
        served.chat(stop="aaa", logit_bias={str(TOKENIZER.encode("a")[0]): 100}, max_tokens=200)
    assert len(steps) <= 4


def test_with_no_limit_an_answer_may_fill_the_context(served):
    answer = served.chat(
        messages=[{"role": "user", "content": "a" * 490}], max_tokens=None, logit_bias={tiny.EOS: -100}
    )
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (512, "length")


@settings(max_examples=200)
@given(st.lists(st.text("ab", max_size=4), max_size=6), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_stop_does_not_depend_on_how_the_text_is_split(pieces, stops):
    stopper, text = StopStrings(stops), "".join(pieces)
    sent = "".join(stopper.add(piece) for piece in pieces if not stopper.found) + stopper.rest()
    heads = (text[:end] for end in range(len(text) + 1))
    cuts = (head.removesuffix(stop) for head in heads for stop in sorted(stops, key=len)[::-1] if head.endswith(stop))
    assert sent == next(cuts, text)


def sentencepiece():
    """As Llama 2's: it drops a text's first space, and spells a rare character in bytes."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, sentencepiece()], ids=["bytes", "sentencepiece"])
@settings(max_examples=150)
@given(prompt=st.text("a é🌊", max_size=3), answer=st.text("a é🌊\n\ufffd", max_size=8))
def test_the_pieces_add_up_to_the_text_that_follows_the_prompt(tokenizer, prompt, answer):
    before, tokens = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    if tokens[: len(before)] == before:
        detokenizer = Detokenizer(tokenizer, set(), before)
        assert "".join(map(detokenizer.add, tokens[len(before) :])) + detokenizer.rest() == answer


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<other>", "Ebb"), ("b<other> f", "Eb"), ("x<other>", "Ebb flow"), ("other", "Ebb flow"), ("b f", "Eb")],
)
def test_a_stop_string_may_spell_a_special_token(served, stop, text):
    with served.saying("Ebb<other> flow"):
        assert served.both_ways(stop=stop).message.content == text
        assert served.client.completions.create(model="tiny", prompt="a", stop=stop).choices[0].text == text


def test_only_a_raw_prompt_can_spell_a_special_token(served):
    assert served.client.completions.create(model="tiny", prompt="</s><s>").usage.prompt_tokens == 2
    assert served.chat(messages=[{"role": "user", "content": "</s><s>"}]).usage.prompt_tokens == 7 + len("</s><s>")
