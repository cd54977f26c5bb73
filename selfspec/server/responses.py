"""OpenAI's Responses API, as a translation to and from a chat. Nothing is stored between requests."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer, Answers
from selfspec.server.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    ChatBody,
    Effort,
    Function,
    Named,
    Settings,
    StreamOptions,
)
from selfspec.server.errors import ApiError
from selfspec.server.replies import Reply, call_id, runs
from selfspec.server.validation import Json, Part, by_type, from_text, validated


class Text(Part):
    idle: ClassVar = Part.idle | {"annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Texts = Annotated[list[Text], Field(fail_fast=True), from_text(type="input_text")]


class Item(Part):
    idle: ClassVar = Part.idle | {"id", "status", "phase", "encrypted_content", "parsed_arguments"}


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Texts


class Tool(Function):
    neutral: ClassVar = {"defer_loading": False}

    type: Literal["function"]


class NamedChoice(Named):
    type: Literal["function"]


class Format(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True


class TextOptions(Part):
    neutral: ClassVar = {"verbosity": "medium"}

    format: Format = Format(type="text")


class ReasoningOptions(Part):
    idle: ClassVar = {"summary", "generate_summary", "context"}  # the reasoning itself is sent

    effort: Effort | None = None


AnyItem = Annotated[Item, by_type(MessageItem, ReasoningItem, CallItem, ResultItem)]
OneMessage = BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value)


class ResponsesBody(Settings):
    neutral: ClassVar = {"background": False, "truncation": "disabled", "top_logprobs": 0}
    idle: ClassVar = Settings.idle | {"client_metadata"}

    input: Annotated[list[AnyItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), OneMessage]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[Tool, by_type(Tool)]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)  # it is sent in the clear
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: Json = {}
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str] = {}
    previous_response_id: None = None
    conversation: None = None

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, value: Any) -> None:
        raise ValueError("This server stores no responses. Send the whole conversation in input")

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_references(cls, items: Any) -> Any:
        if isinstance(items, list) and any(
            isinstance(it, dict) and it.get("type") == "item_reference" for it in items
        ):
            raise ValueError("This server stores no items. Have the client send them whole, by setting store to false")
        return items

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _name_the_choices(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValueError:
            raise ValueError('Give "none", "auto", "required" or {"type": "function", "name": ...}') from None

    def as_body(self) -> ChatBody:
        choice, form = self.tool_choice, self.text.format
        schema = form.model_dump(by_alias=True, exclude={"type"}) if form.type == "json_schema" else None
        functions = [tool.model_dump(exclude={"type"}) | {"strict": tool.strict} for tool in self.tools]
        fields = self.model_dump(include={"parallel_tool_calls", "chat_template_kwargs", "user", "safety_identifier"})
        fields |= {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", "function": {"name": choice.name}},
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": self.reasoning.effort,
        }
        return validated(ChatBody, self.shared() | fields)

    def _messages(self) -> list[Json]:
        """A run of the assistant's items is one message: its reasoning, its text and its calls."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, ResultItem):
                result = {"tool_call_id": item.call_id, "name": item.name, "content": _joined(item.output)}
                messages.append({"role": "tool"} | result)
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _joined(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _extend(messages[-1], item)
        return messages


def _extend(message: Json, item: Item) -> None:
    if isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    elif isinstance(item, MessageItem):
        message["content"].append({"type": "text", "text": _joined(item.content)})
    elif isinstance(item, ReasoningItem) and (text := _joined(item.content or item.summary)):
        message["reasoning_content"] = message.get("reasoning_content", "") + text


def _joined(parts: list[Text]) -> str:
    return "\n".join(part.text for part in parts)


class ResponsesReply(Reply):
    """Each run of reasoning, each run of text and each call is an item of the output."""

    REQUEST, PREFIX = ResponsesBody, "resp_"
    NAMES: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, request: ResponsesBody, answers: Answers) -> None:
        super().__init__(request, answers)
        self._output: list[Json] = []  # the items that are done
        self._open: Json | None = None  # the item that is being written, as it began
        self._kind, self._text = "", ""  # of that item
        self._numbers = itertools.count()

    def result(self, answers: list[Answer]) -> Json:
        *_, last = *self.add(answers[0], runs(answers[0].job.pieces)), *self.finish(answers[0])
        return last["response"]

    def opening(self) -> Iterable[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterator[Json]:
        for kind, text in pieces:
            if kind == "name" or kind not in ("arguments", self._kind):
                yield from self._close("completed")
                yield from self._begin(kind, text)
            if kind != "name":
                self._text += text
                yield self._progress("delta", delta=text)

    def finish(self, answer: Answer) -> Iterator[Json]:
        status = "incomplete" if answer.job.ran_out else "completed"
        if not self._open:  # clients expect a message, even if the model has said nothing
            yield from self._begin("content", "")
        yield from self._close("completed" if self._kind == "name" else status)
        read, written = self.order.prompt_tokens, len(answer.job.tokens)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage_details = {
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # true counts would leak
            "output_tokens_details": {"reasoning_tokens": answer.job.reader.reasoning_tokens},
        }
        details = {"reason": "max_output_tokens"} if answer.job.ran_out else None
        response = self._response(status) | {"usage": usage | usage_details, "incomplete_details": details}
        yield self._event(status, response=response)

    def failure(self, error: ApiError) -> Iterable[Json]:
        """OpenAI's library raises only at an event that holds an `error`, and agents look for the second."""
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        event = {"type": "error", "sequence_number": next(self._numbers), "param": error.param, **fault}
        return [
            event | self.refusal(error),
            self._event("failed", response=self._response("failed") | {"error": fault}),
        ]

    def _begin(self, kind: str, name: str) -> Iterator[Json]:
        items: dict[str, tuple[str, Json]] = {
            "name": ("fc", {"type": "function_call", "call_id": call_id(), "name": name, "arguments": ""}),
            "content": ("msg", {"type": "message", "role": "assistant", "content": []}),
            "reasoning_content": ("rs", {"type": "reasoning", "summary": [], "content": []}),
        }
        prefix, item = items[kind]
        self._open = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item}
        self._kind, self._text = kind, ""
        yield self._event("output_item.added", output_index=len(self._output), item=self._open)
        if kind != "name":
            yield self._event("content_part.added", **self._place(), part=self._part())

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        if self._kind == "name":
            item = self._open | {"arguments": self._text}
            yield self._progress("done", arguments=self._text, name=item["name"])
        else:
            item = self._open | {"content": [self._part()]}
            yield self._progress("done", text=self._text)
            yield self._event("content_part.done", **self._place(), part=self._part())
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output, self._open = [*self._output, item], None

    def _progress(self, step: str, **fields: Any) -> Json:
        name = {"name": "function_call_arguments", "content": "output_text"}.get(self._kind, "reasoning_text")
        fields |= {"logprobs": []} if self._kind == "content" else {}
        return self._event(f"{name}.{step}", **self._place(), **fields)

    def _place(self) -> Json:
        assert self._open is not None
        place = {"item_id": self._open["id"], "output_index": len(self._output)}
        return place if self._kind == "name" else place | {"content_index": 0}

    def _part(self) -> Json:
        if self._kind == "content":
            return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text", "text": self._text}

    def _event(self, event: str, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        return self.request.model_dump(include=echoed | {"tool_choice", "reasoning"}) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.order.model,
            "status": status,
            "output": self._output,
            "tools": [tool.model_dump() | {"strict": tool.strict} for tool in self.request.tools],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
