"""The tools that a request offers. A chat template knows only functions, so each becomes one, or is passed over."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, model_validator

from selfspec.server.validation import Copied, Json, Part, by_type

MAX_TOOLS = 128
# How the types of OpenAI's, Anthropic's and OpenRouter's hosted tools begin. Many end in a date.
HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "code_execution"),
    *("image_generation", "mcp", "programmatic_tool_calling", "advisor", "clock", "wait_", "openrouter:"),
)
TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Named(Part):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")


class Function(Named):
    idle: ClassVar = Part.idle | {"defer_loading", "allowed_callers", "output_schema", "eager_input_streaming"}

    description: str | None = None
    parameters: Json = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = Field(False, exclude=True)


class Hosted(Copied):
    """The provider would run this tool. Agents offer such tools unasked, and get on without them."""

    type: str

    @model_validator(mode="after")
    def _check_type(self) -> "Hosted":
        if not self.type.startswith(HOSTED):
            raise ValueError(f"The type {self.type!r:.50} is not supported. Describe the tool with a schema")
        return self


class FunctionTool(Function):
    type: Literal["function"]
    strict: bool = False

    def as_function(self) -> Json:
        return self.model_dump(exclude={"type"})


class CustomTool(Named):
    """Its input is free text, which the model writes as a function's one argument."""

    idle: ClassVar = Function.idle

    type: Literal["custom"]
    description: str = ""
    format: Json = Field({"type": "text"})

    def as_function(self) -> Json:
        description = self.description
        if grammar := self.format.get("definition"):
            description += f"\nThe text of `input` must fit this grammar:\n{grammar}"
        return {"name": self.name, "description": description, "parameters": TEXT_INPUT}


class Namespace(Part):
    idle: ClassVar = Function.idle

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type(FunctionTool, CustomTool)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | Hosted, by_type(FunctionTool, CustomTool, Namespace, otherwise=Hosted)
]


class Flattened(NamedTuple):
    """This is how the model sees one of the Responses API's tools."""

    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    @property
    def name(self) -> str:
        namespace = self.namespace.name if self.namespace else None
        return flat_name(namespace, self.tool.name)

    def as_chat(self) -> Json:
        function = self.tool.as_function() | {"name": self.name}
        if self.namespace and self.tool is self.namespace.tools[0]:
            function["description"] = f"{self.namespace.description}\n{self.tool.description or ''}".strip()
        return {"type": "function", "function": function}


def flattened(tools: list[Any]) -> Iterator[Flattened]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Flattened(member, tool) for member in tool.tools)
        elif not isinstance(tool, Hosted):
            yield Flattened(tool)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def text_input(arguments: str) -> str:
    """Returns a custom tool's input. If the model has written several texts, the tool gets all, and can object."""
    values = list(json.loads(arguments).values())
    is_one_text = len(values) == 1 and isinstance(values[0], str)
    return values[0] if is_one_text else arguments
