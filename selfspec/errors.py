"""The exceptions that selfspec raises for bad input."""

from typing import Any


class SelfSpecError(ValueError):
    """A fault that the user can mend. Its message names the cause and the remedy."""


class PromptTooLongError(SelfSpecError):
    """The prompt does not fit the model's context, or its cache could never fit the machine."""


class NotFiniteError(SelfSpecError, RuntimeError):
    """The scores hold a NaN. Stock raises a RuntimeError when it samples, and writes nonsense when it does not."""

    def __init__(
        self,
        message: str = "The scores contain `inf` or `nan`: the model overflowed, or the processors left no token. "
        "If it runs in float16, load it with dtype='bfloat16'.",
    ) -> None:
        super().__init__(message)


def describe_invalid(error: Any) -> str:
    """Puts a pydantic ValidationError on one line."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc'])) or 'content'}: {fault['msg']}" for fault in error.errors()[:3]
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
