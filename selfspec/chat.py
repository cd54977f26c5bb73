"""Turns a conversation into tokens, for chat models and base models alike."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from selfspec.errors import SelfSpecError

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]
INCOMPLETE = "prompts have tools or turns that the model's chat template does not show"


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


class Refused(SelfSpecError):
    """The chat template cannot show a conversation."""


def encode_chat(tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message] = ()) -> list[int]:
    return encode_text(tokenizer, render_chat(tokenizer, messages, tools))


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Of what `render_chat` gave."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SelfSpecError(
            "The prompt holds bytes that are not UTF-8. Convert it, or set the terminal to UTF-8."
        ) from None
    return list(tokenizer.encode(text, add_special_tokens=not has_template(tokenizer), verbose=False))


def render_chat(tokenizer: Any, messages: Sequence[Message], tools: Sequence[Message] = ()) -> str:
    """Text that ends where the model's answer begins. A model with no template just continues the turns."""
    if not has_template(tokenizer):
        return "\n\n".join(message["content"] for message in messages)
    try:
        return tokenizer.apply_chat_template(
            list(messages), tools=list(tools) or None, tokenize=False, add_generation_prompt=True
        )
    except (TemplateError, AttributeError, LookupError, TypeError, ValueError) as error:  # a template is a program
        if len(messages) > 1 and messages[0]["role"] == "system":  # some templates have no system role
            joined = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            return render_chat(tokenizer, [joined, *messages[2:]], tools)
        raise Refused(
            f"The model's chat template refuses the conversation that ends {messages[-1]['content'][:60]!r}: {error}"
        ) from error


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
