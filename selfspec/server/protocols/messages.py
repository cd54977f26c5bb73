"""Anthropic's Messages API, as a translation to and from a chat."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer
from selfspec.server.errors import ApiError
from selfspec.server.orders import Order
from selfspec.server.protocols.base import ERRORS, UNLIMITED, Body, Reply, call_id, runs
from selfspec.server.protocols.chat import MAX_MESSAGES, ChatBody, Effort
from selfspec.server.protocols.completions import MAX_STOPS, Stop
from selfspec.server.protocols.history import Arguments, Foreign, TextPart, as_result, joined
from selfspec.server.protocols.tools import MAX_TOOLS, Function, Hosted, Named
from selfspec.server.validation import Copied, Json, Part, by_type, from_text, validated

SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
# Claude Code's first line is for Anthropic's accounts. It can change with each request, so nothing would be reused.
BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class AnthropicTool(Named):
    idle: ClassVar = Function.idle - {"defer_loading"}

    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False

    @property
    def function(self) -> Json:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return {"name": self.name, "description": description, "parameters": self.input_schema}

    def as_chat(self) -> Json:
        return {"type": "function", "function": self.function | {"strict": self.strict}}


class Thinking(Copied):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Copied):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Arguments = {}


class Reference(Copied):
    """It loads a deferred tool, in the result of a search for tools."""

    type: Literal["tool_reference"]
    tool_name: str


class AddedTool(Copied):
    name: str = ""
    definition: Annotated[AnthropicTool | Foreign, by_type(AnthropicTool, otherwise=Foreign)] | None = None


class Addition(Copied):
    """It loads a tool in a system message, by its name or with its definition."""

    type: Literal["tool_addition"]
    tool: AddedTool

    @property
    def tool_name(self) -> str:
        definition = self.tool.definition
        return definition.name if isinstance(definition, AnthropicTool) else self.tool.name


class ToolResult(Copied):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Part, by_type(TextPart, Reference, otherwise=Foreign)]],
        Field(fail_fast=True),
        from_text(type="text"),
        BeforeValidator(as_result),
    ] = []
    is_error: bool = False


Block = Annotated[Part, by_type(TextPart, Thinking, ToolUse, ToolResult, Addition, otherwise=Foreign)]


class AnthropicMessage(Copied):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), from_text(type="text")] = []

    @property
    def results(self) -> list[ToolResult]:
        return [block for block in self.content if isinstance(block, ToolResult)]

    @property
    def loaded_tools(self) -> set[str]:
        blocks = [*self.content, *(part for result in self.results for part in result.content)]
        return {block.tool_name for block in blocks if isinstance(block, Reference | Addition)}

    def as_chat(self, tools: Mapping[str, AnthropicTool]) -> Iterator[Json]:
        """Each result is a message of its own, before the text that comes with it."""
        for result in self.results:
            text = "\n".join(_part(block, tools).text for block in result.content)
            text = f"Error: {text}" if result.is_error else text
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        others = [block for block in self.content if not isinstance(block, ToolResult)]
        message: Json = {"role": self.role, "content": [], "tool_calls": []}
        for block in others:
            if isinstance(block, Thinking):
                if block.thinking:
                    message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
            elif isinstance(block, ToolUse):
                function = {"name": block.name, "arguments": block.input}
                message["tool_calls"].append({"id": block.id, "function": function})
            else:
                message["content"].append(_part(block, tools).as_chat())
        if others or (self.role != "system" and not self.content):
            yield message


def _part(block: Any, tools: Mapping[str, AnthropicTool]) -> TextPart | Foreign:
    """A tool is described in the place where it is loaded."""
    if not isinstance(block, Reference | Addition):
        return block
    tool = tools.get(block.tool_name)
    if tool is None:
        return TextPart(type="text", text=f"The tool {block.tool_name} is not available.")
    return TextPart(type="text", text=f"You can now call this tool: {json.dumps(tool.function, ensure_ascii=False)}")


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise ApiError("tool_choice has the type 'tool', but no name. Give one.", "tool_choice")
        return {"type": "function", "function": {"name": self.name}}


class ThinkingOptions(Part):
    idle: ClassVar = {"display", "block_binding"}  # the thinking is always sent, so that it can come back

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Part):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputOptions(Part):
    idle: ClassVar = {"task_budget"}  # advice to the model, which Anthropic does not enforce either

    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Copied):
    user_id: str | None = None


AnyTool = Annotated[AnthropicTool | Hosted, by_type(AnthropicTool, otherwise=Hosted)]


class MessagesBody(Body):
    neutral: ClassVar = Body.neutral | {"max_tokens": UNLIMITED}

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[list[TextPart], Field(fail_fast=True), from_text(type="text")] = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputOptions = OutputOptions()
    metadata: Metadata = Metadata()

    @property
    def hosted_tools(self) -> list[str]:
        return [tool.type for tool in self.tools if isinstance(tool, Hosted)]

    def as_body(self) -> ChatBody:
        instructions = BILLING.sub("", joined(self.system))
        system = [{"role": "system", "content": instructions}] if instructions else []
        tools = self._own_tools()
        named = {tool.name: tool for tool in tools}
        fields: Json = {
            "messages": [*system, *(turn for message in self._in_order() for turn in message.as_chat(named))],
            "continue_final_message": self.messages[-1].role == "assistant",
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "user": self.metadata.user_id,
        }
        if form := self.output_config.format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
        fields |= self._reasoning_fields()
        loaded = (name for message in self.messages for name in message.loaded_tools)
        deferred = {tool.name for tool in tools if tool.defer_loading}
        return validated(ChatBody, self.shared() | fields).describing(deferred.intersection(loaded))

    def _reasoning_fields(self) -> Json:
        effort = self.output_config.effort
        if self.thinking.type in ("adaptive", "between_tools"):  # the model decides, even one that cannot reason
            variables: Json = {"enable_thinking": True}
            if effort:
                variables["reasoning_effort"] = effort
            return {"chat_template_kwargs": variables}
        if self.thinking.type == "disabled":
            effort = "none"
        return {"reasoning_effort": effort or "medium", "thinking_token_budget": self.thinking.budget_tokens}

    def _in_order(self) -> list[AnthropicMessage]:
        """Claude Code puts pages of instructions after the first question, which a small model then overlooks."""
        first_turn = list(takewhile(lambda message: message.role != "assistant", self.messages))
        system = [message for message in first_turn if message.role == "system"]
        question = [message for message in first_turn if message.role != "system"]
        return system + question + self.messages[len(first_turn) :]

    def _own_tools(self) -> list[AnthropicTool]:
        """A definition in a message replaces an earlier one of that name."""
        blocks = (block for message in self.messages for block in message.content)
        definitions = (block.tool.definition for block in blocks if isinstance(block, Addition))
        added = {tool.name: tool for tool in definitions if isinstance(tool, AnthropicTool)}
        listed = [tool for tool in self.tools if isinstance(tool, AnthropicTool) and tool.name not in added]
        return listed + [tool.model_copy(update={"defer_loading": True}) for tool in added.values()]


class MessagesReply(Reply):
    """Each run of reasoning, each run of text and each call is a block of the content."""

    REQUEST = MessagesBody
    PREFIX = "msg_"
    NAMES: ClassVar = {
        "messages": "messages",  # without its index, which translation has moved
        "response_format": "output_config.format",
        "reasoning_effort": "thinking",
        "continue_final_message": "messages",
    }

    def __init__(self, request: MessagesBody, order: Order) -> None:
        super().__init__(request, order)
        # These describe the block that is being written.
        self._kind = ""
        self._index = -1

    @classmethod
    def refusal(cls, error: ApiError) -> Json:
        kinds = ERRORS | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
        fault: Json = {"type": kinds.get(error.status, "invalid_request_error"), "message": str(error)}
        if error.param == "thread":  # at this code, the library's tool runner turns to sending whole conversations
            fault["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
        return {"type": "error", "error": fault}

    def result(self, answers: list[Answer]) -> Json:
        blocks: list[Json] = []
        for kind, text in runs(answers[0].pieces):
            if kind == "arguments":
                blocks[-1]["input"] = json.loads(text)
            else:
                blocks.append(_block(kind, text))
        return self._message() | {"content": blocks} | self._ending(answers[0])

    def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message() | {"usage": self._usage(0)}}]

    def ping(self) -> Iterable[Json]:
        return [{"type": "ping"}]

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterator[Json]:
        for kind, text in pieces:
            if kind == "name" or kind not in ("arguments", self._kind):
                yield from self._close()
                self._kind = kind
                self._index += 1
                block = _block(kind, text if kind == "name" else "")
                yield {"type": "content_block_start", "index": self._index, "content_block": block}
            if kind == "arguments":
                yield self._delta(type="input_json_delta", partial_json=text)
            elif kind == "reasoning_content":
                yield self._delta(type="thinking_delta", thinking=text)
            elif kind == "content":
                yield self._delta(type="text_delta", text=text)

    def finish(self, answer: Answer) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._ending(answer), "usage": self._usage(len(answer.tokens))}
        yield {"type": "message_stop"}

    def _close(self) -> Iterator[Json]:
        if self._kind == "reasoning_content":
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        if self._kind:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _message(self) -> Json:
        heading = {"id": self.id, "type": "message", "role": "assistant", "model": self.order.model, "content": []}
        return heading | {
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(self.order.written_tokens),
        }

    def _ending(self, answer: Answer) -> Json:
        reason = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}[answer.finish_reason]
        if reason == "max_tokens" and len(answer.tokens) != self.request.max_tokens:
            reason = "model_context_window_exceeded"
        stop = answer.reader.stops.found
        if reason == "end_turn" and stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, written: int) -> Json:
        return {"input_tokens": self.order.prompt_tokens, "output_tokens": written}


def _block(kind: str, text: str) -> Json:
    if kind == "name":
        return {"type": "tool_use", "id": call_id(), "name": text, "input": {}}
    if kind == "reasoning_content":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    return {"type": "text", "text": text}
