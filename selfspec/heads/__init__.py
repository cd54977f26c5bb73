"""The kinds of head. Each has one torch forward, for training and for drafting."""

from typing import Any

from selfspec.errors import SelfSpecError
from selfspec.heads.eagle3 import Eagle3Head
from selfspec.heads.exit import ExitHead

HEADS: dict[str, Any] = {"exit": ExitHead, "eagle3": Eagle3Head}


def head_type(kind: str) -> Any:
    if kind not in HEADS:
        raise SelfSpecError(f"The adapter has a head of the kind {kind!r}, which needs a newer selfspec. Upgrade it.")
    return HEADS[kind]
