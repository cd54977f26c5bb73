"""A chat's messages, and the text that stands for whatever else they hold.

A client sends its whole history with each request. To refuse a part of that would end the conversation for good.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from selfspec.server.errors import ApiError
from selfspec.server.validation import Copied, Json, Part, by_type, from_text

MEDIA = (
    *("image", "image_url", "input_image", "computer_screenshot", "image_generation_call"),
    *("audio", "audio_url", "input_audio", "video", "video_url", "input_video"),
    *("file", "input_file", "document"),
)
OPAQUE = ("encrypted_", "signature", "cache_control")  # how the names of fields begin that tell a model nothing


class TextPart(Copied):
    type: Literal["text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class Foreign(Part):
    """This part is an image, say, or what a tool that another provider runs has left in the conversation."""

    model_config = ConfigDict(extra="allow")

    type: str

    @property
    def text(self) -> str:
        shown = _readable(self.as_chat())
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)

    def as_chat(self) -> Json:
        return {"type": self.type, **(self.model_extra or {})}


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    source = value.get("source")
    holds_text = isinstance(source, dict) and source.get("type") in ("text", "content")
    if value.get("type") in MEDIA and not holds_text:
        return f"[{value['type']} left out: this model reads only text]"
    if value.get("type") == "refusal":
        return value.get("refusal")
    return {name: _readable(item) for name, item in value.items() if not name.startswith(OPAQUE)}


Content = Annotated[
    list[Annotated[TextPart | Foreign, by_type(TextPart, otherwise=Foreign)]],
    Field(fail_fast=True),
    from_text(type="text"),
]


def joined(parts: Sequence[TextPart | Foreign]) -> str:
    return "\n".join(part.text for part in parts)


def _as_object(arguments: Any) -> Any:
    """Templates take only an object, so anything else that a model once wrote is kept as an object's one value."""
    parsed = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


Arguments = Annotated[Json, BeforeValidator(_as_object)]


class CalledFunction(Copied):
    name: str = ""
    arguments: Arguments = Field({})


class ToolCall(Copied):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        custom = call.get("custom")
        if isinstance(custom, dict):
            call = call | {"function": {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}}
        return call | {"type": "function"}


class ChatMessage(Part):
    neutral: ClassVar = {"tool_calls": [], "images": [], "prefix": False, "partial": False}
    idle: ClassVar = Part.idle | {"id", "timestamp", "metadata", "annotations", "provider_specific_fields"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_provider(cls, fields: Any) -> Any:
        """Clients copy a reply as they got it, under any provider's names, and a result as a tool gave it."""
        if not isinstance(fields, dict) or fields.get("role") not in ("assistant", "tool", "function"):
            return fields
        # `prefix` and `partial` ask for the message to be continued, so they stay, to be refused.
        kept = {name: fields[name] for name in (*cls.model_fields, "prefix", "partial") if name in fields}
        if fields["role"] != "assistant":
            return kept | {"role": "tool", "content": as_result(fields.get("content"))}
        thoughts = (fields.get(name) for name in ("reasoning_content", "reasoning", "reasoning_text", "thinking"))
        kept["reasoning_content"] = next((text for text in thoughts if isinstance(text, str)), None)
        kept["content"] = fields.get("content") or fields.get("refusal")
        if call := fields.get("function_call"):
            kept["tool_calls"] = fields.get("tool_calls") or [{"function": call}]
        return kept

    @model_validator(mode="after")
    def _check_role(self) -> "ChatMessage":
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("Only an assistant's message can have tool_calls or reasoning_content")
        return self

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        fields = self.model_dump(exclude={"content"}, exclude_none=True)
        return fields | {"role": role, "content": joined(self.content)}


def as_result(result: Any) -> Any:
    """A tool's result that is neither text nor a list of parts becomes its JSON."""
    is_parts = isinstance(result, list) and all(isinstance(part, dict) and "type" in part for part in result)
    if result is None or is_parts or isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False)


def check_question(messages: Sequence[ChatMessage]) -> None:
    """Only what a user has just asked is refused, since an answer that had not read it would be wrong."""
    turns = [index for index, message in enumerate(messages) if message.role not in ("system", "developer")]
    *earlier, index = turns or [len(messages) - 1]
    question = messages[index]
    follows_result = earlier and messages[earlier[-1]].role == "tool"  # some clients put a result's images there
    if question.role in ("assistant", "tool") or follows_result:
        return
    if not question.content:
        raise ApiError(f"messages[{index}] is empty. Give it content.", f"messages[{index}]", code="invalid_value")
    for place, part in enumerate(question.content):
        if isinstance(part, Foreign):
            param = f"messages[{index}].content[{place}].type"
            # At Anthropic's words, Claude Code takes the image out of its history, and goes on.
            message = f"Could not process {part.type:.50}: this model reads only text. Leave it out of {param}."
            raise ApiError(message, param, code="invalid_value")
