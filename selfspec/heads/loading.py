"""What every kind of head does with its stored tensors."""

from typing import TypeVar

from torch import Tensor, nn

from selfspec.errors import SelfSpecError
from selfspec.kernel.arena import Arena
from selfspec.models.packing import is_packed, pack_linears
from selfspec.models.parts import ModelParts

Head = TypeVar("Head", bound=nn.Module)


def check_shapes(expected: dict[str, tuple[int, ...]], tensors: dict[str, Tensor]) -> None:
    for name in sorted(expected.keys() | tensors.keys()):
        found = tuple(tensors[name].shape) if name in tensors else None
        if found != expected.get(name):
            raise SelfSpecError(
                f"The adapter's tensor {name} has shape {found}, but this model needs {expected.get(name)}. "
                "Use the adapter with the model it was made for, or make a new one with `selfspec train`."
            )


def for_drafting(head: Head, parts: ModelParts) -> Head:
    """The CPU kernel reads a head in 8 bits, which can change only a draft."""
    if is_packed(parts.model):
        for _ in pack_linears(head, Arena(), bits=8):
            pass
    return head
