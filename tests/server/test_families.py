"""Each family's replies, from a tiny model that is made to say them under a short template in that family's format."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal
from unittest import mock

import openai
import pydantic
import pytest
import torch

from selfspec.chat import families
from selfspec.chat.templates import ChatTemplate
from selfspec.model import SelfSpecModel
from selfspec.server.preparing import Preparer
from tests import tiny
from tests.server.running import calls, reasoning, running


@dataclass
class Speech:
    family: families.Family | None  # None if it must be learned
    written: str  # a call `f`, by the chat template
    call: str  # by the model, with its name and its room to fill in
    markers: str
    thought: str = "<think>\n%s\n</think>\n\n"
    calls: str = "%s"
    between: str | None = "\n"
    answer: str = "%s"

    def says(self, *rooms):
        return self.calls % (self.between or "").join(self.call % ("light", room) for room in rooms)


JSON_CALL = '{"name": "%s", "arguments": {"room": "%s"}}'
SPEECHES = {
    "Hermes": Speech(
        families.HERMES,
        "<tool_call>\n{{ f | tojson }}\n</tool_call>",
        f"<tool_call>\n{JSON_CALL}\n</tool_call>",
        "<think> </think> <tool_call> </tool_call>",
    ),
    "Qwen 3.5": Speech(
        families.QWEN_XML,
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
        "{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "<tool_call>\n<function=%s>\n<parameter=room>\n%s\n</parameter>\n</function>\n</tool_call>",
        "<think> </think> <tool_call> </tool_call>",
    ),
    "Llama 3": Speech(
        families.LLAMA,
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        JSON_CALL.replace("arguments", "parameters"),
        "<think> </think> <|python_tag|>",
        calls="<|python_tag|>%s",
        between="; ",
    ),
    "Mistral": Speech(
        families.MISTRAL,
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        '[TOOL_CALLS]%s[ARGS]{"room": "%s"}',
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        thought="[THINK]%s[/THINK]",
        between="",
    ),
    "Mistral Nemo": Speech(
        families.MISTRAL_LIST,
        "{{ '[TOOL_CALLS][' if loop.first }}{{ f | tojson }}{{ ']' if loop.last else ', ' }}",
        JSON_CALL,
        "<think> </think> [TOOL_CALLS]",
        calls="[TOOL_CALLS] [%s]",
        between=", ",
    ),
    "Granite 3": Speech(
        families.GRANITE_3, "", JSON_CALL, "<think> </think> <|tool_call|>", calls="<|tool_call|>[%s]", between=", "
    ),
    "Gemma 4": Speech(
        families.GEMMA,
        '<|tool_call>call:{{ f.name }}{ {%- for key, value in f.arguments.items() %}{{ key }}:<|"|>{{ value }}<|"|>'
        "{% endfor %}}<tool_call|>",
        '<|tool_call>call:%s{room:<|"|>%s<|"|>}<tool_call|>',
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        thought="<|channel>thought\n%s\n<channel|>",
        between="",
    ),
    "gpt-oss": Speech(
        families.HARMONY,
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
        '<|channel|>commentary to=functions.%s <|constrain|>json<|message|>{"room":"%s"}<|call|>',
        "<|channel|> <|message|> <|end|> <|start|> <|call|> <|constrain|>",
        thought="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        between=None,
        answer="<|channel|>final<|message|>%s",
    ),
    "LFM": Speech(
        families.LFM,
        "{% if loop.first %}<|tool_call_start|>[{% endif %}{{ f.name }}({% for key, value in f.arguments.items() %}"
        "{{ key }}={{ value | tojson }}{% endfor %}){{ ']<|tool_call_end|>' if loop.last else ', ' }}",
        '%s(room="%s")',
        "<think> </think> <|tool_call_start|> <|tool_call_end|>",
        calls="<|tool_call_start|>[%s]<|tool_call_end|>",
        between=", ",
    ),
    "GLM": Speech(
        None,
        "\n<tool_call>{{ f.name }}\n{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>\n"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n{% endfor %}</tool_call>",
        "<tool_call>%s\n<arg_key>room</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "typed tags in a block, with Python's lists": Speech(
        None,
        '{% if loop.first %}<calls>{% endif %}<do name="{{ f.name }}">{% for key, value in f.arguments.items() %}'
        '<with name="{{ key }}" text="{{ value is string }}">{{ value }}</with>{% endfor %}</do>'
        "{{ '</calls>' if loop.last }}",
        '<do name="%s"><with name="room" text="True">%s</with></do>',
        "<think> </think> <calls> </calls>",
        calls="<calls>%s</calls>",
        between="",
    ),
    "a numbered list of JSON": Speech(
        None,
        '{% if loop.first %}<act>[{% endif %}{"id": {{ loop.index }}, "tool": "{{ f.name }}", '
        """"with": {{ f.arguments | tojson }}}{{ ']</act>' if loop.last else ', ' }}""",
        '{"id": 1, "tool": "%s", "with": {"room": "%s"}}',
        "<think> </think> <act> </act>",
        calls="<act>[%s]</act>",
        between=", ",
    ),
    "JSON after a name": Speech(
        None,
        "<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
        '<function=%s>{"room": "%s"}</function>',
        "<think> </think>",
        between="",
    ),
}
ROOM = {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": ROOM}}]


class Place(pydantic.BaseModel):
    floor: int = pydantic.Field(ge=0, le=9)
    wing: Literal["east", "west"]


class Move(pydantic.BaseModel):
    to: Place
    steps: Literal[1, 2]
    code: str = pydantic.Field(pattern=r"^[0-9]{2}$")
    doors: list[bool] = pydantic.Field(min_length=1, max_length=2)
    is_quick: bool | None


def made(*rooms):
    return [("light", json.dumps({"room": room}, ensure_ascii=False)) for room in rooms]


def tokenizer_for(speech, are_tokens=True):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = (
        "{# " + speech.markers + " #}{% for tool in tools or [] %}{{ tool.function.name }} "
        + ((speech.family and speech.family.trigger) or "")
        + "{% endfor %}{% for message in messages %}<s>{{ message.content }}"
        + "{% for call in message.tool_calls or [] %}{% set f = call.function %}" + speech.written + "{% endfor %}</s>"
        + "{% endfor %}{% if add_generation_prompt %}<s>{% if thinks %}<think>\n{% endif %}{% endif %}"
    )  # fmt: skip
    if are_tokens:
        tokenizer.add_special_tokens({"additional_special_tokens": speech.markers.split()})
    return tokenizer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("wide"), vocab_size=272, num_hidden_layers=1)
    with running(SelfSpecModel.from_pretrained(folder, device="cpu")) as served:
        yield served


@contextmanager
def speaking(server, tokenizer):
    api = server.server.api
    served = replace(api.models.find("tiny"), tokenizer=tokenizer)
    with (
        mock.patch.dict(api.preparers, tiny=Preparer(api.models, served, api.context)),
        mock.patch.object(type(server), "tokenizer", tokenizer),
    ):
        yield server


@pytest.fixture(params=SPEECHES)
def speech(request):
    return SPEECHES[request.param]


@pytest.fixture
def served(server, speech):
    with speaking(server, tokenizer_for(speech)):
        yield server


def reply(served, text, **fields):
    with served.saying(text):
        choice = served.both_ways(**{"max_tokens": 300} | fields)
    return reasoning(choice), choice.message.content, calls(choice)


def test_a_family_is_known_or_learned_from_its_template(speech):
    template = ChatTemplate(tokenizer_for(speech))
    assert template.knows_calls
    assert template.family is speech.family if speech.family else template.family not in families.FAMILIES


def test_a_model_whose_calls_cannot_be_read_is_asked_for_ones_that_can(server, caplog):
    speech = Speech(families.HERMES, "<tool_call>{{ f.name }}<arg>{{ f.arguments.port }}</tool_call>", "", "")
    with speaking(server, tokenizer_for(speech)), server.saying(SPEECHES["Hermes"].says("hall")) as prompts:
        assert calls(server.both_ways(tools=TOOLS)) == made("hall")
    assert SPEECHES["Hermes"].call.partition("%s")[0] in prompts[0] and "unknown way" in caplog.text


def test_reasoning_comes_apart(served, speech):
    text = speech.thought % "Two and two." + speech.answer % "Four."
    assert reply(served, text, stop="end") == reply(served, text, tools=TOOLS) == ("Two and two.", "Four.", [])
    text = speech.thought % "So." + speech.answer % '{"a": "</x>"}'
    assert reply(served, text, response_format={"type": "json_object"}) == ("So.", '{"a": "</x>"}', [])


@pytest.mark.parametrize("are_tokens", [True, False])
def test_calls_are_read_and_forced_in_the_models_own_format(server, speech, are_tokens):
    rooms = ["hall", "}; {José"][: 1 if speech.between is None else 2]
    text = speech.thought % "Hm." + speech.says(*rooms)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    if not are_tokens:  # where they are spelled, the model writes none that only ever stands alone
        text = text.replace("<|python_tag|>", "").replace("<|call|>", "")
    with speaking(server, tokenizer_for(speech, are_tokens)):
        for fields in ({"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
            assert reply(server, text, **fields) == ("Hm.", None, made(*rooms)), fields


@pytest.mark.parametrize("fields", [{"parallel_tool_calls": False}, {"tool_choice": "required"}])
def test_a_call_that_is_only_weighed_is_not_made(served, speech, fields):
    weighed = "Maybe " + speech.says("attic").replace("<|call|>", "").replace("<|python_tag|>", "") + " No."
    assert reply(served, speech.thought % weighed + speech.says("hall"), tools=TOOLS, **fields)[1:] == (
        None,
        made("hall"),
    )


def test_a_call_that_is_cut_is_no_call(served, speech):
    text = speech.says("great hall")
    length = len(served.tokenizer.encode(text.partition(" hall")[0]))
    assert (
        reply(served, text, tools=TOOLS, max_tokens=length)[2] == reply(served, text, tools=TOOLS, stop=" h")[2] == []
    )


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_random_model_keeps_to_a_strict_schema(served, speech, choice):
    """It is steered up to its arguments, and from then on only towards an end."""
    begun = served.tokenizer.encode((speech.calls % speech.call % ("Move", "")).partition("room")[0].rstrip('"'))
    wanted = torch.eye(272)[begun] * 1000
    with served.steered(lambda step, scores: scores + (wanted[step] if step < len(begun) else 0)):
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "temperature": 1.5, "seed": 1}
        fields["logit_bias"] = {served.tokenizer.encode("]")[0]: 100, tiny.EOS: 100}
        answer = served.chat(tools=[openai.pydantic_function_tool(Move)], max_tokens=400, **fields).choices[0]
    ((name, arguments),) = calls(answer)
    assert name == "Move" and Move.model_validate_json(arguments, strict=True)


class Tree(pydantic.BaseModel):
    label: str
    twigs: list["Tree"] = []


@pytest.mark.parametrize("speech", [SPEECHES["Qwen 3.5"], SPEECHES["Gemma 4"]])
def test_schemas_that_are_empty_loose_or_hold_themselves(served, speech):
    functions = [{"name": "rest"}, {"name": "grow", "parameters": Tree.model_json_schema(), "strict": True}]
    tools = [*TOOLS, *({"type": "function", "function": function} for function in functions)]
    if speech.family is families.GEMMA:
        leaf = '{label:<|"|><|"|>}'
        texts = [
            "<|tool_call>call:rest{}<tool_call|>",
            f"<|tool_call>call:grow{{twigs:[{leaf}],{leaf[1:]}<tool_call|>",
        ]
    else:
        values = '<parameter=twigs>\n[{"label": ""}]\n</parameter>\n<parameter=label>\n\n</parameter>\n'
        texts = [f"<tool_call>\n<function={call}</function>\n</tool_call>" for call in ("rest>\n", f"grow>\n{values}")]
    wanted = [("rest", "{}"), ("grow", '{"twigs": [{"label": ""}], "label": ""}'), *made("hall")]
    for choice in ("auto", "required"):
        assert reply(served, "".join([*texts, speech.says("hall")]), tools=tools, tool_choice=choice)[2] == wanted


@pytest.mark.parametrize("speech", [SPEECHES["Qwen 3.5"]])
def test_xml_values_get_their_types_through_references(served):
    schema = Move.model_json_schema()
    schema["$defs"]["Count"], schema["properties"]["b"] = {"type": "integer"}, {"allOf": [{"$ref": "#/$defs/Count"}]}
    values = {"to": {"floor": 3}, "b": 2, "steps": 1, "code": "07", "is_quick": None, "note": "  a\n"}
    body = "".join(
        f"<parameter={key}>\n{json.dumps(value) if key == 'to' else value}\n</parameter>\n"
        for key, value in values.items()
    )
    tools = [{"type": "function", "function": {"name": "move", "parameters": schema}}]
    text = f"<tool_call>\n<function=move>\n{body}</function>\n</tool_call>"
    assert reply(served, text, tools=tools)[2] == [("move", json.dumps(values))]
    assert reply(served, text, tools=tools, stop="steps>\n1")[2] == []


@pytest.mark.parametrize("speech", [SPEECHES["Hermes"]])
def test_the_template_gets_its_variables_and_may_open_the_reasoning(served, speech):
    thinks = {"extra_body": {"chat_template_kwargs": {"thinks": True}}}
    for fields in ({}, {"tools": TOOLS}):
        assert reply(served, "Two and two.\n</think>\n\nFour.", **thinks, **fields) == ("Two and two.", "Four.", [])
    text = "Hm.\n</think>\n\n" + speech.says("hall")
    assert reply(served, text, tools=TOOLS, tool_choice="required", **thinks) == ("Hm.", None, made("hall"))
    assert reply(served, "Two and two.", max_tokens=3, **thinks) == ("Two", "", [])
    assert reply(served, "Four.", messages=[{"role": "user", "content": "<think>"}]) == (None, "Four.", [])


def test_a_marker_in_a_string_or_in_prose_is_text(server):
    with speaking(server, tokenizer_for(speech := SPEECHES["Hermes"], are_tokens=False)):
        assert reply(server, speech.says("a </tool_call>"), tools=TOOLS)[2] == made("a </tool_call>")
        for text in (" Write <think> and </think>.\n", speech.says("hall")):
            assert reply(server, text) == (None, text, [])


def test_a_tokenizers_own_response_template_reads_its_replies(server):
    tokenizer = tiny.make_tokenizer()
    tokenizer.response_template = {
        "start_anchor": "a:",
        "fields": {"thinking": {"open": "(", "close": ")"}, "content": {}},
    }
    with speaking(server, tokenizer):
        assert reply(server, "(Hm.) Four.") == ("Hm.", "Four.", [])
