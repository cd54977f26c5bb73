"""OpenAI's chat completions. The Responses and Messages APIs are translated to this request."""

import inspect
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationError, field_validator, model_validator
from transformers import PreTrainedTokenizerBase

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer
from selfspec.server.orders import Order
from selfspec.server.protocols.base import UNLIMITED, call_id
from selfspec.server.protocols.completions import MAX_TOP_LOGPROBS, CompletionReply, GenerationBody
from selfspec.server.protocols.history import ChatMessage, check_question
from selfspec.server.protocols.tools import MAX_TOOLS, Function, Named
from selfspec.server.validation import Json, Part

MAX_MESSAGES = 4096
# These are the server's to set: they would replace the conversation or the template, or change how it is encoded.
RESERVED_VARIABLES = frozenset(
    {"messages", "conversations", "custom_tools", "available_tools", "raise_exception", "strftime_now", "namespace"}
    | {"range", "dict", *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
    | set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
)


class ChatTool(Part):
    idle: ClassVar = Function.idle

    type: Literal["function"]
    function: Function


class NamedChoice(Part):
    type: Literal["function"]
    function: Named


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class OpenRouterReasoning(Part):
    """This is OpenRouter's way to give `reasoning_effort` and `thinking_token_budget`."""

    idle: ClassVar = {"summary", "exclude"}  # the reasoning always comes apart from the answer

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = Field(default=None, ge=0)


class ChatBody(GenerationBody):
    neutral: ClassVar = GenerationBody.neutral | {
        "echo": False,
        "modalities": ["text"],
        "add_special_tokens": False,
        "function_call": "none",
        "reasoning_format": "auto",
        "max_tokens": UNLIMITED,
        "max_completion_tokens": UNLIMITED,
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    reasoning: OpenRouterReasoning | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send it beside continue_final_message
    chat_template_kwargs: Json = {}
    _described: frozenset[str] = frozenset()

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def describing(self, names: Iterable[str]) -> "ChatBody":
        """Notes that the messages describe these tools themselves."""
        self._described = frozenset(names)
        return self

    def tools_for_template(self) -> list[Json]:
        """A tool that was loaded on the way is left out, or the whole conversation would have to be read anew."""
        if self.tool_choice == "none":
            return []
        opening = [tool for tool in self.tools if tool.function.name not in self._described]
        return [tool.model_dump(exclude_none=True) for tool in opening or self.tools]

    @model_validator(mode="after")
    def _check_question(self) -> "ChatBody":
        check_question(self.messages)
        return self

    @model_validator(mode="after")
    def _take_reasoning(self) -> "ChatBody":
        if wanted := self.reasoning:
            switched: dict[bool | None, Effort] = {True: "medium", False: "none"}
            self.reasoning_effort = self.reasoning_effort or wanted.effort or switched.get(wanted.enabled)
            if self.thinking_token_budget is None:
                self.thinking_token_budget = wanted.max_tokens
        return self

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, variables: Json) -> Json:
        if reserved := variables.keys() & RESERVED_VARIABLES:
            raise ValueError(f"The server sets {min(reserved)} itself. Leave it out")
        return variables

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _name_the_choices(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValidationError:
            named = '{"type": "function", "function": {"name": ...}}'
            raise ValueError(f'Give "none", "auto", "required" or {named}') from None


class ChatReply(CompletionReply):
    REQUEST = ChatBody
    PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, request: ChatBody, order: Order) -> None:
        super().__init__(request, order)
        self._calls: Counter[Answer] = Counter()  # how many each answer has sent

    def opening(self) -> Iterable[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index} | choice) for index in range(self.order.count)]

    def ping(self) -> Iterable[Json]:
        indexes = [answer.index for answer in self.order.begun if answer.ended is None]
        choice: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index} | choice) for index in indexes[:1]]

    def _message(self, answer: Answer, pieces: list[Piece]) -> Json:
        has_calls = any(piece.kind == "name" for piece in pieces)
        message: Json = {"role": "assistant", "content": None if has_calls else ""}
        for kind, text in pieces:
            if kind == "name":
                message.setdefault("tool_calls", []).append(_new_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[kind] = (message.get(kind) or "") + text
        return {"message": message}

    def _delta(self, answer: Answer, piece: Piece | None) -> Json:
        if piece is None:
            return {"delta": {}}
        if piece.kind == "name":
            self._calls[answer] += 1
            return self._call_delta(answer, _new_call(piece.text))
        if piece.kind == "arguments":
            return self._call_delta(answer, {"function": {"arguments": piece.text}})
        return {"delta": {piece.kind: piece.text}}

    def _call_delta(self, answer: Answer, call: Json) -> Json:
        return {"delta": {"tool_calls": [call | {"index": self._calls[answer] - 1}]}}

    def _logprobs(self, answer: Answer) -> Json | None:
        return answer.speller.for_chat(answer.new_logprobs()) if answer.speller else None


def _new_call(name: str) -> Json:
    return {"id": call_id(), "type": "function", "function": {"name": name, "arguments": ""}}
