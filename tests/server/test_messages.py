import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests import tiny
from tests.server.running import HELLO, expected
from tests.server.test_schemas_and_tools import TOOLS, WIND, Tide, tagged

TOOL = {"name": "wind", "input_schema": TOOLS[1]["function"]["parameters"], "cache_control": {"type": "ephemeral"}}
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
ASKED = {"model": "tiny", "messages": HELLO, "max_tokens": 300}


def summary(message):
    blocks = [
        block.model_dump(include={"text", "thinking", "signature", "name", "input"}) for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.to_dict()


def both_ways(served, **fields):
    """After checking the reply and every event against the library's own types, which it does not do itself."""
    with served.anthropic() as client:
        whole = client.messages.create(**ASKED | fields)
        Message.model_validate(whole.to_dict())
        for event in client.messages.create(**ASKED | fields, stream=True):
            EVENT.validate_python(event.to_dict())
        with client.messages.stream(**ASKED | fields) as stream:
            assert summary(stream.get_final_message()) == summary(whole)
    return whole


def test_a_message_is_stocks_and_can_be_counted(served, stock):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    answer = both_ways(served, system=system, max_tokens=24)
    assert answer.content[0].text == expected(stock, [{"role": "system", "content": "Be brief."}, *HELLO])
    assert (answer.stop_reason, answer.usage.output_tokens) == ("max_tokens", 24)
    count = served.anthropic().messages.count_tokens
    assert count(model="tiny", system=system, messages=HELLO).input_tokens == answer.usage.input_tokens
    assert count(model="tiny", messages=[{"role": "user", "content": "a" * 20_000}]).input_tokens == 20_007


def test_each_reason_to_stop(served):
    with served.saying("Ebb and flow"):
        assert summary(both_ways(served))[:3] == ([{"text": "Ebb and flow"}], "end_turn", None)
        assert summary(both_ways(served, stop_sequences=["x", " an"]))[:3] == (
            [{"text": "Ebb"}],
            "stop_sequence",
            " an",
        )
        full = both_ways(served, messages=[{"role": "user", "content": "a" * 502}], max_tokens=4096)
    assert summary(full)[:2] == ([{"text": "Ebb"}], "model_context_window_exceeded")


def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(roomy):
    with roomy.saying(f"<think>Hm.</think>Wait.{tagged(WIND)}") as prompts:
        answer = both_ways(roomy, tools=[TOOL], thinking=THINKING)
        result = {"type": "tool_result", "tool_use_id": answer.content[2].id, "content": "Down", "is_error": True}
        turns = [
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
        ]
        roomy.anthropic().messages.create(model="tiny", messages=[*HELLO, *turns], max_tokens=1)
    thinking, text, call = answer.content
    assert (thinking.thinking, text.text, call.name, call.input) == ("Hm.", "Wait.", "wind", {"port": "Brest"})
    assert (answer.stop_reason, prompts[0][-5:]) == ("tool_use", "<s>a:")
    turn = f"<s>a:<think>Hm.</think>Wait.\n{tagged(WIND)}</s><s>u:<tool_response>\nError: Down\n</tool_response></s>"
    assert prompts[-1].endswith(f"{turn}<s>u:So?</s><s>a:<think></think>")


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_a_random_model_makes_a_forced_call_and_a_typed_result(roomy):
    tools = [{"name": "Tide", "input_schema": Tide.model_json_schema()}]
    for choice in ({"type": "tool", "name": "Tide"}, {"type": "any", "disable_parallel_tool_use": True}):
        (call,) = both_ways(roomy, tools=tools, tool_choice=choice).content
        assert Tide.model_validate(call.input)
    assert isinstance(roomy.anthropic().messages.parse(**ASKED, output_format=Tide).parsed_output, Tide)


def test_the_librarys_tool_runner_does_without_stored_threads(roomy):
    @anthropic.beta_tool
    def wind(port: str) -> str:
        """The wind at a port."""
        return "Force 7"

    with roomy.saying(tagged(WIND), "Windy.") as prompts:
        answer = roomy.anthropic().beta.messages.tool_runner(**ASKED, tools=[wind]).until_done()
    assert (answer.content[0].text, len(prompts)) == ("Windy.", 2)
    assert "Hello" in prompts[1] and "Force 7" in prompts[1]


def test_a_last_message_of_the_assistant_is_continued(served):
    with served.saying(" four.") as prompts:
        answer = both_ways(served, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert (prompts[0], answer.content[0].text) == ("<s>u:Hello</s><s>a:It is", " four.")


def test_the_models_are_listed(served):
    assert "tiny" in [anthropic.types.ModelInfo(**card.to_dict()).id for card in served.anthropic().models.list()]


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        ("prompt is too long: 607 tokens > 512 maximum", {"messages": [{"role": "user", "content": "a" * 600}]}),
        ("prompt is too long: 512 tokens > 511 maximum", {"messages": [{"role": "user", "content": "a" * 505}]}),
        ("Could not process image", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        ("tools[0]: The type 'bash_20250124'", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
        ("stop_sequences", {"stop_sequences": ["a"] * 17}),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "tool"}}),
        ("container is not supported", {"container": "a"}),
    ],
)
def test_a_refusal_has_anthropics_form(served, words, fields):
    with pytest.raises(anthropic.BadRequestError) as caught:
        served.anthropic().messages.create(**ASKED | fields)
    assert words in anthropic.types.ErrorResponse(**caught.value.body).error.message


def test_a_failure_in_a_stream_is_raised(served):
    failing = served.steered(lambda step, scores: scores if step < 5 else {}[tiny.EOS])
    with failing, pytest.raises(anthropic.APIStatusError, match="KeyError"):
        list(served.anthropic().messages.create(**ASKED, stream=True))
