"""Runs the model's own layer modules over our cache, so it serves any family, device and weight format."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from selfspec.backends.cache import SlotCache
from selfspec.engine.tree import PassLayout
from selfspec.models.attention import additive_mask, private_config
from selfspec.models.parts import ModelParts


class Stack(Protocol):
    """Consecutive layers. With `keys_only`, the caller wants the cache filled and ignores the result."""

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: SlotCache, keys_only: bool = False) -> Tensor: ...


class ModuleStack:
    def __init__(self, parts: ModelParts, layers: Sequence[nn.Module], first: int) -> None:
        self.parts, self.first = parts, first
        config = private_config(parts)
        self.layers = [_with_config(layer, config) for layer in layers]

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: SlotCache, keys_only: bool = False) -> Tensor:
        parts, by_window = self.parts, {}
        for index, layer in enumerate(self.layers, self.first):
            if (window := parts.window(index)) not in by_window:
                by_window[window] = parts.layer_arguments(hidden, layout.positions.to(hidden.device), index)
                by_window[window]["attention_mask"] = _mask(layout, window, hidden)
            hidden = layer(hidden, **by_window[window], **{parts.cache_keyword: _Writer(cache, index, layout)})
        return hidden


@dataclass
class _Writer:
    """All that a layer needs of a cache."""

    cache: SlotCache
    index: int
    layout: PassLayout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.write(self.index, self.layout.slots, keys, values)
        keys, values = self.cache.layer(self.index)
        return keys[:, :, : self.layout.extent], values[:, :, : self.layout.extent]


def visible(layout: PassLayout, window: int | None) -> Tensor:
    """Which slots each token sees, [batch, tokens, extent]."""
    slots = torch.arange(layout.extent, device=layout.slots.device)
    node = slots - layout.prefix[..., None]
    sees = node < 0
    if layout.branch is not None:
        nodes = layout.branch.shape[-1]
        sees = sees | (layout.branch.gather(-1, node.clamp(0, nodes - 1)) & (node < nodes))
    if window is not None:
        # The window counts positions, and a token's n-th visible slot holds position n.
        sees = sees & (sees.cumsum(-1) > layout.positions[..., None] + 1 - window)
    if layout.first is not None:
        sees = sees & (slots >= torch.minimum(layout.first[:, None], layout.slots)[..., None])
    return sees


def _mask(layout: PassLayout, window: int | None, like: Tensor) -> Tensor:
    """A merely causal mask says so. A family that alters its mask makes a new tensor, which does not."""
    mask = additive_mask(visible(layout, window), like)
    if layout.ends_the_text and layout.extent <= (window or layout.extent):
        vars(mask)["is_causal"] = True
    return mask


def _with_config(module: nn.Module, config: Any) -> nn.Module:
    """A shallow copy that shares weights and hooks, so that the user's own config is never touched."""
    if not any(hasattr(part, "is_causal") for part in module.modules()):
        return module
    clone = copy.copy(module)
    clone._modules = {name: part and _with_config(part, config) for name, part in module._modules.items()}
    if hasattr(clone, "config"):
        clone.config = config
    return clone
