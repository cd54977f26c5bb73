"""OpenAI's two requests, for a chat and for a raw completion. Every other protocol is translated to the first."""

import inspect
import sys
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError, field_validator, model_validator
from transformers import PreTrainedTokenizerBase

from selfspec.server import extras
from selfspec.server.history import Message, TextPart, check_question
from selfspec.server.history import joined as joined
from selfspec.server.validation import Json, Part, from_text

MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_ANSWERS = 128
MAX_TOP_LOGPROBS = 20
UNLIMITED = -1  # as max_tokens, to llama.cpp, Ollama and LM Studio
# These are the server's to set: they would replace the conversation or the template, or change how it is encoded.
RESERVED_VARIABLES = frozenset(
    {"messages", "conversations", "custom_tools", "available_tools", "raise_exception", "strftime_now", "namespace"}
    | {"range", "dict", *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
    | set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
)


class Named(Part):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")


class Function(Named):
    idle: ClassVar = Part.idle | {"defer_loading", "allowed_callers", "output_schema", "eager_input_streaming"}

    description: str | None = None
    parameters: Json = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = Field(False, exclude=True)


class Tool(Part):
    idle: ClassVar = Function.idle

    type: Literal["function"]
    function: Function


class NamedChoice(Part):
    type: Literal["function"]
    function: Named


class JsonSchema(Part):
    json_schema: Json = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True  # otherwise keywords that cannot be enforced are passed over


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type 'json_schema' and the field json_schema need each other")
        return self

    @property
    def schema_to_fit(self) -> Json:
        return self.json_schema.json_schema if self.json_schema else {"type": "object"}


class StreamOptions(Part):
    idle: ClassVar = {"include_obfuscation", "reasoning_summary_delivery"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Prediction(Part):
    type: Literal["content"]
    content: Annotated[list[TextPart], Field(fail_fast=True), from_text(type="text")]


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Reasoning(Part):
    """OpenRouter's way to give `reasoning_effort` and `thinking_token_budget`."""

    idle: ClassVar = {"summary", "exclude"}  # the reasoning always comes apart from the answer

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = Field(default=None, ge=0)


class OllamaOptions(Part):
    idle: ClassVar = extras.IDLE
    neutral: ClassVar = extras.NEUTRAL


class Settings(Part):
    """The fields that every protocol takes under the same names."""

    idle: ClassVar = Part.idle | extras.IDLE
    neutral: ClassVar = extras.NEUTRAL

    model: str | None = None
    stream: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    cache_salt: str | None = Field(None, min_length=1)

    @property
    def hosted_tools(self) -> list[str]:
        """The types of those that only a provider could run. The model is not shown them."""
        return []

    def as_body(self) -> "Body":
        raise NotImplementedError

    def shared(self) -> Json:
        return self.model_dump(include=set(Settings.model_fields))


class Body(Settings):
    """What a chat and a raw completion share."""

    idle: ClassVar = Settings.idle | {"metadata"}

    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    max_tokens: int | None = Field(None, ge=1)
    stream_options: StreamOptions = StreamOptions()
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    response_format: ResponseFormat = ResponseFormat(type="text")
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    prediction: Prediction | None = None
    user: str | None = None
    safety_identifier: str | None = None
    options: OllamaOptions | None = None

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report beside each one. With None there are no logprobs at all."""
        raise NotImplementedError

    def as_body(self) -> "Body":
        return self

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChatBody(Body):
    neutral: ClassVar = Body.neutral | {
        "echo": False,
        "modalities": ["text"],
        "add_special_tokens": False,
        "function_call": "none",
        "reasoning_format": "auto",
        "max_tokens": UNLIMITED,
        "max_completion_tokens": UNLIMITED,
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    reasoning: Reasoning | None = None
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


class CompletionBody(Body):
    neutral: ClassVar = Body.neutral | {"suffix": "", "add_special_tokens": True}

    prompt: list[str | Annotated[list[int], Field(fail_fast=True)]] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _lift_the_default(cls, tokens: Any) -> Any:
        return sys.maxsize if tokens == UNLIMITED else tokens

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _as_prompts(cls, prompt: Any, validate: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        if is_batch and len(prompt) > MAX_ANSWERS:
            raise ValueError(f"Give at most {MAX_ANSWERS} prompts in one request")
        try:
            return validate(prompt if is_batch else [prompt])
        except ValidationError:
            raise ValueError("Give a text, a list of token ids, or a list of either") from None
