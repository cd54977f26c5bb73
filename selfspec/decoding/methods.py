"""The `speculation=` methods. Each is a way to draw a tree, and a rule to accept a path through it."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass

from selfspec.errors import SelfSpecError
from selfspec.verifying import Rule, SequentialGBV, block_k_seq, k_seq, multi_step, traversal

MAX_DRAFT_SIZE = 256
# name -> default length, default width, and a maker of one row's rule
CHAINS: dict[str, tuple[int, int, Callable[[], Rule]]] = {
    "speculative": (2, 1, lambda: multi_step),
    "spectr": (2, 2, lambda: k_seq),
    "specinfer": (2, 3, lambda: multi_step),
    "block": (2, 1, lambda: traversal),
    "spectr-gbv": (2, 2, SequentialGBV),
    "spectr-block": (2, 2, lambda: block_k_seq),
}
NAMES = ("auto", "off", "tree", "sequoia", *CHAINS)


@dataclass(frozen=True)
class Method:
    """For `auto` and `sequoia` the numbers are upper limits, and None leaves the choice to the cost curve."""

    name: str = "auto"
    length: int | None = None
    width: int | None = None
    size: int | None = None

    @property
    def is_sampled(self) -> bool:
        return self.name not in ("auto", "off", "tree")

    def new_rule(self) -> Rule:
        return CHAINS[self.name][2]() if self.name in CHAINS else multi_step


def choose_method(name: str, length: int | None, width: int | None, size: int | None) -> Method:
    if name not in NAMES:
        close = difflib.get_close_matches(str(name).lower(), NAMES, 1)
        guess = f"Did you mean {close[0]!r}? " if close else ""
        raise SelfSpecError(f"Unknown speculation={name!r}. {guess}Choose from: {', '.join(NAMES)}.")
    for argument, value in {"draft_length": length, "draft_width": width, "draft_size": size}.items():
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_DRAFT_SIZE:
            raise SelfSpecError(f"{argument} must be a whole number from 1 to {MAX_DRAFT_SIZE}, not {value!r}.")
        if name == "off":
            raise SelfSpecError(f"speculation='off' drafts nothing, so {argument} has no meaning. Leave it out.")
    if name in CHAINS:
        return _chains(name, length, width, size)
    if name == "tree":
        size = size or min(MAX_DRAFT_SIZE, max(8, (length or 1) * (width or 1)))
        if (length or 1) > size or (width or 1) > size:
            raise SelfSpecError(f"A tree of draft_size={size} cannot be that long or wide. Raise draft_size.")
        length = length or max(1, min(6, size // (width or 1)))
    return Method(name, length, width, size)


def _chains(name: str, length: int | None, width: int | None, size: int | None) -> Method:
    default_length, default_width, _ = CHAINS[name]
    if name == "speculative" and width not in (None, 1):
        raise SelfSpecError("speculation='speculative' drafts one chain. For several, use 'spectr' or 'specinfer'.")
    if size and length and not width and name != "speculative":
        width = max(1, size // length)
    if size and not width:
        width = max(divisor for divisor in range(1, default_width + 1) if size % divisor == 0)
    width = width or default_width
    length = length or (max(1, size // width) if size else default_length)
    if size not in (None, length * width) or length * width > MAX_DRAFT_SIZE:
        raise SelfSpecError(
            f"speculation={name!r} drafts draft_length x draft_width tokens, here {length} x {width}. "
            f"That must equal draft_size if it is given, and be at most {MAX_DRAFT_SIZE}."
        )
    return Method(name, length, width, length * width)
