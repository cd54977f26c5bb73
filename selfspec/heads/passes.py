"""What a head may ask of the cache while it drafts, and how PyTorch answers. `fused.py` has the kernel's answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.eager.layers import visible
from selfspec.decoding.backend import Stack
from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import PassLayout
from selfspec.heads.borrowing import read_up_to
from selfspec.hf.attention import additive_mask, grouped_attention
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like


class HeadPass(ABC):
    """Gives a head some tokens, and what the cache knows of them. Every state is [rows, tokens, width].

    On a CPU the kernel traces a head's `draft` over one token, so that must be plain PyTorch over these methods.
    """

    positions: Tensor  # [rows, tokens]
    root_positions: Tensor  # [rows, 1]: those of the last written tokens, from which the drafts start
    parents_are_verified: bool  # otherwise they are drafts, which only the layers up to `spec.layer` have run

    @abstractmethod
    def state(self, tap: int | None = None) -> Tensor:
        """Returns the tokens' own states after `tap` layers, or the last. A draft has those up to `spec.layer`."""

    @abstractmethod
    def parent_state(self, tap: int | None = None) -> Tensor:
        """Returns each parent's state, or zeros for none. No tap means the last layer, or a draft's stand-in."""

    @abstractmethod
    def run_layer(self, x: Tensor) -> Tensor:
        """Runs the head's `draft_layer`, over its own keys and values."""

    @abstractmethod
    def store(self, keys: Tensor, values: Tensor, spare: int = 0) -> None:
        """Writes to one of the head's spare cache layers. Here and below, tensors are [rows, head, token, size]."""

    @abstractmethod
    def attend(self, queries: Tensor, spare: int = 0) -> Tensor:
        """Attends over that layer."""

    @abstractmethod
    def attend_in_block(self, queries: Tensor, spare: int, window: int | None, is_causal: bool) -> Tensor:
        """Does the same for a block. Its tokens share one window of the text, and may all see one another."""

    @abstractmethod
    def borrow(self, layer: int, key_heads: Tensor, queries: Tensor) -> Tensor:
        """Attends with some key heads of a layer of the model, to the committed tokens before each."""

    @abstractmethod
    def rotations(self, layer: int) -> Any:
        """Returns the cosines and sines by which that layer would turn the tokens' queries."""


@dataclass
class TensorPass(HeadPass):
    """It runs on any device, with PyTorch's operators."""

    parts: ModelParts
    cache: KVCache
    layout: PassLayout
    parents: Tensor  # [rows, tokens]: the slot of the token before each, or -1
    parents_are_verified: bool
    cache_layer: int
    layer: Stack
    keys_only: bool  # the head is catching up: its cache entries count, and its output does not

    def __post_init__(self) -> None:
        self.positions = self.layout.positions
        self.root_positions = self.cache.lengths

    def state(self, tap: int | None = None) -> Tensor:
        return self.cache.read_state(self.cache.state_index(tap), self.layout.slots)

    def parent_state(self, tap: int | None = None) -> Tensor:
        states = self.cache.read_state(self.cache.state_index(tap), self.parents)
        if not self.parents_are_verified:
            return states
        return torch.where((self.parents >= 0)[..., None].to(states.device), states, 0)

    def run_layer(self, x: Tensor) -> Tensor:
        return self.layer(x, self.layout, self.cache, self.keys_only)

    def store(self, keys: Tensor, values: Tensor, spare: int = 0) -> None:
        self.cache.write(self.cache_layer + spare, self.layout.slots, keys, values)

    def attend(self, queries: Tensor, spare: int = 0) -> Tensor:
        return queries if self.keys_only else self._attend(queries, spare, visible(self.layout, None))

    def attend_in_block(self, queries: Tensor, spare: int, window: int | None, is_causal: bool) -> Tensor:
        layout = self.layout
        if not is_causal:
            layout = replace(layout, prefix=layout.prefix[:, -1:].expand_as(layout.prefix))
        sees = visible(layout, None)
        if window:
            sees = sees & (torch.arange(layout.extent, device=sees.device) >= self.root_positions[..., None] - window)
        return self._attend(queries, spare, sees)

    def _attend(self, queries: Tensor, spare: int, sees: Tensor) -> Tensor:
        keys, values = (part[:, :, : self.layout.extent] for part in self.cache.layer(self.cache_layer + spare))
        return grouped_attention(None, queries, keys, values, additive_mask(sees, queries))[0].transpose(1, 2)

    def borrow(self, layer: int, key_heads: Tensor, queries: Tensor) -> Tensor:
        entries = (part[:, :, : self.layout.extent] for part in self.cache.layer(layer))
        keys, values = (part.index_select(1, key_heads.to(part.device)) for part in entries)
        last = torch.minimum(self.layout.slots, self.cache.lengths) - 1
        return read_up_to(last, self.parts.window(layer), queries, keys, values)

    def rotations(self, layer: int) -> Any:
        like = head_like(self.parts)
        return self.parts.rotations(like, self.positions.to(like.device), layer)
