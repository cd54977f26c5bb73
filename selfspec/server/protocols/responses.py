"""OpenAI's Responses API, as a translation to and from a chat. Nothing is stored between requests."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer
from selfspec.server.errors import ApiError
from selfspec.server.orders import Order
from selfspec.server.protocols.base import UNLIMITED, Body, Reply, call_id, runs
from selfspec.server.protocols.chat import MAX_MESSAGES, ChatBody, Effort
from selfspec.server.protocols.completions import StreamOptions
from selfspec.server.protocols.history import Arguments, Foreign, TextPart, as_result, joined
from selfspec.server.protocols.tools import (
    MAX_TOOLS,
    AnyTool,
    CustomTool,
    Flattened,
    Hosted,
    Named,
    flat_name,
    flattened,
    text_input,
)
from selfspec.server.validation import Copied, Json, Part, by_type, from_text, validated

# Items that ask for something, where any other only tells what has happened.
REFUSED_ITEMS = {
    "item_reference": "This server stores no items. Have the client send them whole, by setting store to false",
    "compaction_trigger": "The type 'compaction_trigger' is not supported. Ask the model for a summary instead",
    "configuration_update": "The type 'configuration_update' is not supported. Give its settings in the request",
}


class ItemText(TextPart):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]  # type: ignore[assignment]


Content = Annotated[
    list[Annotated[ItemText | Foreign, by_type(ItemText, otherwise=Foreign)]],
    Field(fail_fast=True),
    from_text(type="input_text"),
]


class MessageItem(Copied):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Copied):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []


class CallItem(Copied):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = {}
    input: str = ""  # a custom tool's

    def as_chat(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return {"id": self.call_id, "function": {"name": flat_name(self.namespace, self.name), "arguments": arguments}}


class ResultItem(Copied):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Annotated[Content, BeforeValidator(as_result)] = []

    def as_chat(self) -> Json:
        name = self.name and flat_name(self.namespace, self.name)
        return {"role": "tool", "tool_call_id": self.call_id, "name": name, "content": joined(self.output)}


class ToolsItem(Copied):
    type: Literal["additional_tools", "tool_search_output"]
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)


class ChosenTool(Named):
    type: Literal["function", "custom"]
    namespace: str | None = Field(None, exclude=True)


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True


class TextOptions(Part):
    idle: ClassVar = {"verbosity"}

    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Part):
    neutral: ClassVar = {"mode": "standard"}
    idle: ClassVar = {"summary", "generate_summary", "context"}  # the reasoning itself is sent

    effort: Effort | None = None


AnyItem = Annotated[Part, by_type(MessageItem, ReasoningItem, CallItem, ResultItem, ToolsItem, otherwise=Foreign)]
OneMessage = BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value)


class ResponsesBody(Body):
    neutral: ClassVar = Body.neutral | {"top_logprobs": 0, "max_output_tokens": UNLIMITED}
    idle: ClassVar = Body.idle | {"max_tool_calls", "image"}  # about hosted tools and images, which are left out

    input: Annotated[list[AnyItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), OneMessage]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: Json = {}
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json = {}
    previous_response_id: None = None
    conversation: None = None

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, value: Any) -> None:
        raise ValueError("This server stores no responses. Send the whole conversation in input")

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_requests(cls, items: Any) -> Any:
        if not isinstance(items, list):
            return items
        for item in items:
            kind = str(item.get("type")) if isinstance(item, dict) else ""
            if kind in REFUSED_ITEMS:
                raise ValueError(REFUSED_ITEMS[kind])
        return items

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, wanted: list[str]) -> list[str]:
        """All else is about hosted tools, images, or the reasoning, which is sent in the clear."""
        if "message.output_text.logprobs" in wanted:
            raise ValueError("Responses have no logprobs. Ask /v1/chat/completions for them")
        return wanted

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _name_the_choices(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValueError:
            raise ValueError('Give "none", "auto", "required" or {"type": "function", "name": ...}') from None

    @property
    def hosted_tools(self) -> list[str]:
        return [tool.type for tool in (*self.tools, *self._added_tools()) if isinstance(tool, Hosted)]

    def functions(self) -> list[Flattened]:
        """A tool among the items replaces an earlier one of that name."""
        added = {function.name: function for function in flattened(self._added_tools())}
        return [function for function in flattened(self.tools) if function.name not in added] + list(added.values())

    def as_body(self) -> ChatBody:
        form = self.text.format
        schema = form.model_dump(by_alias=True, exclude={"type"}) if form.type == "json_schema" else None
        fields = self.model_dump(include={"parallel_tool_calls", "chat_template_kwargs", "user", "safety_identifier"})
        fields |= {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [function.as_chat() for function in self.functions()],
            "tool_choice": self._choice(),
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": self.reasoning.effort,
        }
        return validated(ChatBody, self.shared() | fields)

    def _added_tools(self) -> list[AnyTool]:
        return [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]

    def _choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        return {"type": "function", "function": {"name": flat_name(choice.namespace, choice.name)}}

    def _messages(self) -> list[Json]:
        """A run of the assistant's items is one message: its reasoning, its text and its calls."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, ResultItem):
                messages.append(item.as_chat())
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": [part.as_chat() for part in item.content]})
            elif isinstance(item, Foreign) and not item.type.endswith("_call"):
                messages.append({"role": "user", "content": item.text})
            elif not isinstance(item, ToolsItem):
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _extend(messages[-1], item)
        return messages


def _extend(message: Json, item: Part) -> None:
    if isinstance(item, CallItem):
        message["tool_calls"].append(item.as_chat())
    elif isinstance(item, MessageItem):
        message["content"].append({"type": "text", "text": joined(item.content)})
    elif isinstance(item, Foreign):
        message["content"].append({"type": "text", "text": item.text})
    elif isinstance(item, ReasoningItem):
        text = joined(item.content or item.summary)
        if text:
            message["reasoning_content"] = message.get("reasoning_content", "") + text


class ResponsesReply(Reply):
    """Each run of reasoning, each run of text and each call is an item of the output."""

    REQUEST = ResponsesBody
    PREFIX = "resp_"
    NAMES: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, request: ResponsesBody, order: Order) -> None:
        super().__init__(request, order)
        self._output: list[Json] = []  # the items that are done
        self._open: Json | None = None  # the item that is being written, as it began
        self._kind = ""  # of that item
        self._text = ""  # which it holds so far
        self._numbers = itertools.count()
        self._functions = {function.name: function for function in request.functions()}

    def result(self, answers: list[Answer]) -> Json:
        """The whole response is what a stream's last event holds."""
        (answer,) = answers
        events = [*self.add(answer, runs(answer.pieces)), *self.finish(answer)]
        return events[-1]["response"]

    def opening(self) -> Iterable[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def ping(self) -> Iterable[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterator[Json]:
        for kind, text in pieces:
            if kind == "name" or kind not in ("arguments", self._kind):
                yield from self._close("completed")
                yield from self._begin(kind, text)
            if kind != "name":
                text = text_input(text) if self._is_custom else text  # a call's arguments come whole
                self._text += text
                yield self._progress("delta", delta=text)

    def finish(self, answer: Answer) -> Iterator[Json]:
        status = "incomplete" if answer.ran_out else "completed"
        if not self._open:  # clients expect a message, even if the model has said nothing
            yield from self._begin("content", "")
        yield from self._close("completed" if self._kind == "name" else status)
        read = self.order.prompt_tokens
        written = len(answer.tokens)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage_details = {
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # true counts would leak
            "output_tokens_details": {"reasoning_tokens": answer.reader.reasoning_tokens},
        }
        details = {"reason": "max_output_tokens"} if answer.ran_out else None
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

    @property
    def _is_custom(self) -> bool:
        return self._open is not None and self._open["type"] == "custom_tool_call"

    def _call(self, name: str) -> tuple[str, Json]:
        """Returns the prefix of a call's id, and its item, which names the tool as the client does."""
        call = {"call_id": call_id(), "name": name}
        if function := self._functions.get(name):
            call["name"] = function.tool.name
            if function.namespace:
                call["namespace"] = function.namespace.name
            if isinstance(function.tool, CustomTool):
                return "ctc", {"type": "custom_tool_call", **call, "input": ""}
        return "fc", {"type": "function_call", **call, "arguments": ""}

    def _begin(self, kind: str, name: str) -> Iterator[Json]:
        items: dict[str, tuple[str, Json]] = {
            "content": ("msg", {"type": "message", "role": "assistant", "content": []}),
            "reasoning_content": ("rs", {"type": "reasoning", "summary": [], "content": []}),
        }
        prefix, item = self._call(name) if kind == "name" else items[kind]
        self._open = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item}
        self._kind = kind
        self._text = ""
        yield self._event("output_item.added", output_index=len(self._output), item=self._open)
        if kind != "name":
            yield self._event("content_part.added", **self._place(), part=self._part())

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        if self._is_custom:
            item = self._open | {"input": self._text}
            yield self._progress("done", input=self._text)
        elif self._kind == "name":
            item = self._open | {"arguments": self._text}
            yield self._progress("done", arguments=self._text, name=item["name"])
        else:
            item = self._open | {"content": [self._part()]}
            yield self._progress("done", text=self._text)
            yield self._event("content_part.done", **self._place(), part=self._part())
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output = [*self._output, item]
        self._open = None

    def _progress(self, step: str, **fields: Any) -> Json:
        call = "custom_tool_call_input" if self._is_custom else "function_call_arguments"
        name = {"name": call, "content": "output_text"}.get(self._kind, "reasoning_text")
        if self._kind == "content":
            fields["logprobs"] = []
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
            "tools": [tool.model_dump() for tool in self.request.tools if not isinstance(tool, Hosted)],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
