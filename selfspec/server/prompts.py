"""Turns a request's messages or text into tokens, and finds the whole units that a later request may reuse."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from selfspec.chat.families import as_json
from selfspec.chat.fitting import with_instruction
from selfspec.chat.rendering import Message, Refused
from selfspec.chat.templates import ChatTemplate, Dropped
from selfspec.runtime.stores import shared_length
from selfspec.server.errors import ApiError
from selfspec.server.protocols.chat import ChatBody
from selfspec.server.sharing import EncodedPrompt, add_message

TYPED = "When you need no more tools, answer with JSON alone, which fits this schema: {}"
SLICE = 1 << 14  # characters that are tokenised at once, to see whether a text can fit
SLACK = 64  # tokens by which a cut could lengthen a slice


class Encoder:
    """Renders and tokenises the prompts for one served name."""

    def __init__(self, template: ChatTemplate, context: int) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        self.context = context

    def completion(self, prompt: str | list[int]) -> list[int]:
        """A raw prompt keeps the special tokens that it spells."""
        if not isinstance(prompt, str):
            return prompt
        self._check_length(prompt, "prompt")
        return self.tokenizer.encode(prompt, verbose=False)

    def prediction(self, text: str) -> list[int]:
        """Tokenises as much of it as an answer could use."""
        tokens: list[int] = []
        for start in range(0, len(text), SLICE):
            if len(tokens) < self.context:
                tokens += self.tokenizer.encode(text[start : start + SLICE], add_special_tokens=False, verbose=False)
        return tokens[: self.context]

    def chat(self, body: ChatBody) -> EncodedPrompt:
        messages: list[Message] = [message.for_template() for message in body.messages]
        tools = body.tools_for_template()
        variables = self.template.variables_for(body.reasoning_effort) | body.chat_template_kwargs
        if tools and body.tool_choice == "auto" and body.response_format.type != "text":
            # A grammar leaves the model a call or JSON. One that had meant to answer in prose would call for ever.
            messages = with_instruction(messages, TYPED.format(as_json(body.response_format.schema_to_fit)))
        # The assistant's own words may be reasoning, which a template drops.
        self._check_length("".join(turn["content"].strip() for turn in messages if turn["role"] != "assistant"))
        try:
            chat = self.template.render(messages, tools, variables | _continuation(body))
            self._check_length(chat.text)
            tokens = self.template.encode(chat)
        except Dropped as error:
            index = error.index - (len(messages) - len(body.messages))
            param = f"messages[{index}]" if index >= 0 else "response_format"
            raise ApiError(f"{param}: {error}", param) from None
        except Refused as error:
            raise ApiError(str(error), "messages") from None
        opening = shared_length(self._opening(messages, tools, variables), tokens)
        digest, exchanges = _digests(messages, [tools, variables])
        return EncodedPrompt(tokens, chat.text, opening, digest, exchanges)

    def _opening(self, messages: Sequence[Message], tools: Sequence[Message], variables: Message) -> list[int]:
        """Returns the tokens that come before the user's first word, whatever that is."""
        system = list(takewhile(lambda turn: turn["role"] == "system", messages))
        with suppress(Refused):
            chats = (
                self.template.render([*system, {"role": "user", "content": word}], tools, variables) for word in "a1"
            )
            first, second = (chat.tokens() for chat in chats)
            return first[: shared_length(first, second)]
        return []

    def _check_length(self, text: str, param: str = "messages") -> None:
        """Refuses a text that is far too long, at the cost of tokenising no more than the context holds."""
        if len(text) <= max(SLICE, self.context // 4):
            return
        count = 0
        for start in range(0, len(text), SLICE):
            tokens = self.tokenizer.encode(text[start : start + SLICE], add_special_tokens=False, verbose=False)
            count += len(tokens) - SLACK
            if count > self.context:
                estimate = count * len(text) // min(start + SLICE, len(text))  # by which agents size a summary
                raise ApiError.too_long(param, self.context, estimate)


def _digests(messages: Sequence[Message], settings: Any) -> tuple[bytes, frozenset[bytes]]:
    """Returns the digest of the whole chat, and those up to each of the assistant's messages."""
    digest = hashlib.sha256(json.dumps(settings).encode()).digest()
    exchanges = set()
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest = add_message(digest, message["role"], message["content"], calls)
        if message["role"] == "assistant":
            exchanges.add(digest)
    return digest, frozenset(exchanges)


def _continuation(body: ChatBody) -> dict[str, bool]:
    if body.add_generation_prompt == body.continue_final_message:
        message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
        raise ApiError(message, "add_generation_prompt")
    if not body.continue_final_message:
        return {}
    if body.messages[-1].role != "assistant" or body.messages[-1].tool_calls:
        message = "continue_final_message: only an assistant's text can be continued. End with that, or with a user's."
        raise ApiError(message, "continue_final_message")
    return {"continue_final_message": True}
