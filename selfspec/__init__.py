"""Faster generation for Hugging Face language models, with the same output and no second model."""

from typing import TYPE_CHECKING, Any

from selfspec.errors import SelfSpecError

if TYPE_CHECKING:
    from selfspec.model import SelfSpecModel

__all__ = ["SelfSpecError", "SelfSpecModel"]


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, and `selfspec --help` has no need of it."""
    if name == "SelfSpecModel":
        from selfspec.model import SelfSpecModel

        return SelfSpecModel
    raise AttributeError(f"module 'selfspec' has no attribute {name!r}")
