import http.client
import json
from contextlib import closing
from unittest import mock

import anthropic
import openai
import pytest

from selfspec.model import SelfSpecModel
from selfspec.runtime.room import NoMemoryError
from selfspec.server.access import Access
from tests.server.running import HELLO, expected, running, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


TOOL = {"type": "function", "function": {"name": "tide"}}
RESERVED = ["messages", "tools", "chat_template", "sanitize_control_tokens", "add_generation_prompt", "bos_token"]
BAD_CHATS = [
    ("n", {"n": 129}),
    ("top_logprobs", {"top_logprobs": 21}),
    ("echo", {"echo": True}),
    ("min_tokens", {"min_tokens": 25}),
    ("ignore_eos", {"ignore_eos": True, "response_format": {"type": "json_object"}}),
    ("reasoning_effort", {"reasoning_effort": "utmost"}),
    ("continue_final_message", {"continue_final_message": True}),
    ("add_generation_prompt", {"add_generation_prompt": False}),
    ("prediction.type", {"prediction": {"type": "image", "content": "a"}}),
    ("temprature", {"temprature": 1}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "hot"}),
    ("top_p", {"top_p": 1.5}),
    ("seed", {"seed": 2**64}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": -2}),
    ("max_tokens", {"max_tokens": 100, "n": 128, "top_logprobs": 20}),
    ("typical_p", {"typical_p": 0.5}),
    ("grammar", {"grammar": 'root ::= "a"'}),
    ("options.temperature", {"options": {"num_ctx": 8192, "temperature": 1}}),
    ("web_search_options", {"web_search_options": {}}),
    ("max_tokens", {"max_completion_tokens": 5}),
    ("stop[0]", {"stop": [""]}),
    ("stop[0]", {"stop": "a" * 257}),
    ("stop", {"stop": ["a"] * 17}),
    ("logit_bias", {"logit_bias": {"260": 1}}),
    ("logit_bias.tide", {"logit_bias": {"tide": 1}}),
    ("cache_salt", {"cache_salt": ""}),
    *(("chat_template_kwargs", {"chat_template_kwargs": {name: "a"}}) for name in RESERVED),
    ("messages", user([1] * 100_000)),
    ("logit_bias", {"logit_bias": dict.fromkeys(map(str, range(100_000)), 1)}),
    ("messages", {"messages": []}),
    ("messages", {"messages": HELLO * 4097}),
    ("messages", user("a" * 512)),
    ("messages[0]", user(None)),
    ("messages[0].content[0].type", user([{"type": "image_url", "image_url": {"url": "data:,"}}])),
    ("messages[0].role", {"messages": [{"role": "narrator", "content": "Hi"}]}),
    ("messages[0].images", {"messages": [{"role": "user", "content": "Hi", "images": ["AAAA"]}]}),
    ("messages[1].prefix", {"messages": [*HELLO, {"role": "assistant", "content": "It", "prefix": True}]}),
    ("response_format", {"response_format": {"type": "json_schema"}}),
    ("response_format", schema({"type": "tide"})),
    ("response_format", schema({"$ref": "#/$defs/missing"})),
    ("response_format", schema({"type": "array", "uniqueItems": True})),
    ("response_format", schema({"description": "a" * 100_000})),
    ("tools", {"tools": [TOOL, TOOL]}),
    ("tools", {"tools": [TOOL] * 129}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tool_choice": "any"}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "wind"}}}),
]


@pytest.mark.parametrize(("field", "fields"), BAD_CHATS, ids=[field for field, _ in BAD_CHATS])
def test_a_bad_chat_names_its_field(served, field, fields):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as caught:
            served.chat(extra_body=fields, stream=stream)
        assert (caught.value.param, caught.value.type) == (field, "invalid_request_error")
        assert field in caught.value.body["message"]


@pytest.mark.parametrize("prompt", ["", [], [260], [-1], ["a", 1], ["a", ""], ["a"] * 129, "a" * 512, 5, None])
def test_a_bad_prompt(served, prompt):
    with pytest.raises(openai.BadRequestError) as caught:
        served.client.completions.create(model="tiny", prompt=prompt)
    assert caught.value.param == "prompt"


def test_an_unknown_model_is_told_the_known_ones(served):
    with pytest.raises(openai.NotFoundError, match="Choose from: tiny") as caught:
        served.chat(model="gpt-4o")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_what_is_no_request_at_all(served, stock):
    chat = "/v1/chat/completions"
    for arguments, status, words in [
        ((chat, b"{oops"), 400, "not valid JSON"),
        ((chat, b"\xff"), 400, "not valid JSON"),
        ((chat, b"[" * 10_000), 400, "not valid JSON"),
        ((chat, b'{"temperature": NaN}'), 400, "not valid JSON"),
        ((chat, b'{"metadata": {"a": 1e999}}'), 400, "metadata holds a number that is too large"),
        ((chat, b"[]"), 400, "JSON object"),
        ((chat, b"{}", "text/plain"), 415, "Content-Type"),
        ((chat, json.dumps(user("a" * (4 << 20))).encode()), 413, "text exceeds 4 MiB. Shorten messages"),
        ((chat,), 405, "POST /v1/chat/completions"),
        (("/v1/embeddings", b"{}"), 404, "POST /v1/chat/completions"),
    ]:
        got, body = served.raw(*arguments)
        assert (got, set(body["error"])) == (status, {"message", "type", "param", "code"})
        assert words in body["error"]["message"]
    assert served.text() == expected(stock)


def test_a_failure_is_a_500_and_the_server_goes_on(served, stock, caplog):
    with served.steered(lambda step, scores: scores if step < 20 else {}["a secret"]):
        with pytest.raises(openai.InternalServerError, match="KeyError") as caught:
            served.chat()
        with pytest.raises(openai.APIError, match="KeyError"):
            list(served.chat(stream=True))
    assert "a secret" in caplog.text
    assert "a secret" not in str(caught.value)
    assert served.text() == expected(stock)


def test_a_prompt_too_long_for_the_memory_is_a_400(served):
    with (
        mock.patch.object(type(served.server.worker), "memory", 0),
        mock.patch.object(served.server.worker.runtime.caches, "available", return_value=0),
        pytest.raises(openai.BadRequestError, match="prompt is too long") as caught,
    ):
        served.chat()
    assert caught.value.code == "context_length_exceeded"


def test_a_lack_of_memory_that_may_pass_is_a_503(served):
    def exhaust(step, scores):
        raise NoMemoryError.because("a cache cannot grow")

    with served.steered(exhaust), pytest.raises(openai.InternalServerError, match="short of memory") as caught:
        served.chat()
    assert caught.value.status_code == 503


def test_a_key_a_shorter_context_and_a_template_that_drops_a_turn(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    model.tokenizer.chat_template = "{% for m in messages[:2] %}{{ m.content }}{% endfor %}"
    with running(model, access=Access("sesame"), max_model_len=40) as served:
        assert served.chat(max_tokens=None, logit_bias={"40": 100}).usage.total_tokens == 40
        with pytest.raises(openai.BadRequestError, match=r"messages\[2\]: .* drops a user message"):
            served.chat(messages=[*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "So?"}])
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="barley").completions.create(model="tiny", prompt="a")
        assert served.raw("/v1/models")[0] == served.raw("/v1/chat/completions", b"{}")[0] == 401
        assert served.raw("/v1/responses", b"{}")[0] == served.raw("/v1/messages/count_tokens", b"{}")[0] == 401
        assert served.anthropic(api_key="sesame").models.retrieve("tiny").max_input_tokens == 40
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            served.anthropic(api_key="barley").messages.create(model="tiny", messages=HELLO, max_tokens=1)
        assert served.raw("/health")[0] == 200


@pytest.mark.parametrize("role", ["user", "assistant", "prompt"])
def test_a_long_text_is_refused_before_it_is_tokenised(served, role):
    text, kind = "tide " * 700_000, type(served.tokenizer)
    with mock.patch.object(kind, "encode", autospec=True, side_effect=kind.encode) as encode:  # noqa: SIM117
        with pytest.raises(openai.BadRequestError, match=r"prompt is too long: .* 512 "):
            if role == "prompt":
                served.client.completions.create(model="tiny", prompt=text)
            served.chat(messages=[*HELLO, {"role": role, "content": text}, *HELLO])
    assert 0 < sum(len(call.args[1]) for call in encode.call_args_list) < 50_000


def test_stalled_uploads_have_a_cap_and_a_time_out(served, stock):
    def stall(size):
        connection = http.client.HTTPConnection("127.0.0.1", served.client.base_url.port)
        headers = {"Content-Type": "application/json", "Content-Length": str(size + 1)}
        connection.request("POST", "/v1/completions", b" " * size, headers)
        return connection

    uploads = served.server.api.uploads
    with mock.patch("selfspec.server.transport.MAX_UPLOAD_BYTES", 100_000), closing(stall(100_000)):
        wait_until(lambda: uploads.size == 100_000)
        with closing(stall(100_000)) as second:
            assert second.getresponse().status == 429
        assert served.text() == expected(stock)
    with mock.patch("selfspec.server.transport.MAX_UPLOAD_SECONDS", 0.05), closing(stall(9)) as slow:
        assert slow.getresponse().status == 408
    wait_until(lambda: uploads.size == 0)
