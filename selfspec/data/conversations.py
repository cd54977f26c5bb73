"""Brings text, chat messages and tools, in their many spellings, to the one form that chat templates take."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from selfspec.data.rows import MEDIA, BadRow, Fields, SkippedRow, fold, is_media, listing, parse_cell

Message = dict[str, Any]
ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
    "function_call": "call",
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")  # which chat templates may show
_READ = {*ROLE_KEYS, *_CONTENT_KEYS, *map(fold, _PASSED_ON), "toolcalls", "functioncall"}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class RowOrigin:
    """This is the row from which a prompt came."""

    file: str | None = None  # within a folder
    line: int = 0
    fields: dict[str, object] = field(default_factory=dict)  # all that the prompt does not hold


@dataclass(frozen=True)
class Prompt:
    """A prompt is a conversation that ends with the user turn to be answered."""

    messages: tuple[dict[str, Any], ...]
    answer: str | None = None
    category: str | None = None
    tools: tuple[dict[str, Any], ...] = ()  # for the chat template
    beside_answer: dict[str, Any] = field(default_factory=dict)  # the reply's reasoning and calls
    origin: RowOrigin = field(default=RowOrigin(), compare=False)


def clean_text(value: object, what: str) -> str:
    """Returns a cell as text, with plain line ends and no space around it. An absent cell is empty."""
    if value is None or value != value:  # pandas writes an absent cell as NaN
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{what} is a {type(value).__name__}, not text. Mend the row, or pick another --column.")
    text = str(value)
    if _SURROGATE.search(text):
        raise BadRow(f"{what} holds half of a Unicode character (a lone surrogate). Remove it.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip("\ufeff\0").strip()


def is_message(value: object) -> bool:
    return (
        isinstance(value, dict)
        and all(isinstance(key, str) for key in value)
        and bool(Fields(value).present(ROLE_KEYS))
    )


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


NO_REPLY = message("assistant", "")


def read_message(value: object) -> Message:
    if not isinstance(value, dict) or not is_message(value):
        raise BadRow("a message has no role. Give each one 'role' and 'content', or 'from' and 'value'.")
    fields = Fields(value)
    name = clean_text(fields.first(*ROLE_KEYS), "a role")
    if name.casefold() not in _ROLES:
        raise BadRow(f"the role {listing([name])} is unknown. Use 'system', 'user' or 'assistant'.")
    if any(map(is_media, fields.filled())):
        raise SkippedRow(MEDIA)
    role = _ROLES[name.casefold()]
    content = fields.first(*_CONTENT_KEYS)
    if role == "call":  # ShareGPT has a role for it, with the call as its text
        return message("assistant", "") | {"tool_calls": read_tool_calls(content)}
    is_tool_result = role == "tool" and isinstance(content, dict)
    turn = message(role, json.dumps(content, default=str) if is_tool_result else _content(content))
    calls = fields.first("toolcalls") or fields.first("functioncall")
    if calls:
        turn["tool_calls"] = read_tool_calls(calls)
    elif not fields.present(_CONTENT_KEYS):
        raise BadRow(f"a message has no 'content' or 'value', only {listing(value)}. Rename its text to 'content'.")
    for key in _PASSED_ON:
        text = fields.first(fold(key))
        if text and isinstance(text, str):
            turn[key] = text
    return turn


def unread_fields(messages: list[Any]) -> list[str]:
    """The messages are ones that `read_message` has accepted."""
    return [name for value in messages for name in Fields(value).filled() if fold(name) not in _READ]


def _content(value: object) -> str:
    if not isinstance(value, list):
        return clean_text(value, "a message's content")
    parts = [Fields(part).first("text") if isinstance(part, dict) else part for part in value]
    if None in parts:
        raise SkippedRow(MEDIA)
    return "\n".join(clean_text(part, "a message's content") for part in parts)


def split_conversation(values: list[object]) -> tuple[list[Message], Message]:
    """Returns the messages up to the last user turn, and the reply to it, which may be empty."""
    messages = [read_message(value) for value in values]
    user_turns = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
    if not user_turns:
        raise SkippedRow("with no user turn")
    asked = messages[: user_turns[-1] + 1]
    rest = messages[user_turns[-1] + 1 :]
    reply = rest[0] if rest and rest[0]["role"] == "assistant" else NO_REPLY
    return [turn for turn in asked if turn["content"] or turn["role"] != "system"], reply


def read_history(value: object) -> list[Message] | None:
    """Reads earlier turns, as messages or as pairs of a question and its answer. Any other form gives None."""
    if not isinstance(value, list):
        return None
    if all(map(is_message, value)):
        return list(map(read_message, value))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        return None
    turns = (turn for pair in value for turn in zip(("user", "assistant"), pair, strict=True))
    return [message(role, clean_text(text, "the history")) for role, text in turns]


def read_tools(value: object) -> list[dict[str, Any]]:
    functions = (
        tool if "type" in tool else {"type": "function", "function": tool} for tool in _objects(value, "tools")
    )
    return list(functions)


def read_tool_calls(value: object) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(value, "tool calls"):
        function, *_ = _objects(call.get("function") or call, "tool calls")
        rest = call if "function" in call else {}
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):  # OpenAI's form; templates expect an object
            arguments, *_ = _objects(arguments, "tool calls") or [{}]
        calls.append(rest | {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}})
    return calls


def _objects(value: object, what: str) -> list[dict[str, Any]]:
    try:
        value = parse_cell(value) if isinstance(value, str) else value
        items: list[Any] = [value]
        if isinstance(value, list):
            items = [parse_cell(item) if isinstance(item, str) else item for item in value]
        if all(isinstance(item, dict) for item in items):
            json.dumps(items, ensure_ascii=False).encode()
            return list(map(_without_nulls, items))
    except (TypeError, ValueError):
        pass
    raise SkippedRow(f"with {what} that are not JSON objects")


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
