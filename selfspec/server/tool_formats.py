"""How a model is shown its tools, and how it writes a call. Formats are transformers' response templates."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from selfspec.chat import Message, Refused, render_chat

Template = dict[str, Any]


def _template(calls: dict[str, Any]) -> Template:
    fields = {"content": {"content": "text"}, "tool_calls": {"repeats": True, "content": "json"} | calls}
    return {"start_anchor_pattern": r"\Z", "fields": fields}  # nothing in the prompt is part of the answer


NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
TAGGED = _template({"open_pattern": r"\s*<tool_call>", "close": "</tool_call>"})  # Hermes, Qwen, SmolLM
TAGGED_XML = _template(  # Qwen3-Coder
    {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[\w.-]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": NAMED,
    }
)
LISTED = _template({"open": "[TOOL_CALLS]"})  # Mistral
BARE = _template(  # Llama 3
    {
        "open_pattern": r'\{(?:"type": "function", )?"name": "(?P<name>[\w.-]+)", "parameters":',
        "close_pattern": r"\}\s*\Z",
        "transform": NAMED,
    }
)

QUESTION, CALL = "What is the tide?", {"name": "find_tide", "arguments": {"port": "Brest"}}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOL = {"type": "function", "function": {"name": "find_tide", "description": "Finds it.", "parameters": PARAMETERS}}
INSTRUCTION = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class ToolFormat:
    is_native: bool  # whether the chat template shows tools
    template: Template | None  # None if its calls cannot be read

    @classmethod
    def of(cls, tokenizer: Any) -> "ToolFormat":
        """Has the chat template write a call, and sees which format reads it back."""
        turns: list[Message] = [{"role": "user", "content": QUESTION}]
        if "find_tide" not in _render(tokenizer, turns):
            return cls(False, TAGGED)
        if own := getattr(tokenizer, "response_template", None):
            return cls(True, own)
        call = {"id": "a" * 9, "type": "function", "function": CALL}
        turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
        answer = _render(tokenizer, turns).rpartition(QUESTION)[2]
        return cls(True, next((known for known in (TAGGED, TAGGED_XML, LISTED, BARE) if _reads(known, answer)), None))

    def render(self, tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message]) -> str:
        if self.is_native:
            return render_chat(tokenizer, messages, tools)
        return render_chat(tokenizer, _spell_out(messages, tools))


def functions_in(value: Any) -> list[Any]:
    """Of a parsed region, which holds a call or a list of them, with or without OpenAI's wrapper."""
    calls = value if isinstance(value, list) else [value]
    return [call.get("function", call) if isinstance(call, dict) else call for call in calls]


def _render(tokenizer: Any, turns: list[Message]) -> str:
    with suppress(Refused):
        return render_chat(tokenizer, turns, [TOOL])
    return ""


def _reads(template: Template, answer: str) -> bool:
    """The model's own text would end somewhere before the template's closing tokens."""
    for end in range(len(answer), 0, -1):
        with suppress(ValueError, LookupError):
            (call,) = functions_in(parse_response(answer[:end], template, prefix="")["tool_calls"][0])
            if isinstance(call, dict) and CALL.items() <= call.items():
                return True
    return False


def _spell_out(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Tools, calls and results as plain text, for a chat template that would drop them."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        turn = {name: value for name, value in message.items() if name != "tool_calls"}
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if message["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
            if before and before["role"] == "tool":  # some templates need roles to alternate
                turn["content"] = f"{turns.pop()['content']}\n{turn['content']}"
        turns.append(turn)
    if tools:
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        instruction = INSTRUCTION.format("\n".join(map(_json, tools)))
        turns.insert(0, {"role": "system", "content": "\n\n".join([*system, instruction])})
    return list(turns)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
