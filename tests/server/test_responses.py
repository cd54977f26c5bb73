import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.running import HELLO, expected
from tests.server.test_schemas_and_tools import TIDE, TOOLS, WIND, Tide, tagged

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(served, **fields):
    return served.client.responses.create(**{"model": "tiny", "input": "Hello", "max_output_tokens": 300} | fields)


def summary(response):
    return [gist(item) for item in response.output], response.status, response.usage


def gist(item):
    if item.type == "custom_tool_call":
        return item.name, item.input
    return (item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)


def both_ways(served, **fields):
    """After checking the reply and every event against the library's own types, which it does not do itself."""
    whole, events, texts = respond(served, **fields), list(respond(served, **fields, stream=True)), {}
    Response.model_validate(whole.to_dict())
    for number, event in enumerate(events):
        assert EVENT.validate_python(event.to_dict()).sequence_number == number
        if event.type.endswith(".delta"):
            texts[event.output_index] = texts.get(event.output_index, "") + event.delta
    assert [event.item for event in events if event.type.endswith("item.done")] == events[-1].response.output
    assert summary(events[-1].response) == summary(whole)
    assert list(texts.values()) == [text for _, text in summary(whole)[0] if text]
    return whole


def test_a_response_is_stocks(served, stock):
    answer = both_ways(served, instructions="Be brief.", max_output_tokens=24, store=True, metadata={"a": "b"})
    assert answer.output_text == expected(stock, [{"role": "system", "content": "Be brief."}, *HELLO])
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (answer.usage.output_tokens, answer.metadata) == (24, {"a": "b"})


def test_an_empty_answer_is_an_empty_message(served):
    with served.saying(""):
        assert summary(both_ways(served))[:2] == ([("message", "")], "completed")


def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(roomy):
    with roomy.saying(f"<think>Hm.</think>Wait.{tagged(TIDE)}{tagged(WIND)}") as prompts:
        answer = both_ways(roomy, tools=FLAT_TOOLS, reasoning={"effort": "low", "summary": "auto"})
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": call.name}
            for call in answer.output[2:]
        ]
        respond(roomy, input=[*HELLO, *answer.output, *results], max_output_tokens=1)
    assert summary(answer)[0] == [("reasoning", "Hm."), ("message", "Wait."), TIDE, WIND]
    assert answer.usage.output_tokens_details.reasoning_tokens == len("Hm.</think")
    turn = f"<s>a:<think>Hm.</think>Wait.\n{tagged(TIDE)}\n{tagged(WIND)}</s>"
    assert f"{turn}<s>u:<tool_response>\ntide\n</tool_response>\n<tool_response>\nwind\n" in prompts[-1]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_the_librarys_helpers_parse_a_typed_result_and_a_forced_call(roomy):
    with roomy.client.responses.stream(
        model="tiny", input="Hello", text_format=Tide, reasoning={"effort": "none"}
    ) as stream:
        answer = stream.get_final_response()
    assert isinstance(answer.output_parsed, Tide)
    tools, choice = [openai.pydantic_function_tool(Tide)], {"type": "function", "name": "Tide"}
    call = roomy.client.responses.parse(
        model="tiny",
        input=[*HELLO, *answer.output, *HELLO],
        tools=tools,
        tool_choice=choice,
        reasoning={"effort": "none"},
    ).output[-1]
    assert isinstance(call.parsed_arguments, Tide)


@pytest.mark.parametrize(
    ("param", "words", "fields"),
    [
        ("previous_response_id", "stores no responses", {"previous_response_id": "resp_1"}),
        ("input", "store to false", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input", "prompt is too long", {"input": "a" * 600}),
        ("input", "at most 4096", {"input": HELLO * 4097}),
        (
            "input",
            "process input_image",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        ),
        ("input", "'compaction_trigger' is not", {"input": [*HELLO, {"type": "compaction_trigger"}]}),
        ("include", "no logprobs", {"include": ["message.output_text.logprobs"]}),
        ("tools[0]", "'local_shell' is not supported", {"tools": [{"type": "local_shell"}]}),
        ("text.format", "cannot be enforced", {"text": {"format": {"type": "json_schema", "schema": {"type": "a"}}}}),
        ("background", "set it to false", {"background": True}),
        ("tool_choice", '"required"', {"tool_choice": {"type": "mcp"}}),
    ],
)
def test_a_refusal_names_the_protocols_own_field(served, param, words, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(served, **fields)
    assert caught.value.param == param
    assert words in caught.value.body["message"]


def test_a_failure_in_a_stream_is_raised(served):
    with served.steered(lambda step, scores: scores if step < 5 else {}["a"]):
        with pytest.raises(openai.APIError, match="KeyError"):
            list(respond(served, stream=True))
        with served.client.responses.with_streaming_response.create(model="tiny", input="a", stream=True) as raw:
            events = [json.loads(line[5:]) for line in raw.iter_lines() if line.startswith("data:")]
    assert [EVENT.validate_python(event).type for event in events[-2:]] == ["error", "response.failed"]
