"""Anthropic's Messages API, as a translation to and from a chat."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from selfspec.chat.reading import Piece
from selfspec.server import bodies
from selfspec.server.answers import Answer, Answers
from selfspec.server.bodies import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS, ChatBody, Effort, Named, Settings, Stop
from selfspec.server.errors import ApiError
from selfspec.server.replies import ERRORS, Reply, call_id, runs
from selfspec.server.validation import Json, Part, by_type, from_text, validated

SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one


class Text(bodies.TextPart):
    neutral: ClassVar = {"citations": []}
    idle: ClassVar = Part.idle | {"parsed_output"}


Texts = Annotated[list[Annotated[Text, by_type(Text)]], Field(fail_fast=True), from_text(type="text")]


class Thinking(Part):
    idle: ClassVar = Part.idle | {"signature"}

    type: Literal["thinking"]
    thinking: str


class ToolUse(Part):
    neutral: ClassVar = {"caller": {"type": "direct"}}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False


Block = Annotated[Part, by_type(Text, Thinking, ToolUse, ToolResult)]


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), from_text(type="text")]

    def as_chat(self) -> Iterator[Json]:
        """Each result is a message of its own, before the text that comes with it."""
        message: Json = {"role": self.role, "content": [], "tool_calls": []}
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for result in results:
            text = "Error: " * result.is_error + bodies.joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        for block in self.content:
            if isinstance(block, Text):
                message["content"].append({"type": "text", "text": block.text})
            elif isinstance(block, Thinking):
                message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
            elif isinstance(block, ToolUse):
                message["tool_calls"].append(
                    {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                )
        if not results or len(results) < len(self.content):
            yield message


class Tool(Named):
    neutral: ClassVar = {"defer_loading": False}
    idle: ClassVar = Part.idle | {"eager_input_streaming"}

    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: Json
    strict: bool = False

    def as_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"}) | {"parameters": self.input_schema}
        return {"type": "function", "function": function}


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
    neutral: ClassVar = {"display": "summarized"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class Format(Part):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputOptions(Part):
    effort: Effort | None = None
    format: Format | None = None


class Metadata(Part):
    user_id: str | None = None


class MessagesBody(Settings):
    neutral: ClassVar = {"speed": "standard"}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    tools: list[Annotated[Tool, by_type(Tool)]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputOptions = OutputOptions()
    metadata: Metadata = Metadata()

    def as_body(self) -> ChatBody:
        system = [{"role": "system", "content": text}] if (text := bodies.joined(self.system)) else []
        fields: Json = {
            "messages": [*system, *(turn for message in self.messages for turn in message.as_chat())],
            "continue_final_message": self.messages[-1].role == "assistant",
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "user": self.metadata.user_id,
        }
        if form := self.output_config.format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
        effort = self.output_config.effort
        if self.thinking.type == "adaptive":  # which leaves it to the model, even one that cannot reason
            fields["chat_template_kwargs"] = {"enable_thinking": True} | (
                {"reasoning_effort": effort} if effort else {}
            )
        else:
            fields["reasoning_effort"] = (effort or "medium") if self.thinking.type == "enabled" else "none"
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        return validated(ChatBody, self.shared() | fields)


class MessagesReply(Reply):
    """Each run of reasoning, each run of text and each call is a block of the content."""

    REQUEST, PREFIX = MessagesBody, "msg_"
    NAMES: ClassVar = {
        "messages": "messages",  # without its index, which translation has moved
        "response_format": "output_config.format",
        "reasoning_effort": "thinking",
        "continue_final_message": "messages",
    }

    def __init__(self, request: MessagesBody, answers: Answers) -> None:
        super().__init__(request, answers)
        self._kind, self._index = "", -1  # of the block that is being written

    @classmethod
    def refusal(cls, error: ApiError) -> Json:
        kinds = ERRORS | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
        fault: Json = {"type": kinds.get(error.status, "invalid_request_error"), "message": str(error)}
        if error.param == "thread":  # at this code, the library's tool runner turns to sending whole conversations
            fault["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
        return {"type": "error", "error": fault}

    def result(self, answers: list[Answer]) -> Json:
        blocks: list[Json] = []
        for kind, text in runs(answers[0].job.pieces):
            if kind == "arguments":
                blocks[-1]["input"] = json.loads(text)
            else:
                blocks.append(_block(kind, text))
        return self._message() | {"content": blocks} | self._ending(answers[0])

    def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message() | {"usage": self._usage(0)}}]

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterator[Json]:
        for kind, text in pieces:
            if kind == "name" or kind not in ("arguments", self._kind):
                yield from self._close()
                self._kind, self._index = kind, self._index + 1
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
        yield {"type": "message_delta", "delta": self._ending(answer), "usage": self._usage(len(answer.job.tokens))}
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
            "usage": self._usage(self.answers.written_tokens),
        }

    def _ending(self, answer: Answer) -> Json:
        reason = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}[answer.finish_reason]
        if reason == "max_tokens" and len(answer.job.tokens) != self.request.max_tokens:
            reason = "model_context_window_exceeded"
        if reason == "end_turn" and (stop := answer.job.reader.stops.found):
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
