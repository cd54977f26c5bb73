"""The exceptions that selfspec raises for bad input."""

from typing import Any


class SelfSpecError(ValueError):
    """A fault that the user can mend. Its message names the cause and the remedy."""


class PromptTooLongError(SelfSpecError):
    """The prompt does not fit the model's context, or its cache could never fit the machine."""


def describe_invalid(error: Any) -> str:
    """Puts a pydantic ValidationError on one line."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc'])) or 'content'}: {fault['msg']}" for fault in error.errors()[:3]
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
