import json
from typing import Literal
from unittest import mock

import openai
import pydantic
import pytest

from selfspec.model import SelfSpecModel
from tests import tiny
from tests.server.running import HELLO, calls, running, wait_until


class Port(pydantic.BaseModel):
    name: Literal["Brest", "Cádiz"]


class Tide(pydantic.BaseModel):
    port: Port
    is_high: bool


def tool(name, **fields):
    parameters = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [tool("tide"), tool("wind")]
TIDE, WIND = ("tide", '{"port": "a \\"}\\" 🌊"}'), ("wind", '{"port": "Brest"}')


def spelled(call):
    return f'{{"name": "{call[0]}", "arguments": {call[1]}}}'


def tagged(call):
    return f"<tool_call>\n{spelled(call)}\n</tool_call>"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With room for tools in the prompt."""
    folder = tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1024, num_hidden_layers=2)
    with running(SelfSpecModel.from_pretrained(folder, device="cpu")) as server:
        yield server


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_random_model_keeps_to_a_schema(served, temperature):
    answer = served.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Tide, temperature=temperature, seed=1
    )
    assert isinstance(answer.choices[0].message.parsed, Tide)
    assert answer.choices[0].finish_reason == "stop"
    assert served.text(messages=[*HELLO, answer.choices[0].message, *HELLO])


def test_speculation_stays_on_under_a_schema(served, caplog):
    schema = {"type": "array", "items": {"const": "ebb and flow"}, "minItems": 8, "maxItems": 8}
    wanted = {"type": "json_schema", "json_schema": {"name": "tides", "schema": schema}}
    assert json.loads(served.text(response_format=wanted, max_tokens=200)) == ["ebb and flow"] * 8
    wait_until(lambda: "129 out" in served.log[-1])
    assert int(served.log[-1].split("out, ")[1].split()[0]) > 40
    assert "cannot serve" not in caplog.text


def test_json_mode_lets_an_object_through_and_nothing_else(served):
    with served.saying(text := '{"a": [1, "🌊"]}'):
        assert served.both_ways(response_format={"type": "json_object"}).message.content == text
    with served.saying("Sure"):
        assert served.text(response_format={"type": "json_object"}).startswith("{")


def test_an_escaped_letter_stays_that_letter(served):
    with served.saying(text := json.dumps({"name": "José 🌊"})):
        assert served.text(response_format={"type": "json_object"}, max_tokens=60) == text


def test_a_pattern_does_not_trap_an_escape_in_a_control_character(served):
    schema = {"type": "string", "pattern": "^.{1,9}$"}
    with served.saying('"Jos\\u0002"'):
        assert "\\u" not in served.text(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


@pytest.mark.parametrize("setting", [{"min_new_tokens": 30}, {"min_length": 90}, {"suppress_tokens": [tiny.EOS]}])
def test_the_generation_config_does_not_keep_json_from_ending(served, setting):
    config = served.server.worker.models.model.generation_config
    with mock.patch.multiple(config, **setting), served.saying('{"a": 1}'):
        choice = served.both_ways(response_format={"type": "json_object"})
    assert (choice.message.content, choice.finish_reason) == ('{"a": 1}', "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Tide"}}])
def test_a_random_model_makes_a_forced_call(served, choice):
    answer = served.both_ways(
        tools=[openai.pydantic_function_tool(Tide)], tool_choice=choice, parallel_tool_calls=False
    )
    ((name, arguments),) = calls(answer)
    assert (name, answer.finish_reason, answer.message.content) == ("Tide", "tool_calls", None)
    assert Tide.model_validate_json(arguments)


def test_several_forced_calls(served):
    with served.saying(f"{tagged(TIDE)}\n{tagged(WIND)}"):
        assert calls(served.both_ways(tools=TOOLS, tool_choice="required", max_tokens=170)) == [TIDE, WIND]


@pytest.mark.parametrize(("parallel", "made"), [(True, [WIND, WIND]), (False, [WIND])])
def test_the_model_chooses_to_call(served, parallel, made):
    with served.saying(f"Wait.\n{tagged(WIND)}\n{tagged(WIND)}"):
        answer = served.both_ways(tools=TOOLS[1:], parallel_tool_calls=parallel, max_tokens=170)
    assert (answer.message.content, calls(answer), answer.finish_reason) == ("Wait.", made, "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "No <tool> is needed.",
        tagged(("rain", "{}")),
        "So: " + tagged(("wind", "{oops")) + " Done.",
        tagged(WIND)[:30],
    ],
)
def test_what_is_no_sound_call_comes_back_as_content(served, text):
    with served.saying(text):
        answer = served.both_ways(tools=[tool("wind")], max_tokens=100)
    assert (answer.message.content, calls(answer), answer.finish_reason) == (text, [], "stop")


def test_a_template_that_knows_no_tools_still_shows_calls_and_results(served):
    with served.saying(tagged(WIND)) as prompts:
        message = served.chat(tools=TOOLS[1:], max_tokens=100).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Force 7"}
        served.chat(messages=[*HELLO, message, result], tools=TOOLS[1:], tool_choice="none")
    assert json.dumps(TOOLS[1]) in prompts[0]
    assert prompts[1].endswith(f"a:{tagged(WIND)}</s><s>u:<tool_response>\nForce 7\n</tool_response></s><s>a:")


def test_beside_a_schema_the_model_may_call_or_answer(served):
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": Port.model_json_schema()}}
    with served.saying(tagged(WIND)) as prompts:
        assert calls(served.both_ways(tools=TOOLS[1:], response_format=wanted)) == [WIND]
    assert json.dumps(Port.model_json_schema(), ensure_ascii=False) in prompts[0]
    with served.saying('{"name": "Oslo"}'):
        assert Port.model_validate_json(served.both_ways(tools=TOOLS[1:], response_format=wanted).message.content)


def test_a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool(served):
    ports = {"type": "array", "items": {"oneOf": [{"type": "string"}, {"minLength": 1}]}, "uniqueItems": True}
    loose = tool("wind", parameters={"type": "object", "properties": {"ports": ports}})
    with served.saying(tagged(call := ("wind", '{"ports": ["a"]}'))):
        assert calls(served.both_ways(tools=[loose], tool_choice="required")) == [call]
    loose["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        served.chat(tools=[loose], tool_choice="required")
