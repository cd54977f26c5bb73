"""Turns a conversation into tokens, for chat models and base models alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from selfspec.errors import SelfSpecError


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """Tokens that end where the model's answer begins. A model with no template just continues the text."""
    if not has_template(tokenizer):
        return list(tokenizer.encode("\n\n".join(message["content"] for message in messages)))
    try:
        text = tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        if len(messages) > 1 and messages[0]["role"] == "system":  # some templates have no system role
            joined = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            return encode_chat(tokenizer, [joined, *messages[2:]])
        raise SelfSpecError(
            f"The model's chat template refuses the conversation that ends {messages[-1]['content'][:60]!r}: {error}"
        ) from error
    return list(tokenizer.encode(text, add_special_tokens=False))
