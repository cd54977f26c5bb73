"""From a request's messages or text to its tokens, and to the whole units in them that a later request may reuse."""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from selfspec.chat.formats import ReplyFormat
from selfspec.chat.reading import Piece
from selfspec.chat.rendering import Chat, Message, Refused, shows_all
from selfspec.generation.prefix_cache import shared_length
from selfspec.server.bodies import ChatBody
from selfspec.server.errors import ApiError
from selfspec.server.sharing import Prompt

SWITCHES = ("enable_thinking", "thinking")  # the variables with which chat templates turn reasoning on and off
LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three
TYPED = "When you need no more tools, answer with JSON alone, which fits this schema: {}"
SLICE = 1 << 14  # characters that are tokenised at once, to see whether a text can fit
SLACK = 64  # tokens by which a cut could lengthen a slice


class Transcript:
    """Digests of a conversation, which leave out what clients do not send back as they got it: ids and reasoning."""

    def __init__(self, messages: Sequence[Message], settings: Any) -> None:
        self._hash = hashlib.sha256(json.dumps(settings).encode())
        self.exchanges: set[bytes] = set()
        for message in messages:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            digest = self._add(message["role"], message["content"], calls)
            if message["role"] == "assistant":
                self.exchanges.add(digest)

    def with_reply(self, pieces: Sequence[Piece]) -> bytes:
        """What `exchanges` will hold in the request that continues this one."""
        names, arguments = ([text for kind, text in pieces if kind == wanted] for wanted in ("name", "arguments"))
        calls = [{"name": name, "arguments": json.loads(text)} for name, text in zip(names, arguments, strict=True)]
        (longer := copy.copy(self))._hash = self._hash.copy()
        return longer._add("assistant", "".join(text for kind, text in pieces if kind == "content"), calls)

    def _add(self, role: str, content: str, calls: list[Any]) -> bytes:
        self._hash.update(json.dumps([role, content.strip(), calls], sort_keys=True).encode())
        return self._hash.digest()


class Encoder:
    """For one of the served names."""

    def __init__(self, tokenizer: Any, reply_format: ReplyFormat, context: int) -> None:
        self.tokenizer, self.format, self.context = tokenizer, reply_format, context
        template = str(tokenizer.chat_template)
        self.switches = [name for name in SWITCHES if re.search(rf"\bif\s+(not\s+)?{name}\b|\b{name} is ", template)]
        self.takes_effort = "reasoning_effort" in template
        self.always_reasons = not self.switches and (self.takes_effort or reply_format.reasoning.open in template)

    def completion(self, prompt: str | list[int]) -> Prompt:
        """A raw prompt keeps the special tokens that it spells."""
        if not isinstance(prompt, str):
            return Prompt(prompt)
        self._check_length(prompt, "prompt")
        return Prompt(self.tokenizer.encode(prompt, verbose=False))

    def prediction(self, text: str) -> list[int]:
        """As much of it as an answer could use."""
        tokens: list[int] = []
        for start in range(0, len(text), SLICE):
            if len(tokens) < self.context:
                tokens += self.tokenizer.encode(text[start : start + SLICE], add_special_tokens=False, verbose=False)
        return tokens[: self.context]

    def chat(self, body: ChatBody) -> tuple[Prompt, str, Transcript]:
        """Also the prompt's text."""
        messages = [message.for_template() for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
        variables, count = self._variables(body), len(messages)
        if tools and body.tool_choice == "auto" and body.response_format.type != "text":
            messages = _told_the_type(messages, body.response_format.schema_to_fit)
        # The assistant's own words may be reasoning, which a template drops.
        self._check_length("".join(turn["content"].strip() for turn in messages if turn["role"] != "assistant"))
        try:
            chat = self._render(messages, tools, variables | _continuation(body))
            self._check_length(chat.text)
            tokens = chat.tokens()
        except Refused as error:
            raise ApiError(str(error), "messages") from None
        for index, message in enumerate(messages, count - len(messages)):  # by first words, since templates rewrite
            if not shows_all(chat.text, [message | {"content": "".join(message["content"].split(None, 1)[:1])}]):
                param = f"messages[{index}]" if index >= 0 else "response_format"
                raise ApiError(f"The model's chat template drops {param}. Move its text into a user message.", param)
        transcript = Transcript(messages, [tools, variables])
        opening = shared_length(self._opening(messages, tools, variables), tokens)
        return Prompt(tokens, opening, frozenset(transcript.exchanges)), chat.text, transcript

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        """`reasoning_effort`, in the template's own terms."""
        if (effort := body.reasoning_effort) is None:
            return body.chat_template_kwargs
        if effort != "none" and not (self.switches or self.takes_effort or self.format.reasons):
            raise ApiError("This model does not reason. Leave out reasoning_effort.", "reasoning_effort")
        variables: dict[str, Any] = dict.fromkeys(self.switches, effort != "none")
        if self.takes_effort:
            variables["reasoning_effort"] = LEVELS.get(effort, effort)
        return variables | body.chat_template_kwargs

    def _render(self, messages: Sequence[Message], tools: Sequence[Message], variables: Message) -> Chat:
        return Chat.of(self.tokenizer, *self.format.for_template(messages, tools), variables)

    def _opening(self, messages: Sequence[Message], tools: Sequence[Message], variables: Message) -> list[int]:
        """The tokens that come before the user's first word, whatever that is."""
        system = list(takewhile(lambda turn: turn["role"] == "system", messages))
        with suppress(Refused):
            chats = (self._render([*system, {"role": "user", "content": word}], tools, variables) for word in "a1")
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
            if (count := count + len(tokens) - SLACK) > self.context:
                raise ApiError.too_long(param, self.context)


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


def _told_the_type(messages: list[dict[str, Any]], schema: Any) -> list[dict[str, Any]]:
    """A grammar leaves the model a call or JSON. One that had meant to answer in prose would call again and again."""
    instruction = TYPED.format(json.dumps(schema, ensure_ascii=False))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
