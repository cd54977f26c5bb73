"""What agents and other clients send: fields that ask for nothing, unusual tools, and any history."""

import json
import random

import pytest

from selfspec.server.protocols import extras
from selfspec.server.protocols.chat import ChatBody
from selfspec.server.protocols.messages import MessagesBody
from selfspec.server.protocols.responses import ResponsesBody
from selfspec.server.validation import read_body
from tests.server import test_responses
from tests.server.running import HELLO, expected
from tests.server.test_schemas_and_tools import tagged

ASKED = {
    "chat/completions": ({"messages": HELLO}, "max_tokens"),
    "completions": ({"prompt": "<s>u:Hello</s><s>a:"}, "max_tokens"),
    "responses": ({"input": "Hello"}, "max_output_tokens"),
    "messages": ({"messages": HELLO}, "max_tokens"),
}
HARMLESS = {
    "keep_alive": "5m",
    "cache_prompt": True,
    "truncation": "auto",
    "verbosity": "low",
    "prompt_cache_options": {"ttl": "30m"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "provider": {"sort": "price"},
    "metadata": {"run": 3},
}
OWN_HARMLESS = {
    "chat/completions": {"options": {"num_ctx": 8192}, "reasoning": {"exclude": True, "effort": "high"}},
    "completions": {"stream_options": {"include_obfuscation": True}},
    "responses": {"text": {"verbosity": "low"}, "include": ["web_search_call.action.sources"]},
    "messages": {"thinking": {"type": "enabled", "display": "omitted"}, "output_config": {"task_budget": {}}},
}
NOTE = "left out: this model reads only text]"


def post(served, path, **fields):
    status, reply = served.raw(f"/v1/{path}", json.dumps(ASKED[path][0] | fields).encode())
    assert status == 200, reply
    return reply


def turns(kind, **fields):
    """As the chat template gets them."""
    return [message.for_template() for message in read_body(kind, json.dumps(fields).encode()).as_body().messages]


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "tide", "arguments": arguments}}]}


@pytest.mark.parametrize("path", ASKED)
def test_a_field_that_cannot_make_the_answer_wrong_is_accepted(served, stock, path):
    reply = post(served, path, **extras.NEUTRAL | HARMLESS | OWN_HARMLESS[path] | {ASKED[path][1]: 24})
    assert json.dumps(expected(stock)) in json.dumps(reply)


@pytest.mark.parametrize("path", ASKED)
@pytest.mark.parametrize("length", [32_000, -1])
def test_a_length_beyond_the_context_is_the_rest_of_it(served, path, length):
    text = "a" * 480
    fields = {name: [{"role": "user", "content": text}] if name == "messages" else text for name in ASKED[path][0]}
    usage = post(served, path, **fields, **{ASKED[path][1]: length}, ignore_eos=True)["usage"]
    assert (usage.get("total_tokens") or usage["input_tokens"] + usage["output_tokens"]) == 512


def test_openrouters_reasoning_is_an_effort_and_a_budget():
    for reasoning, wanted in [
        ({"effort": "low"}, ("low", None)),
        ({"enabled": False}, ("none", None)),
        ({"enabled": True, "max_tokens": 9}, ("medium", 9)),
    ]:
        body = read_body(ChatBody, json.dumps({"messages": HELLO, "reasoning": reasoning}).encode())
        assert (body.reasoning_effort, body.thinking_token_budget) == wanted


@pytest.mark.parametrize("arguments", ['{"port": "Bre', "[1]", "null", '"Brest"', '{"a": NaN}', "[" * 300, [1], 7])
def test_arguments_that_are_no_object_are_kept_in_one(arguments):
    item = {"type": "function_call", "call_id": "1", "name": "tide", "arguments": arguments}
    block = {"type": "tool_use", "id": "1", "name": "tide", "input": arguments}
    for _, call, _ in (
        turns(ChatBody, messages=[*HELLO, called(arguments), *HELLO]),
        turns(ResponsesBody, input=[*HELLO, item, *HELLO]),
        turns(MessagesBody, messages=[*HELLO, {"role": "assistant", "content": [block]}, *HELLO]),
    ):
        assert call["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"arguments": arguments}}


def test_a_chat_goes_on_after_a_broken_call_and_large_images(roomy):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (3 << 20)}}
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Cut \ud83c"}, image]}
    attached = {"role": "user", "content": [image]}
    with roomy.saying("") as prompts:
        post(roomy, "chat/completions", messages=[*HELLO, called("{oops"), result, attached])
    assert "{oops" in prompts[0]
    assert f"Cut \ufffd\n[image_url {NOTE}" in prompts[0]
    assert prompts[0].count(NOTE) == 2


def test_only_half_a_character_is_replaced():
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(generator.choices(["\\", "ud83c", "\ud83c", "\udf0a", "🌊", '"', "é"], k=6))
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert turns(ChatBody, messages=[{"role": "user", "content": text}])[0]["content"] == whole


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ({"content": "A", "reasoning": "Hm", "reasoning_details": [{}]}, {"content": "A", "reasoning_content": "Hm"}),
        ({"content": "A", "audio": {"id": "1"}, "provider_specific_fields": {"a": 1}}, {"content": "A"}),
        ({"content": None, "refusal": "No"}, {"content": "No"}),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, {"content": "No"}),
        ({"role": "tool", "content": None}, {"content": ""}),
        ({"role": "tool", "content": {"height": 7}}, {"content": '{"height": 7}'}),
        ({"role": "function", "name": "tide", "content": "7"}, {"role": "tool", "name": "tide", "content": "7"}),
        (
            {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]},
            {"content": f"[input_audio {NOTE}"},
        ),
    ],
)
def test_an_earlier_message_in_any_providers_form(message, wanted):
    message = {"role": "assistant"} | message
    assert turns(ChatBody, messages=[*HELLO, message, *HELLO])[1] == {"role": message["role"]} | wanted


def test_an_earlier_call_in_any_providers_form():
    function = {"name": "patch", "arguments": {"input": "+a"}}
    for fields in (
        {"function_call": function},
        {"tool_calls": [{"type": "custom", "custom": {"name": "patch", "input": "+a"}}]},
        {"tool_calls": [{"index": 0, "function": function, "extra_content": {"google": {}}}]},
    ):
        message = turns(ChatBody, messages=[*HELLO, {"role": "assistant"} | fields, *HELLO])[1]
        assert message["tool_calls"] == [{"type": "function", "function": function}]


def test_anthropics_blocks_keep_their_text():
    said = [
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "web_search_tool_result", "content": [{"title": "Tides", "encrypted_content": "secret"}]},
        {"type": "text", "text": "See.", "citations": [{"cited_text": "secret"}]},
        {"type": "tool_use", "id": "1", "name": "read", "input": {}},
    ]
    read = [
        {"type": "image", "source": {"type": "base64", "data": "secret"}},
        {"type": "document", "source": {"type": "text", "data": "High water"}},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": read}]}
    _, answer, result = turns(MessagesBody, messages=[*HELLO, {"role": "assistant", "content": said}, result])
    assert "secret" not in str([answer, result])
    assert "Tides" in answer["content"] and answer["content"].endswith("See.")
    assert result["content"].startswith(f"[image {NOTE}") and "High water" in result["content"]


def test_openais_items_keep_their_text():
    items = [
        {"type": "web_search_call", "action": {"query": "tides"}},
        {"type": "function_call", "call_id": "1", "name": "view", "arguments": ""},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "secret"}]},
        {"type": "compaction", "encrypted_content": "secret"},
    ]
    _, answer, result, note = turns(ResponsesBody, input=[*HELLO, *items])
    assert "tides" in answer["content"]
    assert (result["content"], note["content"]) == (f"[input_image {NOTE}", '{"type": "compaction"}')


def test_namespaces_and_custom_tools_are_functions_to_the_model_alone(roomy):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+]a"}}
    goals = {
        "type": "namespace",
        "name": "goals",
        "description": "Aims.",
        "tools": [{"type": "function", "name": "get"}],
    }
    said = tagged(("goals__get", "{}")) + "\n" + tagged(("patch", '{"input": "+a\\n"}'))
    with roomy.saying(said) as prompts:
        answer = test_responses.both_ways(roomy, tools=[goals, patch, {"type": "web_search"}])
        first, second = answer.output
        results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in answer.output]
        test_responses.respond(roomy, input=[*HELLO, first, second, *results], max_output_tokens=1)
    assert (first.type, first.namespace, first.name) == ("function_call", "goals", "get")
    assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", "+a\n")
    assert "Aims." in prompts[0] and "[+]a" in prompts[0]
    assert said in prompts[-1]


@pytest.mark.parametrize(("path", "kind"), [("responses", "web_search"), ("messages", "web_search_20250305")])
def test_a_hosted_tool_is_passed_over_and_the_log_says_so(served, stock, path, kind):
    fields = ASKED[path][0] | {ASKED[path][1]: 24, "tools": [{"type": kind, "max_uses": 1}]}
    response = served.client._client.post(f"{served.root}v1/{path}", json=fields)
    assert json.dumps(expected(stock)) in response.text
    assert f" 200 passed over {kind}, " in served.logged(response)


def test_instructions_go_before_the_first_question_and_later_ones_stay_in_place():
    roles = ["user", "system", "assistant", "user", "system"]
    messages = [{"role": role, "content": str(place)} for place, role in enumerate(roles)]
    assert [turn["content"] for turn in turns(MessagesBody, messages=messages)] == list("10234")


def test_a_tool_can_be_added_on_the_way():
    first = {"name": "a", "input_schema": {}, "input_examples": [{"port": "Brest"}]}
    addition = {"type": "tool_addition", "tool": {"definition": {"name": "b", "input_schema": {}}}}
    body = MessagesBody(messages=[*HELLO, {"role": "system", "content": [addition]}], tools=[first]).as_body()
    assert [tool.function.name for tool in body.tools] == ["a", "b"]
    (shown,) = body.tools_for_template()
    assert "Brest" in shown["function"]["description"]
    assert '"name": "b"' in body.messages[0].for_template()["content"]
    item = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "b"}]}
    assert ResponsesBody(input=[item, *HELLO]).as_body().tools[0].function.name == "b"
