"""OpenAI's raw completions, and what its chats share with them."""

import sys
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError, field_validator, model_validator

from selfspec.chat.reading import Piece
from selfspec.server.answers import Answer
from selfspec.server.orders import Order
from selfspec.server.protocols import extras
from selfspec.server.protocols.base import UNLIMITED, Body, Reply, runs
from selfspec.server.protocols.history import TextPart
from selfspec.server.validation import Json, Part, from_text

MAX_ANSWERS = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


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


class OllamaOptions(Part):
    idle: ClassVar = extras.IDLE
    neutral: ClassVar = extras.NEUTRAL


class GenerationBody(Body):
    """A chat and a raw completion share these fields. The server generates from nothing else."""

    idle: ClassVar = Body.idle | {"metadata"}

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
        """Says how many of the likeliest tokens to report beside each one. With None there are no logprobs."""
        raise NotImplementedError

    @property
    def limits(self) -> dict[str, int]:
        """Returns the fields that limit an answer's length, as far as the client has given them."""
        return self.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)

    def as_body(self) -> "GenerationBody":
        return self

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(GenerationBody):
    neutral: ClassVar = GenerationBody.neutral | {"suffix": "", "add_special_tokens": True}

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


class CompletionReply(Reply):
    REQUEST: ClassVar[type[Body]] = CompletionBody
    PREFIX = "cmpl-"
    OBJECT = "text_completion"
    CHUNK = "text_completion"
    DONE = "data: [DONE]\n\n"

    def __init__(self, request: GenerationBody, order: Order) -> None:
        super().__init__(request, order)
        self._echoed: set[Answer] = set()  # those whose prompt has been sent

    def result(self, answers: list[Answer]) -> Json:
        choices = [self._choice(one, self._message(one, runs(one.pieces)), is_last=True) for one in answers]
        return self._heading(self.OBJECT) | {"choices": choices, "usage": self._usage()}

    def add(self, answer: Answer, pieces: list[Piece]) -> Iterable[Json]:
        return [self._chunk(self._choice(answer, self._delta(answer, piece))) for piece in pieces]

    def finish(self, answer: Answer) -> Iterable[Json]:
        return [self._chunk(self._choice(answer, self._delta(answer, None), is_last=True))]

    def closing(self) -> Iterable[Json]:
        if self.request.stream_options.include_usage:
            yield self._heading(self.CHUNK) | {"choices": [], "usage": self._usage()}

    def _heading(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.order.model}

    def _chunk(self, choice: Json) -> Json:
        chunk = self._heading(self.CHUNK) | {"choices": [choice]}
        options = self.request.stream_options
        if options.continuous_usage_stats:
            return chunk | {"usage": self._usage()}
        if options.include_usage:
            return chunk | {"usage": None}
        return chunk

    def _choice(self, answer: Answer, fields: Json, is_last: bool = False) -> Json:
        choice = {"index": answer.index, **fields, "logprobs": self._logprobs(answer)}
        if self._owes_echo(answer):
            choice["text"] = answer.prompt.text + fields["text"]
            self._echoed.add(answer)
        return choice | {"finish_reason": answer.finish_reason if is_last else None}

    def _owes_echo(self, answer: Answer) -> bool:
        return answer.echo and answer not in self._echoed

    def _message(self, answer: Answer, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _delta(self, answer: Answer, piece: Piece | None) -> Json:
        return {"text": piece.text if piece else ""}

    def _logprobs(self, answer: Answer) -> Json | None:
        """Reports the tokens that no earlier chunk has covered."""
        if answer.speller is None:
            return None
        if not self._owes_echo(answer):
            return answer.speller.for_answer(answer.new_logprobs())
        prompt = answer.speller.for_prompt(answer.prompt.tokens[0], answer.prompt_logprobs)
        rest = answer.speller.for_answer(answer.new_logprobs())
        return {name: prompt[name] + column for name, column in rest.items()}

    def _usage(self) -> Json:
        read = self.order.prompt_tokens
        written = self.order.written_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
