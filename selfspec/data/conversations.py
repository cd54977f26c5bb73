"""Text and chat messages, in their many spellings, brought to one form."""

import re

from selfspec.data.columns import Fields
from selfspec.data.rows import BadRow, SkippedRow, listing

ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_call", "function_response", "observation", "ipython"), "tool"),
}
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
    return isinstance(value, dict) and bool(Fields(value).present(ROLE_KEYS))


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def read_message(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not is_message(value):
        raise BadRow("a message has no role. Give each one 'role' and 'content', or 'from' and 'value'.")
    fields = Fields(value)
    name = clean_text(fields.first(*ROLE_KEYS), "a role")
    if name.casefold() not in _ROLES:
        raise BadRow(f"the role {listing([name])} is unknown. Use 'system', 'user' or 'assistant'.")
    if fields.first("toolcalls") or fields.first("functioncall"):
        return message("tool", "")
    if not fields.present(_CONTENT_KEYS):
        raise BadRow(f"a message has no 'content' or 'value', only {listing(value)}. Rename its text to 'content'.")
    return message(_ROLES[name.casefold()], _content(fields.first(*_CONTENT_KEYS)))


def _content(value: object) -> str:
    if not isinstance(value, list):
        return clean_text(value, "a message's content")
    parts = [Fields(part).first("text") if isinstance(part, dict) else part for part in value]
    if None in parts:
        raise SkippedRow("with images or other media")
    return "\n".join(clean_text(part, "a message's content") for part in parts)


def split_conversation(values: list[object]) -> tuple[list[dict[str, str]], str]:
    """The messages up to the last user turn, and the reply to it, which may be empty."""
    messages = [read_message(value) for value in values]
    user_turns = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
    if not user_turns:
        raise SkippedRow("with no user turn")
    asked, rest = messages[: user_turns[-1] + 1], messages[user_turns[-1] + 1 :]
    if any(turn["role"] == "tool" for turn in asked):
        raise SkippedRow("with tool calls")
    reply = rest[0]["content"] if rest and rest[0]["role"] == "assistant" else ""
    return [turn for turn in asked if turn["content"] or turn["role"] != "system"], reply
