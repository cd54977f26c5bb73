"""The one exception that selfspec raises for bad input."""

from typing import Any


class SelfSpecError(ValueError):
    """A fault that the user can mend. Its message names the cause and the remedy."""


def describe_invalid(error: Any) -> str:
    """A pydantic ValidationError on one line."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc'])) or 'content'}: {fault['msg']}" for fault in error.errors()[:3]
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
