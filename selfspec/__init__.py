"""Faster generation for Hugging Face language models, with the same output and no second model."""

from typing import TYPE_CHECKING, Any

from selfspec.errors import SelfSpecError
from selfspec.utils.garbage import age_objects, no_collection

if TYPE_CHECKING:
    from selfspec.model import SelfSpecModel

__all__ = ["SelfSpecError", "SelfSpecModel"]


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, and `selfspec --help` has no need of it."""
    if name == "SelfSpecModel":
        with no_collection():  # the libraries make a million lasting objects, which it would walk again and again
            from selfspec.model import SelfSpecModel

            age_objects()
        globals()[name] = SelfSpecModel  # so that this runs once
        return SelfSpecModel
    raise AttributeError(f"module 'selfspec' has no attribute {name!r}")
