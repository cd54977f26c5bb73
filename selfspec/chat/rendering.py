"""Runs a chat template, in such a way that users' text stays text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import mark_control_tokens

from selfspec.chat.markup import any_of
from selfspec.errors import SelfSpecError

Message = Mapping[str, Any]
# transformers puts these two around a control token that a user has spelled, and encodes it as text.
START, _, END = mark_control_tokens("x", re.compile("x"))
# A template may print them through Python's repr, or as JSON in ASCII.
ESCAPED_MARKS = [(escape(START)[1:-1], escape(END)[1:-1]) for escape in (repr, json.dumps)]


class Refused(SelfSpecError):
    """The model cannot be shown a conversation."""


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Returns the very text that the tokens spell."""
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: entry.content for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}


@dataclass(frozen=True)
class Dialect:
    """This is the form in which a chat template wants a conversation. Most want none of this."""

    parts: bool = False  # the content as a list of parts, as for a model that also takes images
    tool_list: bool = False  # a list of tools, even an empty one
    thoughts: bool = False  # reasoning in each of the assistant's messages, even an empty one
    json_arguments: bool = False  # a call's arguments as a text, which is OpenAI's form

    def apply(self, tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message], **variables: Any) -> str:
        """Returns the text up to where the answer begins. With no template, the turns are joined."""
        if not has_template(tokenizer):
            return "\n\n".join(turn["content"] for turn in messages)
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        offered = list(tools) if tools or self.tool_list else None
        turns = list(map(self._spelled, messages))
        try:
            return tokenizer.apply_chat_template(turns, tools=offered, tokenize=False, **variables)
        except (TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # A template is a program, and can fail as one.
            ending = _unmarked(messages[-1]["content"])[:60]
            cause = f"The model's chat template refuses the conversation that ends {ending!r}: {error}"
            raise Refused(cause) from error

    def _spelled(self, message: Message) -> Message:
        turn = dict(message)
        if self.parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        if self.thoughts and turn["role"] == "assistant":
            turn.setdefault("reasoning_content", turn.get("reasoning") or turn.get("thinking") or "")
        if "reasoning_content" in turn:  # transformers itself adds its third name, `thinking`
            turn["reasoning"] = turn["reasoning_content"]
        if self.json_arguments and turn.get("tool_calls"):
            turn["tool_calls"] = list(map(_with_json_arguments, turn["tool_calls"]))
        return turn


def _with_json_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _unmarked(text: str) -> str:
    return text.replace(START, "").replace(END, "")


class Guard:
    """Marks the control tokens that users' text spells. What is written around that text stays unmarked."""

    def __init__(self, tokenizer: Any, markup: str) -> None:
        """`markup` holds whatever we may write ourselves, such as the tags of a call."""
        written = f"{tokenizer.chat_template}\0{markup}"
        listed = getattr(tokenizer, "chat_control_tokens", None) or ()
        tokens = [
            entry.content
            for entry in tokenizer.added_tokens_decoder.values()
            if entry.special or entry.content in listed or (_is_markup(entry.content) and entry.content in written)
        ]
        # With no template the text is a raw prompt, which keeps the tokens that it spells.
        self._tokens = re.compile(any_of(tokens if has_template(tokenizer) else []))

    def mark(self, value: Any) -> Any:
        """Keys are marked too, since those of a schema or of a call's arguments are users' text."""
        if isinstance(value, Mapping):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item) for item in value]
        return mark_control_tokens(value, self._tokens)

    def restore(self, text: str) -> str:
        """Returns a template's output with the marks that it has escaped."""
        for start, end in ESCAPED_MARKS:
            if start in text:
                escaped = f"{re.escape(start)}({self._tokens.pattern}){re.escape(end)}"
                text = re.sub(escaped, rf"{START}\1{END}", text)
        return text


def _is_markup(token: str) -> bool:
    """Some tokenizers add plain words and runs of whitespace, which control nothing."""
    return re.search(r"[^\w\s]", token) is not None


@dataclass(frozen=True)
class Chat:
    """A rendered conversation keeps the marks around the control tokens that its users have spelled."""

    tokenizer: Any
    marked: str

    @property
    def text(self) -> str:
        """This is to look at. Never encode it: it no longer tells users' text from the template's."""
        return _unmarked(self.marked)

    def tokens(self) -> list[int]:
        return encode_marked(self.tokenizer, self.marked, add_special_tokens=not has_template(self.tokenizer))


def encode_marked(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        message = "The prompt holds bytes that are not UTF-8. Convert it, or set the terminal to UTF-8."
        raise SelfSpecError(message) from None
    is_marked = has_template(tokenizer) and (START in text or END in text)
    try:
        encoded = tokenizer(
            text, add_special_tokens=add_special_tokens, sanitize_control_tokens=is_marked, verbose=False
        )
    except ValueError as error:
        raise Refused(f"The conversation spells a control token that cannot stay text ({error}).") from error
    return list(encoded["input_ids"])
