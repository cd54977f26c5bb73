"""Text and chat messages, in their many spellings, brought to one form."""

import json
import re
from typing import Any

from selfspec.data.columns import Fields, fold, is_media
from selfspec.data.rows import MEDIA, BadRow, SkippedRow, listing
from selfspec.data.tools import read_tool_calls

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
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")  # which chat templates may show
_READ = {*ROLE_KEYS, *_CONTENT_KEYS, *map(fold, _PASSED_ON), "toolcalls", "functioncall"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def clean_text(value: object, what: str) -> str:
    """A cell as text, with plain line ends and no space around it. An absent cell is empty."""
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


def read_message(value: object) -> Message:
    if not isinstance(value, dict) or not is_message(value):
        raise BadRow("a message has no role. Give each one 'role' and 'content', or 'from' and 'value'.")
    fields = Fields(value)
    name = clean_text(fields.first(*ROLE_KEYS), "a role")
    if name.casefold() not in _ROLES:
        raise BadRow(f"the role {listing([name])} is unknown. Use 'system', 'user' or 'assistant'.")
    if any(map(is_media, fields.filled())):
        raise SkippedRow(MEDIA)
    role, content = _ROLES[name.casefold()], fields.first(*_CONTENT_KEYS)
    if role == "call":  # ShareGPT has a role for it, with the call as its text
        return message("assistant", "") | {"tool_calls": read_tool_calls(content)}
    turn = message(
        role, json.dumps(content, default=str) if isinstance(content, dict) and role == "tool" else _content(content)
    )
    if calls := fields.first("toolcalls") or fields.first("functioncall"):
        turn["tool_calls"] = read_tool_calls(calls)
    elif not fields.present(_CONTENT_KEYS):
        raise BadRow(f"a message has no 'content' or 'value', only {listing(value)}. Rename its text to 'content'.")
    return turn | {key: text for key in _PASSED_ON if isinstance(text := fields.first(fold(key)), str) and text}


def unread_fields(messages: list[Any]) -> list[str]:
    """Of messages that `read_message` has accepted."""
    return [name for value in messages for name in Fields(value).filled() if fold(name) not in _READ]


def _content(value: object) -> str:
    if not isinstance(value, list):
        return clean_text(value, "a message's content")
    parts = [Fields(part).first("text") if isinstance(part, dict) else part for part in value]
    if None in parts:
        raise SkippedRow(MEDIA)
    return "\n".join(clean_text(part, "a message's content") for part in parts)


def split_conversation(values: list[object]) -> tuple[list[Message], str]:
    """The messages up to the last user turn, and the reply to it, which may be empty."""
    messages = [read_message(value) for value in values]
    user_turns = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
    if not user_turns:
        raise SkippedRow("with no user turn")
    asked, rest = messages[: user_turns[-1] + 1], messages[user_turns[-1] + 1 :]
    reply = rest[0]["content"] if rest and rest[0]["role"] == "assistant" else ""
    return [turn for turn in asked if turn["content"] or turn["role"] != "system"], reply


def read_history(value: object) -> list[Message] | None:
    """Earlier turns, as messages or as pairs of a question and its answer. None if they have another form."""
    if not isinstance(value, list):
        return None
    if all(map(is_message, value)):
        return list(map(read_message, value))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        return None
    turns = (turn for pair in value for turn in zip(("user", "assistant"), pair, strict=True))
    return [message(role, clean_text(text, "the history")) for role, text in turns]
