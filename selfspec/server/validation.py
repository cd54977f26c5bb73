"""Turns a body's bytes into checked fields, or into an error that names the faulty one."""

import json
import math
import re
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from selfspec.server.errors import ApiError

MAX_VALUES = 100_000  # in a body's JSON, since each costs time to check, and each faulty one costs memory
ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f]..)|\\)", re.IGNORECASE)
Json = dict[str, Any]


class Part(BaseModel):
    """This is an object in a body. Null stands for a field that is left out, and an undeclared field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[Json] = {}  # unsupported fields, each with the value that asks for nothing
    # Fields that cannot change an answer: a provider's cache hints, and what a client copies from an earlier reply.
    idle: ClassVar[set[str]] = {"cache_control", "prompt_cache_breakpoint"}

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or cls.model_config["extra"] == "allow":
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        fields = {name: value for name, value in fields.items() if not cls._is_neutral(name, value)}
        unknown = next((name for name in fields if name not in known), None)  # one fault will do
        return {name: value for name, value in fields.items() if name in known or name == unknown}

    @classmethod
    def _is_neutral(cls, name: str, value: Any) -> bool:
        return value is None or name in cls.idle or value == cls.neutral.get(name)


class Copied(Part):
    """A client copies this from any provider's earlier reply, so it may have fields that mean nothing here."""

    model_config = ConfigDict(extra="ignore")


def by_type(*kinds: type[Part], otherwise: type[Part] | None = None) -> BeforeValidator:
    """Checks an object as the kind that its `type` names, the first by default. A union would report on every kind."""
    named = {name: kind for kind in kinds for name in get_args(kind.model_fields["type"].annotation)}

    def check(value: Any) -> Part:
        name = value.get("type") if isinstance(value, dict) else None
        kind = kinds[0] if name is None else named.get(str(name), otherwise)
        if kind is None:
            raise ValueError(f"The type {name!r:.50} is not supported. Give one of: {', '.join(named)}")
        return kind.model_validate(value)

    return BeforeValidator(check)


def from_text(**fields: str) -> BeforeValidator:
    """Lets a string stand for a list of one part, which has these fields beside its text."""
    return BeforeValidator(lambda value: [{**fields, "text": value}] if isinstance(value, str) else value)


AnyPart = TypeVar("AnyPart", bound=Part)


def read_body(kind: type[AnyPart], raw: bytes) -> AnyPart:
    try:
        fields = from_json(_without_lone_surrogates(raw), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    _check_values(fields)
    return validated(kind, fields)


def validated(kind: type[AnyPart], fields: Json) -> AnyPart:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(kind, error.errors(include_url=False)[0]) from None


def _without_lone_surrogates(raw: bytes) -> bytes:
    """A client in JavaScript leaves one when it cuts a tool's output in the middle of a character."""
    if b"\\ud" not in raw.lower():
        return raw
    return ESCAPE.sub(lambda found: rb"\ufffd" if found["lone"] else found[0], raw)


def _check_values(fields: Json) -> None:
    """A prompt's token ids are left to the limit of the context."""
    count = 0
    for name, value in fields.items():
        waiting = [None if name == "prompt" else value]
        while waiting:
            value = waiting.pop()
            count += 1
            if count + len(waiting) > MAX_VALUES:
                raise ApiError(f"The body holds more than {MAX_VALUES} values. Shorten {name:.200}.", name[:200])
            if isinstance(value, float) and math.isinf(value):
                raise ApiError(f"{name:.200} holds a number that is too large. Give a smaller one.", name[:200])
            if isinstance(value, dict):
                waiting += value.values()
            elif isinstance(value, list):
                waiting += value


def _explain(kind: type[Part], fault: Any) -> ApiError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"] if step != "[key]")
    param = "".join(steps)[1:200]
    if fault["type"] != "extra_forbidden":
        return ApiError(f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param, code="invalid_value")
    remedy = f", or set it to {json.dumps(kind.neutral[param])}" if param in kind.neutral else ""
    return ApiError(f"{param} is not supported. Leave it out{remedy}.", param, code="unsupported_parameter")
