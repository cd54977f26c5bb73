"""The `speculation=` methods. Each is a drafter and an acceptor."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from selfspec.acceptors.device import matching
from selfspec.acceptors.rules import SequentialGBV, block_k_seq, k_seq, multi_step, traversal
from selfspec.acceptors.sampling import by_rule
from selfspec.drafters.chains import PlainDrafter
from selfspec.drafters.low_bit import auto_drafter
from selfspec.drafters.sampled import chains, mixed_chains, sequoia_tree, star_or_chain
from selfspec.drafters.setup import Setup
from selfspec.drafters.tree import TreeDrafter
from selfspec.engine.protocols import Acceptor, Backend, Drafter
from selfspec.engine.text import Text
from selfspec.errors import SelfSpecError
from selfspec.planning.plan import MAX_DRAFT_SIZE, Shape


def as_limits(shape: Shape) -> Shape:
    return shape


def no_shape(shape: Shape) -> Shape:
    if given := [f"draft_{name}" for name, value in vars(shape).items() if value]:
        raise SelfSpecError(f"drafts nothing, so {given[0]} has no meaning. Leave it out.")
    return shape


def tree_shape(shape: Shape) -> Shape:
    length, width = shape.length or 1, shape.width or 1
    size = shape.size or min(MAX_DRAFT_SIZE, max(8, length * width))
    if max(length, width) > size:
        raise SelfSpecError(f"has a tree of draft_size={size}, which cannot be that long or wide. Raise draft_size.")
    return Shape(shape.length or max(1, min(6, size // width)), shape.width, size)


def chain_shape(usual_width: int, shape: Shape) -> Shape:
    length, width, size = shape.length, shape.width, shape.size
    if size and not width:
        width = max(1, size // length) if length else max(n for n in range(1, usual_width + 1) if size % n == 0)
    width = width or usual_width
    length = length or (max(1, size // width) if size else 2)
    if size not in (None, length * width) or length * width > MAX_DRAFT_SIZE:
        raise SelfSpecError(
            f"drafts draft_length x draft_width tokens, here {length} x {width}. "
            f"That must equal draft_size if it is given, and be at most {MAX_DRAFT_SIZE}."
        )
    return Shape(length, width, length * width)


def one_chain(shape: Shape) -> Shape:
    if shape.width not in (None, 1):
        raise SelfSpecError("drafts one chain. For several, use 'spectr' or 'specinfer'.")
    return chain_shape(1, Shape(shape.length, 1, shape.size))


@dataclass(frozen=True)
class Method:
    drafter: Callable[[Setup], Drafter]
    acceptor: Callable[[Text, Backend], Acceptor] = matching
    shape: Callable[[Shape], Shape] = as_limits  # checks what was asked for, and fills in the defaults
    needs_head: bool = True


METHODS = {
    "auto": Method(auto_drafter, needs_head=False),
    "off": Method(lambda setup: PlainDrafter(), shape=no_shape, needs_head=False),
    "tree": Method(TreeDrafter, shape=tree_shape),
    "sequoia": Method(sequoia_tree, by_rule(lambda: multi_step)),
    "speculative": Method(chains, by_rule(lambda: multi_step), one_chain),
    "spectr": Method(chains, by_rule(lambda: k_seq), partial(chain_shape, 2)),
    "specinfer": Method(mixed_chains, by_rule(lambda: multi_step), partial(chain_shape, 3)),
    "block": Method(star_or_chain, by_rule(lambda: traversal), partial(chain_shape, 1)),
    "spectr-gbv": Method(partial(chains, prefix_only=True), by_rule(SequentialGBV), partial(chain_shape, 2)),
    "spectr-block": Method(chains, by_rule(lambda: block_k_seq), partial(chain_shape, 2)),
}


@dataclass(frozen=True)
class Choice:
    """What a call asks for."""

    name: str
    method: Method
    shape: Shape


def choose(name: str, length: int | None = None, width: int | None = None, size: int | None = None) -> Choice:
    if not isinstance(name, str) or name not in METHODS:
        close = difflib.get_close_matches(str(name).lower(), METHODS, 1)
        guess = f"Did you mean {close[0]!r}? " if close else ""
        raise SelfSpecError(f"Unknown speculation={name!r}. {guess}Choose from: {', '.join(METHODS)}.")
    for argument, value in {"draft_length": length, "draft_width": width, "draft_size": size}.items():
        if value is not None and (
            type(value) is bool or not isinstance(value, int) or not 1 <= value <= MAX_DRAFT_SIZE
        ):
            raise SelfSpecError(f"{argument} must be a whole number from 1 to {MAX_DRAFT_SIZE}, not {value!r}.")
    try:
        return Choice(name, METHODS[name], METHODS[name].shape(Shape(length, width, size)))
    except SelfSpecError as fault:
        raise SelfSpecError(f"speculation={name!r} {fault}") from None
