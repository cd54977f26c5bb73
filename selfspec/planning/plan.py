"""The size of a draft: as the user asked for it, and as a round has it."""

from dataclasses import dataclass

MAX_DRAFT_SIZE = 256


@dataclass(frozen=True)
class Shape:
    """`draft_length`, `draft_width` and `draft_size`. None leaves the choice to the method."""

    length: int | None = None
    width: int | None = None
    size: int | None = None


@dataclass(frozen=True)
class Plan:
    levels: int = 0  # calls of the head
    width: int = 1  # nodes that each call after the first expands
    size: int = 0  # drafted nodes
    copied: int = 0  # the length of the copied chain on offer

    @property
    def depth(self) -> int:
        return min(self.size, self.levels + self.copied)
