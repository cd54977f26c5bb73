"""What decoding asks of a backend. The backends themselves are in `backends/`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import CHUNK, PassLayout, Tree
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import upload

TextPass = Callable[[Tensor, PassLayout, KVCache], None]


class Precision(Enum):
    """How a pass multiplies. A backend that has only one arithmetic ignores it."""

    EXACT = auto()  # a token gets the same bits in any pass
    ROUNDED = auto()  # products of many rows trade their last digits for speed
    UNROUNDED = auto()  # quantised matrices take their inputs in float32, as in the model's own forward


@dataclass(frozen=True)
class Traits:
    """What the rest of the package needs to know of a backend, so that it need not ask which one it has."""

    free_host_reads: bool  # otherwise a draft cannot stop early, and matching should stay on the device
    pays_per_token: bool  # otherwise a pass over hundreds of tokens takes about as long as a step
    calls_every_module: bool  # then hooks may come and go
    tuning_key: tuple[Hashable, ...]  # stored timings hold only for a backend with the same key
    same_bits_in_any_tree: bool = False  # only then may the clock shape drafts, which elsewhere could tip a near-tie
    reads_rows_apart: bool = False  # each row of a pass may lie in a cache of its own, and have a size of its own
    traces: bool = False  # whether it turns modules into programs for the CPU kernel, a head's too
    draft_context: float = math.inf  # a low-bit draft's step costs no more in a longer one
    prompt_chunk: int = CHUNK  # the most tokens of a prompt in one pass


@dataclass(frozen=True)
class Options:
    """What the caller has asked of the backend."""

    compile: bool | None = None  # None replays graphs on CUDA, True compiles them first, and False is eager
    prefill_in_16_bits: bool = False  # on the CPU kernel
    low_bit_draft: bool | None = False  # None drafts in 4 bits where that costs next to no memory
    backend: "type[Backend] | None" = None  # None takes the fastest that suits the model
    get_tokenizer: Callable[[], Any] | None = None  # for the text that calibrates the 4-bit copy

    @property
    def prefill_precision(self) -> Precision:
        return Precision.ROUNDED if self.prefill_in_16_bits else Precision.EXACT


class Piece(NamedTuple):
    """This is a part of one prompt, which is filled in while other texts are verified."""

    text: list[int]  # up to its end
    start: int
    cache: KVCache


class Stack(Protocol):
    """Runs consecutive layers. With `keys_only`, the caller wants the cache filled and ignores the result."""

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: KVCache, keys_only: bool = False) -> Tensor: ...


class Backend(ABC):
    """Runs one model, in one weight format, on its devices. It takes only the caches that it made.

    The trunk is the layers up to a cache's last tap. A head drafts from the trunk's states, and verifying goes on
    from them.
    """

    traits: Traits

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return True

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.parts = parts
        self.options = options
        self.low_bit: Backend | None = None  # the model in 4 bits, as a second backend over the same caches
        self.obstacle: str | None = None  # what kept a faster backend from serving
        self.notice: str | None = None  # tells the user why it is slower than it could be

    @property
    def description(self) -> str:
        """Tells the user how the model runs, in words that follow "It runs"."""
        return f"through the model's own layers on {self.parts.device}"

    def autograd_off(self) -> AbstractContextManager[None]:
        """Inference mode is quicker, but would taint any buffer that a user's model creates on the way."""
        return torch.no_grad()

    @abstractmethod
    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        """Makes a cache for passes of any shape."""

    def cache_for_rounds(self, rows: int, slots: int, taps: Sequence[int] = (), trial: bool = False) -> KVCache:
        """Makes a cache for rounds of a few shapes. One that `keeps_shapes` is worth keeping for another call.

        A trial is too short to repay slow preparations, such as compiling.
        """
        return self.new_cache(rows, slots, taps)

    def join(self, caches: Sequence[KVCache]) -> KVCache:
        """If it `reads_rows_apart`, lets caches of one row with the same taps pose as one cache, for rounds."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees the memory that it holds between calls. A later call takes it again."""
        return None

    @abstractmethod
    def run_body(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        """Runs plain text up to the cache's tail, and stores all that later tokens need of it."""

    @abstractmethod
    def run_tail(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        """Takes tokens that the cache holds through its tail. That changes only their last states."""

    def run(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> Tensor:
        """Runs plain text through every layer, and returns the last one's output."""
        self.run_body(tokens, layout, cache, precision=precision)
        if cache.has_tail:
            self.run_tail(tokens, layout, cache, precision=precision)
        return cache.read_state(FINAL, layout.slots)

    @abstractmethod
    def trunk(self, tree: Tree, cache: KVCache, start: int, depth: int) -> None:
        """Takes the nodes from `start` on up to the cache's last tap within `depth` layers."""

    @abstractmethod
    def verify(self, tree: Tree, cache: KVCache, exited: int = 0, *, precision: Precision = Precision.EXACT) -> Tensor:
        """Returns the logits after every node, [rows, nodes, vocabulary].

        The first `exited` have run the trunk while they were drafted, and resume from their exit states.
        """

    def verify_beside(self, piece: Piece, tree: Tree, cache: KVCache, exited: int = 0) -> Tensor:
        """Also fills in a piece of another prompt. A backend that can do so takes both in one pass."""
        self.fill([piece.text], [piece.start], piece.cache)
        return self.verify(tree, cache, exited)

    @abstractmethod
    def logits(self, final: Tensor, *, precision: Precision = Precision.EXACT) -> Tensor:
        """Turns the last layer's output into logits, in float32."""

    @abstractmethod
    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        """Returns what runs `layers`, such as a head's own, over the cache's layers from `first` on."""

    def prefill(
        self, texts: list[list[int]], starts: list[int], cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> Tensor:
        """Runs each row's text from its start on. Returns the last layer's output at its end, [rows, 1, width]."""
        self.fill(texts, starts, cache, precision=precision)
        return self.finish(texts, starts, cache, precision=precision)

    def fill(
        self, texts: list[list[int]], starts: list[int], cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        """Does the part of a prefill that later tokens need."""
        self._run_texts(partial(self.run_body, precision=precision), texts, starts, cache)

    def finish(
        self, texts: list[list[int]], starts: list[int], cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> Tensor:
        """Does the rest of it, for tokens that have been filled in at any time."""
        if cache.has_tail:
            self._run_texts(partial(self.run_tail, precision=precision), texts, starts, cache)
        ends = upload([[len(text) - 1] for text in texts], self.parts.device)
        return cache.read_state(FINAL, ends)

    def _run_texts(self, run: TextPass, texts: list[list[int]], starts: list[int], cache: KVCache) -> None:
        device = self.parts.device
        pending = [torch.tensor(text[start:]) for text, start in zip(texts, starts, strict=True)]
        cache.grow(max(starts) + max(map(len, pending)))
        if self.traits.pays_per_token or cache.recurrent:  # padding would cost as much as text, or enter the states
            for row, tokens in enumerate(pending):
                self._run_chunks(run, tokens[None].to(device), [starts[row]], cache.row(row))
        else:
            self._run_chunks(run, pad_sequence(pending, batch_first=True).to(device), starts, cache)

    def _run_chunks(self, run: TextPass, tokens: Tensor, starts: list[int], cache: KVCache) -> None:
        origin = torch.tensor(starts, device=tokens.device)[:, None]
        are_aligned = len(set(starts)) == 1
        for first in range(0, tokens.shape[1], self.traits.prompt_chunk):
            end = min(first + self.traits.prompt_chunk, tokens.shape[1])
            layout = PassLayout.causal(origin + torch.arange(first, end, device=tokens.device), max(starts) + end)
            run(tokens[:, first:end], replace(layout, ends_the_text=are_aligned), cache)
