"""The kinds of head. Each has one torch forward, for training and for drafting."""

from selfspec.errors import SelfSpecError
from selfspec.heads.exit import ExitHead

HEADS: dict[str, type[ExitHead]] = {"exit": ExitHead}


def head_type(kind: str) -> type[ExitHead]:
    if kind not in HEADS:
        raise SelfSpecError(f"The adapter has a head of the kind {kind!r}, which needs a newer selfspec. Upgrade it.")
    return HEADS[kind]
