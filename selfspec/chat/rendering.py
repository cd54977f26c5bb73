"""From a conversation to tokens, for chat models and base models alike, and from an answer's tokens back to text."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import mark_control_tokens

from selfspec.errors import SelfSpecError

logger = logging.getLogger(__name__)


Message = Mapping[str, Any]
INCOMPLETE = "prompts have tools or turns that the model's chat template does not show"
SYSTEM_ROLES = ("system", "developer")
BROKEN = "\ufffd"  # what the first bytes of a character decode to


class Refused(SelfSpecError):
    """The chat template cannot show a conversation."""


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


@dataclass(frozen=True)
class Chat:
    """A conversation, in a form that the model's template takes."""

    tokenizer: Any
    messages: Sequence[Message]
    tools: Sequence[Message]
    variables: Message  # the template's own, such as `enable_thinking`
    text: str  # It ends where the answer begins. Never encode it: it no longer tells users' text from the template's.

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        variables: Message | None = None,
    ) -> "Chat":
        """System messages are joined where the template takes just one. With no template, the turns are continued."""
        variables = variables or {}
        if not has_template(tokenizer):
            return cls(tokenizer, messages, tools, variables, "\n\n".join(turn["content"] for turn in messages))

        def rendered(turns: Sequence[Message]) -> "Chat":
            with _refusing(messages):
                return cls(tokenizer, turns, tools, variables, _apply(tokenizer, turns, tools, variables, False))

        system = [turn for turn in messages if turn["role"] in SYSTEM_ROLES]
        others = [turn for turn in messages if turn["role"] not in SYSTEM_ROLES]
        if not system:
            return rendered(messages)
        joined = {"role": "system", "content": "\n\n".join(turn["content"] for turn in system)}
        try:
            if shows_all((chat := rendered(messages)).text, [{**t, "content": t["content"].strip()} for t in system]):
                return chat
        except Refused:
            pass
        try:
            return rendered([joined, *others])
        except Refused:
            if not others or others[0]["role"] != "user":
                raise
        # Some templates have no system role.
        return rendered([{**others[0], "content": f"{joined['content']}\n\n{others[0]['content']}"}, *others[1:]])

    def tokens(self) -> list[int]:
        """A control token that a message or a tool spells stays text. With no template, the text is a raw prompt."""
        try:
            self.text.encode()
        except UnicodeEncodeError:
            raise SelfSpecError(
                "The prompt holds bytes that are not UTF-8. Convert it, or set the terminal to UTF-8."
            ) from None
        if not has_template(self.tokenizer):
            return list(self.tokenizer.encode(self.text, verbose=False))
        added = sorted(filter(str.strip, self.tokenizer.added_tokens_encoder), key=len, reverse=True)
        pattern = re.compile("|".join(re.escape(token) for token in added if token in self.text) or "(?!)")
        messages, tools, variables = _mark_keys([self.messages, self.tools, self.variables], pattern)
        with _refusing(self.messages):
            return list(_apply(self.tokenizer, messages, tools, variables, True))


def encode_chat(tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message] = ()) -> list[int]:
    return Chat.of(tokenizer, messages, tools).tokens()


def render_chat(tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message] = ()) -> str:
    """To look at. Tokens come from `encode_chat`."""
    return Chat.of(tokenizer, messages, tools).text


def _apply(
    tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message], variables: Message, tokenize: bool
) -> Any:
    return tokenizer.apply_chat_template(
        list(messages),
        tools=list(tools) or None,
        add_generation_prompt=not variables.get("continue_final_message"),
        tokenize=tokenize,
        sanitize_control_tokens=tokenize,
        return_dict=False,
        tokenizer_kwargs={"verbose": False},
        **variables,
    )


@contextmanager
def _refusing(messages: Sequence[Message]) -> Iterator[None]:
    try:
        yield
    except (TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refused(  # a template is a program, and can fail as one
            f"The model's chat template refuses the conversation that ends {messages[-1]['content'][:60]!r}: {error}"
        ) from error


def _mark_keys(value: Any, tokens: re.Pattern[str]) -> Any:
    """transformers guards values alone, but the keys of a schema or of a call's arguments are users' text too."""
    if isinstance(value, Mapping):
        return {mark_control_tokens(key, tokens): _mark_keys(item, tokens) for key, item in value.items()}
    return [_mark_keys(item, tokens) for item in value] if isinstance(value, list | tuple) else value


def opening_turns(system: str | None, tokenizer: Any) -> list[Message]:
    """What `--system` puts before a conversation."""
    if not system:
        return []
    opening: list[Message] = [{"role": "system", "content": system}]
    text = render_chat(tokenizer, [*opening, {"role": "user", "content": "Hi"}])
    if not shows_all(text, [{"role": "system", "content": system.strip()}]):
        logger.warning("This model's chat template does not show a system prompt.")
    return opening


def shows_all(text: str, messages: Sequence[Message], tools: Sequence[Message] = ()) -> bool:
    """Many templates pass over tools or a role without a word. An assistant's reasoning is often cut on purpose."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    parts = [str(tool.get("function", tool).get("name") or "") for tool in (*tools, *calls)]
    parts += [message["content"] for message in messages if message["role"] != "assistant"]
    return all(part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text for part in parts)


class Detokenizer:
    """Decodes only the newest tokens, so that each costs the same in an answer of any length.

    tokenizers' DecodeStream would serve only some tokenizers, and cannot give up a last incomplete character.
    """

    def __init__(self, tokenizer: Any, hidden: Set[int], before: Sequence[int] = ()) -> None:
        """`before` is the text that the answer continues: a token's spacing depends on the one before it."""
        self.tokenizer, self.hidden = tokenizer, hidden
        shown = [token for token in before[-4:] if token not in hidden]  # a character has at most four bytes
        tails = (shown[-count:] for count in range(1, 5))
        self._sent = next((tail for tail in tails if not self._decode(tail).endswith(BROKEN)), [])
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        if token in self.hidden:
            return ""
        self._waiting.append(token)
        if not (text := self.rest()) or text.endswith(BROKEN):
            return ""
        self._sent, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        return self._decode(self._sent + self._waiting)[len(self._decode(self._sent)) :]

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
