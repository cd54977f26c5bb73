"""The `speculation=` methods. Each is a drafter and an acceptor."""

import difflib
from dataclasses import dataclass

from selfspec.drafting.base import Method, PlainDrafter
from selfspec.drafting.classic.methods import SAMPLED_METHODS
from selfspec.drafting.costs import MAX_DRAFT_SIZE, Shape
from selfspec.drafting.low_bit import auto_drafter
from selfspec.drafting.tree import TreeDrafter
from selfspec.errors import SelfSpecError


def no_shape(shape: Shape) -> Shape:
    if given := [f"draft_{name}" for name, value in vars(shape).items() if value]:
        raise SelfSpecError(f"drafts nothing, so {given[0]} has no meaning. Leave it out.")
    return shape


def tree_shape(shape: Shape) -> Shape:
    length = shape.length or 1
    width = shape.width or 1
    size = shape.size or min(MAX_DRAFT_SIZE, max(8, length * width))
    if max(length, width) > size:
        raise SelfSpecError(f"has a tree of draft_size={size}, which cannot be that long or wide. Raise draft_size.")
    return Shape(shape.length or max(1, min(6, size // width)), shape.width, size)


METHODS = {
    "auto": Method(auto_drafter, needs_head=False),
    "off": Method(lambda setup: PlainDrafter(), shape=no_shape, needs_head=False),
    "tree": Method(TreeDrafter, shape=tree_shape),
    **SAMPLED_METHODS,
}


@dataclass(frozen=True)
class Choice:
    """Holds what a call asks for."""

    name: str
    method: Method
    shape: Shape

    @property
    def is_sampled(self) -> bool:
        return self.name in SAMPLED_METHODS


def choose(name: str, length: int | None = None, width: int | None = None, size: int | None = None) -> Choice:
    if not isinstance(name, str) or name not in METHODS:
        close = difflib.get_close_matches(str(name).lower(), METHODS, 1)
        guess = f"Did you mean {close[0]!r}? " if close else ""
        raise SelfSpecError(f"Unknown speculation={name!r}. {guess}Choose from: {', '.join(METHODS)}.")
    for argument, value in {"draft_length": length, "draft_width": width, "draft_size": size}.items():
        is_whole = isinstance(value, int) and not isinstance(value, bool)
        if value is not None and not (is_whole and 1 <= value <= MAX_DRAFT_SIZE):
            raise SelfSpecError(f"{argument} must be a whole number from 1 to {MAX_DRAFT_SIZE}, not {value!r}.")
    try:
        return Choice(name, METHODS[name], METHODS[name].shape(Shape(length, width, size)))
    except SelfSpecError as fault:
        raise SelfSpecError(f"speculation={name!r} {fault}") from None
