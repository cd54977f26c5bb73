"""Rewrites a conversation so that a chat template loses none of it.

Each step leaves earlier turns as they were when a conversation grows, so that the prefix cache still serves it.
"""

import hashlib
import re
from collections.abc import Sequence
from itertools import takewhile

from selfspec.chat.families import Family, as_json
from selfspec.chat.probes import Habits, turn
from selfspec.chat.rendering import Message

INSTRUCTION = "You can call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, write:\n{call}"
EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}
RESULT = "<tool_response>\n{}\n</tool_response>"
SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")

Turns = list[Message]


def fit(messages: Sequence[Message], tools: Sequence[Message], habits: Habits, family: Family) -> tuple[Turns, Turns]:
    """Returns the messages and the tools to give to the template."""
    turns = list(messages)
    if not habits.shows_calls:
        turns = [_with_calls_in_content(message, family) for message in turns]
    if not habits.shows_two_calls:
        turns = _one_call_a_turn(turns)
    if not habits.takes_thoughts_with_words:
        turns = list(map(_without_thoughts_beside_words, turns))
    if habits.needs_short_ids:
        turns = list(map(_with_short_ids, turns))
    turns = _place_results(turns, habits)
    if tools and not habits.shows_tools:
        instruction = INSTRUCTION.format(tools="\n".join(map(as_json, tools)), call=family.write([EXAMPLE]))
        turns = with_instruction(turns, instruction)
        tools = []
    turns = _place_system(turns, habits)
    return _alternating(turns, habits), list(tools)


def with_instruction(messages: Sequence[Message], instruction: str) -> Turns:
    """Returns the conversation with one more paragraph in its first system message."""
    first, *rest = messages
    if first["role"] == "system":
        return [_joined(first, turn("system", instruction)), *rest]
    return [turn("system", instruction), first, *rest]


def _joined(first: Message, second: Message, separator: str = "\n\n") -> Message:
    content = separator.join(filter(None, [first["content"], second["content"]]))
    return {**second, **first, "content": content}


def _with_calls_in_content(message: Message, family: Family) -> Message:
    if not message.get("tool_calls"):
        return message
    written = family.write([call["function"] for call in message["tool_calls"]])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return _joined(rest, turn("assistant", written), "\n")


def _one_call_a_turn(messages: Turns) -> Turns:
    """Each call becomes a message of its own, followed by its result."""
    turns: Turns = []
    rest = list(messages)
    while rest:
        message = rest.pop(0)
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            turns.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.pop(0))
        order = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            words = turn("assistant", "") if place else message
            turns.append({**words, "tool_calls": [call]})
            turns += results[place : place + 1]
        turns += results[len(calls) :]
    return turns


def _without_thoughts_beside_words(message: Message) -> Message:
    if not (message.get("tool_calls") and message["content"]):
        return message
    return {
        name: value for name, value in message.items() if name not in ("reasoning_content", "reasoning", "thinking")
    }


def _with_short_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id") or "")}
    if not message.get("tool_calls"):
        return message
    calls = [{**call, "id": _short_id(call.get("id") or "")} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _short_id(code: str) -> str:
    return code if SHORT_ID.fullmatch(code) else hashlib.sha256(code.encode()).hexdigest()[:9]


def _place_results(messages: Turns, habits: Habits) -> Turns:
    """A result becomes the user's words where the template has no role for it, or where its call is gone."""
    turns: Turns = []
    awaits_results = False
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if not is_result:
            awaits_results = bool(message.get("tool_calls")) or not habits.shows_calls
        elif not (habits.shows_results and awaits_results):
            message = turn("user", RESULT.format(message["content"]))
            if follows_result:
                message = _joined(turns.pop(), message, "\n")
        turns.append(message)
        follows_result = is_result
    return turns


def _place_system(messages: Turns, habits: Habits) -> Turns:
    """A system message that the template would drop, refuse or move stays in its place, as the user's words."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if not habits.shows_system:
        return _as_users_words(messages)
    if leading and not habits.shows_two_systems:
        leading = [{**leading[0], "content": "\n\n".join(message["content"] for message in leading)}]
    return leading + (rest if habits.shows_late_system else _as_users_words(rest))


def _as_users_words(messages: Turns) -> Turns:
    """A system message joins the user's message or the result before it, or else the user's message after it."""
    turns: Turns = []
    is_open = False  # whether the last turn holds system messages alone
    for message in messages:
        if message["role"] == "system" and turns and turns[-1]["role"] != "assistant":
            turns[-1] = _joined(turns[-1], turn("user", message["content"]))
        elif message["role"] == "system":
            turns.append(turn("user", message["content"]))
            is_open = True
        elif message["role"] == "user" and is_open:
            turns[-1] = _joined(turns[-1], message)
            is_open = False
        else:
            turns.append(message)
            is_open = False
    return turns


def _alternating(messages: Turns, habits: Habits) -> Turns:
    """Joins a message to the one before it, where the template does not let it follow that."""
    turns: Turns = []
    for message in messages:
        if turns and not _may_follow(turns[-1], message, habits):
            message = _joined(turns.pop(), message)
        turns.append(message)
    return turns


def _may_follow(before: Message, message: Message, habits: Habits) -> bool:
    if before["role"] == "tool":
        return message["role"] != "user" or habits.shows_user_after_result
    is_repeat = before["role"] == message["role"] and not before.get("tool_calls")
    return habits.shows_role_twice or not is_repeat
