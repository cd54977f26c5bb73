"""What the rest of the package sees of a user's data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Prompt:
    """A conversation that ends with the user turn to be answered."""

    messages: tuple[dict[str, Any], ...]
    answer: str | None = None
    category: str | None = None
    tools: tuple[dict[str, Any], ...] = ()  # for the chat template


class PromptSource(Protocol):
    """Prompts that are read lazily, any number of times, always in the same order."""

    @property
    def count(self) -> int | None:
        """The number of prompts, or None for a stream."""

    @property
    def digest(self) -> str:
        """A hash that identifies the prompts, however they were saved."""

    def __iter__(self) -> Iterator[Prompt]: ...

    def notes(self) -> list[str]:
        """Sentences for the user on what was skipped and what was chosen."""
