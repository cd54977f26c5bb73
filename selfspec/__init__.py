"""Faster generation for Hugging Face language models, with the same output and no second model."""

import gc
from typing import TYPE_CHECKING, Any

from selfspec.errors import SelfSpecError

if TYPE_CHECKING:
    from selfspec.model import SelfSpecModel

__all__ = ["SelfSpecError", "SelfSpecModel"]

FEW_FROZEN = 1000  # objects; Python 3.12 freezes some hundreds by itself


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, and `selfspec --help` has no need of it."""
    if name == "SelfSpecModel":
        was_collecting = gc.isenabled()
        gc.disable()  # the libraries make a million lasting objects, which it would walk again and again
        try:
            from selfspec.model import SelfSpecModel
        finally:
            _age_objects()
            if was_collecting:
                gc.enable()
        globals()[name] = SelfSpecModel  # so that this runs once
        return SelfSpecModel
    raise AttributeError(f"module 'selfspec' has no attribute {name!r}")


def _age_objects() -> None:
    """Moves all into the oldest generation, which spares three walks over them. What a program has frozen stays so."""
    if gc.get_freeze_count() < FEW_FROZEN:
        gc.freeze()
        gc.unfreeze()
