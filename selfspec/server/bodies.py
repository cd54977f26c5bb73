"""The bodies of requests. A field that is not declared here is refused."""

import inspect
import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from selfspec.server.errors import ApiError

MAX_MESSAGES, MAX_TOOLS, MAX_STOPS, MAX_STOP_LENGTH, MAX_BIASES = 4096, 128, 16, 256, 1024
MAX_VALUES = 100_000  # in a body's JSON, since each costs time to check, and each faulty one costs memory
# These are the server's to set: they would replace the conversation or the template, or change how it is encoded.
RESERVED_VARIABLES = frozenset(
    {"messages", "conversations", "custom_tools", "available_tools", "raise_exception", "strftime_now", "namespace"}
    | {"range", "dict", *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
    | set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
)


class Part(BaseModel):
    """An object in a body. Null stands for a field that is left out."""

    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[dict[str, Any]] = {}  # unsupported fields, each with the value that asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        fields = {name: value for name, value in fields.items() if not cls._is_neutral(name, value)}
        unknown = [name for name in fields if name not in known]
        return {
            name: value for name, value in fields.items() if name in known or name == unknown[0]
        }  # one fault will do

    @classmethod
    def _is_neutral(cls, name: str, value: Any) -> bool:
        return value is None or value == cls.neutral.get(name)


class TextPart(Part):
    type: Literal["text"]
    text: str


class CalledFunction(Part):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(lambda text: from_json(str(text) or "{}"))]
    parsed_arguments: Any = Field(None, exclude=True)  # the client's copy of `arguments`


class ToolCall(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)  # left over from a stream


class Message(Part):
    neutral: ClassVar = {"annotations": [], "tool_calls": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = Field([], fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    parsed: Any = Field(None, exclude=True)  # the client's copy of `content`

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("Only an assistant's message can have tool_calls or reasoning_content")
        if self.role != "assistant" and not self.content:
            raise ValueError(f"A {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        text = "\n".join(part.text for part in self.content)
        return self.model_dump(exclude_none=True) | {"role": role, "content": text}


class Named(Part):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = Field(False, exclude=True)


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedChoice(Part):
    type: Literal["function"]
    function: Named


class JsonSchema(Part):
    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type 'json_schema' and the field json_schema need each other")
        return self


class StreamOptions(Part):
    neutral: ClassVar = {"include_obfuscation": False, "continuous_usage_stats": False}

    include_usage: bool = False


Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Body(Part):
    """What the two routes share."""

    neutral: ClassVar = {"n": 1, "best_of": 1, "echo": False, "store": False, "service_tier": "auto"}

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    response_format: ResponseFormat = ResponseFormat(type="text")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    # These keep clients apart.
    cache_salt: str | None = Field(None, min_length=1)
    user: str | None = None
    safety_identifier: str | None = None
    # Labels, which ask for nothing.
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChatBody(Body):
    neutral: ClassVar = Body.neutral | {"logprobs": False, "top_logprobs": 0, "modalities": ["text"]}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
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


class CompletionBody(Body):
    neutral: ClassVar = Body.neutral | {"suffix": ""}

    prompt: str | Annotated[list[int], Field(fail_fast=True)]

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_prompt(cls, prompt: Any, validate: Any) -> Any:
        is_batch_of_one = isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list)
        try:
            return validate(prompt[0] if is_batch_of_one else prompt)
        except ValidationError:
            raise ValueError("Give one text or one list of token ids, and send each other prompt apart") from None


AnyBody = TypeVar("AnyBody", bound=Body)


def read_body(kind: type[AnyBody], raw: bytes) -> AnyBody:
    try:
        fields = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    _check_count(fields)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(kind, error.errors(include_url=False)[0]) from None


def _check_count(fields: dict[str, Any]) -> None:
    """A prompt's token ids are left to the limit of the context."""
    count = 0
    for name, value in fields.items():
        waiting = [None if name == "prompt" else value]
        while waiting:
            value = waiting.pop()
            if (count := count + 1) + len(waiting) > MAX_VALUES:
                raise ApiError(f"The body holds more than {MAX_VALUES} values. Shorten {name:.200}.", name[:200])
            if isinstance(value, dict | list):
                waiting += value.values() if isinstance(value, dict) else value


def _explain(kind: type[Body], fault: Any) -> ApiError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"] if step != "[key]")
    param = "".join(steps)[1:200]
    if fault["type"] != "extra_forbidden":
        return ApiError(f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param, code="invalid_value")
    remedy = f", or set it to {json.dumps(kind.neutral[param])}" if param in kind.neutral else ""
    return ApiError(f"{param} is not supported. Leave it out{remedy}.", param, code="unsupported_parameter")
