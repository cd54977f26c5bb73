"""The fields that evaluations, load tests and editors use."""

import itertools
from unittest import mock

import openai
import pytest
import torch

from selfspec.model import SelfSpecModel
from tests import tiny
from tests.server.running import HELLO, TOKENIZER, expected, reasoning, running

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


def complete(served, **fields):
    return served.client.completions.create(model="tiny", **fields)


def stock_logprobs(stock, tokens):
    """Of every token that might follow each of `tokens`."""
    with torch.no_grad():
        return stock(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("length", [0, 1, 9])
def test_echo_scores_each_prompt_as_stock_does(served, stock, length):
    prompts = ["Ebb and flow", "Ebb or flow", "é", "a"] * 2
    answer = complete(
        served, prompt=prompts, echo=True, logprobs=2, max_tokens=length, extra_body={"ignore_eos": True}
    )
    assert [choice.index for choice in answer.choices] == list(range(8))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (52, 8 * length)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens = TOKENIZER.encode(prompt)
        for _ in range(length):
            tokens.append(int(stock_logprobs(stock, tokens)[-1].argmax()))
        scores, got = stock_logprobs(stock, tokens)[:-1], choice.logprobs
        assert choice.text == TOKENIZER.decode(tokens, skip_special_tokens=True)
        assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
        assert got.token_logprobs[1:] == pytest.approx(scores[range(len(scores)), tokens[1:]].tolist(), abs=1e-4)
        assert [max(top.values()) for top in got.top_logprobs[1:]] == pytest.approx(scores.amax(1).tolist(), abs=1e-4)


def test_tokens_are_spelled_and_placed_in_the_text_streamed_or_not(served):
    fields = {"prompt": "<s>aé", "echo": True, "logprobs": 0}
    with served.saying("b<other>c"):
        (whole,) = complete(served, **fields).choices
        chunks = [chunk.choices[0] for chunk in complete(served, **fields, stream=True)]
        assert complete(served, prompt="<s>aé", logprobs=0).choices[0].logprobs.text_offset == [5, 6, 6, 7]
    assert whole.text == "".join(chunk.text for chunk in chunks) == "<s>aébc"
    assert whole.logprobs.tokens == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9", "b", "<other>", "c", "</s>"]
    assert whole.logprobs.text_offset == [0, 3, 4, 4, 5, 6, 6, 7]
    for name in ("tokens", "text_offset"):
        assert [entry for chunk in chunks for entry in getattr(chunk.logprobs, name)] == getattr(whole.logprobs, name)


def test_a_chats_logprobs_are_the_models_own_before_any_bias(served, stock):
    fields = {"logprobs": True, "top_logprobs": 3, "logit_bias": {"64": 100}, "max_tokens": 5}
    content = served.chat(**fields).choices[0].logprobs.content
    prompt = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    for entry, scores in zip(content, stock_logprobs(stock, prompt + [64] * 4)[-5:], strict=True):
        assert (entry.token, entry.bytes, entry.logprob) == ("a", [97], pytest.approx(float(scores[64]), abs=1e-4))
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(scores.topk(3).values.tolist(), abs=1e-4)
    chunks = [chunk.choices[0].logprobs for chunk in served.chat(**fields, stream=True)]
    assert [entry.token for logprobs in filter(None, chunks) for entry in logprobs.content] == ["a"] * 5


def test_each_of_n_answers_takes_the_next_seed(served, stock):
    wanted = [expected(stock, length=8, seed=seed, do_sample=True, temperature=1.0) for seed in range(3, 9)]
    fields = {"n": 6, "seed": 3, "temperature": 1, "max_tokens": 8}
    answer, streamed = served.chat(**fields), [""] * 6
    assert ([choice.message.content for choice in answer.choices], answer.usage.prompt_tokens) == (wanted, 12)
    for choice in itertools.chain.from_iterable(chunk.choices for chunk in served.chat(**fields, stream=True)):
        streamed[choice.index] += choice.delta.content or ""
    assert streamed == wanted


def test_a_list_of_prompts_gets_what_each_would_alone(served):
    fields = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 6}
    alone = [choice.text for prompt in ("ab", [66]) for choice in complete(served, prompt=prompt, **fields).choices]
    assert [choice.text for choice in complete(served, prompt=["ab", [66]], **fields).choices] == alone


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("n", {"prompt": ["a"] * 65, "n": 2}),
        ("logprobs", {"logprobs": 21}),
        ("max_tokens", {"max_tokens": 0}),
        ("echo", {"prompt": ["a" * 400] * 30, "echo": True, "logprobs": 20}),
        ("prompt", {"prompt": ["a" * 400] * 51}),
    ],
)
def test_the_limits_of_a_completion(served, param, fields):
    limit = mock.patch("selfspec.server.preparing.MAX_PROMPT_TOKENS", 20_000)
    with limit, pytest.raises(openai.BadRequestError) as caught:
        complete(served, **{"prompt": "a"} | fields)
    assert caught.value.param == param


def test_a_load_test_can_fix_the_length_and_watch_the_usage(served):
    with served.saying("ab"):
        assert served.chat(extra_body={"ignore_eos": True}).usage.completion_tokens == 24
        assert served.chat(extra_body={"min_tokens": 9}).usage.completion_tokens == 10
        counts = [
            chunk.usage.completion_tokens
            for chunk in served.chat(stream=True, stream_options={"continuous_usage_stats": True})
        ]
    assert (counts, counts[-1]) == (sorted(counts), 3)


def test_a_prediction_is_a_draft_and_never_changes_the_answer(model_folder):
    fields = {"logit_bias": dict.fromkeys(range(94, tiny.VOCABULARY), -100), "temperature": 2, "seed": 0}
    with running(SelfSpecModel.from_pretrained(model_folder, device="cpu")) as served:
        text, drafted = served.text(**fields, max_tokens=60), []
        for guess in (text, "wrong " * 10_000):
            answer = served.client.chat.completions.with_raw_response.create(
                model="tiny", messages=HELLO, max_tokens=60, prediction={"type": "content", "content": guess}, **fields
            )
            assert answer.parse().choices[0].message.content == text
            drafted.append(int(served.logged(answer).split("out, ")[1].split()[0]))
    assert drafted[0] > 30 > drafted[1]


def test_a_final_message_is_continued_as_stock_would(served, stock):
    messages = [*HELLO, {"role": "assistant", "content": "Well</s> "}]
    ids = torch.tensor([TOKENIZER.encode("<s>u:Hello</s><s>a:Well<") + TOKENIZER.encode("/s> ")])
    tokens = stock.generate(ids, max_new_tokens=24)[0, ids.shape[1] :]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert served.text(messages=messages, extra_body=fields) == TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_continued_reasoning_stays_reasoning(roomy):
    with roomy.saying(" two.</think>Four."):
        messages = [*HELLO, {"role": "assistant", "content": "<think>Two and"}]
        choice = roomy.both_ways(messages=messages, extra_body={"continue_final_message": True})
    assert (reasoning(choice), choice.message.content) == ("two.", "Four.")


def test_the_effort_reaches_the_chat_template(roomy):
    with roomy.saying("") as prompts:
        for effort in ("none", "high", None):
            roomy.chat(reasoning_effort=effort)
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [True, False, False]


def test_reasoning_ends_with_its_budget_even_if_the_template_has_no_switch(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    model.tokenizer.chat_template = tiny.TEMPLATE + "<think>"
    with running(model) as served, served.saying("abcdefghijklmno"):
        choices = served.both_ways(extra_body={"thinking_token_budget": 3}), served.both_ways(reasoning_effort="none")
    assert [(reasoning(one), one.message.content) for one in choices] == [("abc", "o"), (None, "lmno")]
