"""What a backend offers that traces PyTorch code into programs, so that a head can run in it too."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from selfspec.backends.readout import Readout
from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import Tree


class NotUnderstood(Exception):
    """The code cannot be traced. The message starts with the name of the module that was running."""

    def __init__(self, what: str, module: nn.Module | None = None) -> None:
        if module is None:
            module = _running_module()
        name = "the model" if module is None else type(module).__name__
        super().__init__(f"{name} {what}")


def _running_module() -> nn.Module | None:
    """Finds the innermost module on the call stack. A linear layer's name would tell the user nothing."""
    frame = inspect.currentframe()
    while frame:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and not isinstance(owner, nn.Linear):
            return owner
        frame = frame.f_back
    return None


class ProgramToken(Protocol):
    """The one token that code is traced on. Its tensors are shaped [1, 1, ...], and states are named by index."""

    positions: Tensor
    lengths: Tensor  # of the committed text

    def traceable(self, module: nn.Module) -> Any:
        """Returns a shallow copy of the module, which the traced code must call in its place."""

    def state(self, index: int) -> Tensor: ...

    def parent_state(self, index: int) -> Tensor:
        """A text's first token gets zeros."""

    def keep_state(self, index: int, state: Tensor) -> None:
        """A committed token's state stays as it is."""

    def layers(self, layers: Sequence[nn.Module], first: int, hidden: Tensor) -> Tensor:
        """Runs the layers over the cache's layers from `first` on."""

    def store_entries(self, index: int, keys: Tensor, values: Tensor) -> None:
        """Writes to cache layer `index`. Both tensors are [1, heads, 1, size]."""

    def attend(self, index: int, queries: Tensor) -> Tensor:
        """Attends over cache layer `index`. Queries are [1, heads, 1, size], and the result [1, 1, heads, size]."""

    def attend_in_block(self, index: int, queries: Tensor, window: int | None, is_causal: bool) -> Tensor:
        """Attends likewise, as a token of a block. The window ends where the block starts."""

    def borrow(self, layer: int, key_heads: Tensor, queries: Tensor) -> Tensor:
        """Attends likewise, but with some key heads of a layer of the model, and only to committed tokens."""

    def rotations(self, layer: int) -> tuple[Tensor, ...] | None:
        """Returns the cosines and sines that this layer of the model takes, if any."""

    def read_out(self, readout: Readout, normed: Tensor) -> Tensor:
        """Computes `readout(normed)`."""


class ProgramPass(Protocol):
    """Some tokens and their caches. Any number of programs may run over them."""

    def run(self, program: Any, starts: Sequence[int] = (), firsts: Sequence[int] = ()) -> Tensor:
        """Runs each segment's nodes from its start on, and returns [tokens, size].

        A start below zero takes that many committed tokens along. A row sees no slot below its first.
        """


class TracingBackend(ABC):
    """A backend with these methods has `traits.traces` set. Its programs run on its low-bit backend too."""

    @abstractmethod
    def trace(self, step: Callable[..., Tensor | None], *arguments: object) -> Any:
        """Returns the program that does `step(token, *arguments)` for each token, or raises NotUnderstood."""

    @abstractmethod
    def trunk_program(self, taps: Sequence[int], depth: int) -> Any:
        """Returns the program that takes a token up to the last tap within `depth` layers."""

    @abstractmethod
    def tree_pass(self, tree: Tree, cache: KVCache) -> ProgramPass:
        """Returns a pass over the tree's nodes."""

    @abstractmethod
    def text_pass(self, ends: list[int], cache: KVCache) -> ProgramPass:
        """Returns a pass with no nodes, for the committed tokens before each row's end."""

    @abstractmethod
    def committed(self, cache: KVCache) -> list[int]:
        """Returns how many tokens each row has committed."""
