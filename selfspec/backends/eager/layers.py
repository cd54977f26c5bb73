"""Runs the model's own layer modules over our cache, so it serves any family, device and weight format."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import PassLayout
from selfspec.hf.attention import CausalMask, additive_mask, private_config
from selfspec.hf.kinds import LayerKind
from selfspec.hf.parts import ModelParts, layer_output
from selfspec.utils.compat import set_forward


@dataclass
class Writer:
    """Gives a layer all that it needs of a cache."""

    parts: ModelParts
    cache: KVCache
    index: int
    layout: PassLayout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.write(self.index, self.layout.slots, keys, values)
        return self.entries(self.index)

    def entries(self, index: int) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.layer(index)
        return keys[:, :, : self.layout.extent], values[:, :, : self.layout.extent]

    def get_seq_length(self, *args: Any) -> Tensor | int:
        """Llama 4 adds 0, 1, 2, ... to this for its positions. A batch never gets far enough for them to matter."""
        if self.parts.column_threshold is None:
            raise TypeError("a layer counts the cache's tokens")
        positions = self.layout.positions
        if len(positions) > 1:
            return 0
        device = self.parts.kind(self.index).shape.device  # type: ignore[union-attr]
        return positions[0].to(device) - torch.arange(positions.shape[1], device=device)


class ModuleStack:
    """Runs consecutive layers. `adapt` may give each a stand-in."""

    writer_type: Callable[..., Writer] = Writer

    def __init__(
        self, parts: ModelParts, layers: Sequence[nn.Module], first: int, adapt: Callable[[nn.Module], nn.Module]
    ) -> None:
        self.parts = parts
        self.first = first
        config = private_config(parts)

        def configure(clone: Any) -> None:
            if hasattr(clone, "config"):
                clone.config = config

        self.layers = [
            adapt(with_clones(layer, lambda part: hasattr(part, "is_causal"), configure)) for layer in layers
        ]

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: KVCache, keys_only: bool = False) -> Tensor:
        parts = self.parts
        by_kind = {}
        layer_inputs = parts.layer_inputs(layout.tokens) if self.first < parts.depth else None
        for index, layer in enumerate(self.layers, self.first):
            kind = parts.kind(index)
            writer = self.writer_type(parts, cache, index, layout)
            key = (kind.name, kind.window)
            if key not in by_kind:
                positions = layout.positions.to(hidden.device)
                by_kind[key] = parts.layer_arguments(positions, parts.rotations(hidden, positions, index))
                by_kind[key]["attention_mask"] = None if kind.keys_of is None else _mask(layout, kind, hidden)
            arguments = by_kind[key] | {parts.cache_keyword: writer}
            if kind.keys_of is not None and not kind.shape:
                arguments["shared_kv_states"] = {kind.name: writer.entries(kind.keys_of)}
            if layer_inputs is not None:
                arguments["per_layer_input"] = layer_inputs[:, :, index]
            hidden = layer_output(layer(hidden, **arguments))
        return hidden


def visible(layout: PassLayout, window: int | None, is_chunked: bool = False) -> Tensor:
    """Marks the slots that each token sees, [batch, tokens, extent]."""
    slots = torch.arange(layout.extent, device=layout.slots.device)
    sees = slots < layout.prefix[..., None]
    if layout.branch is not None:
        node = slots - layout.prefix[..., None]
        nodes = layout.branch.shape[-1]
        sees = sees | (layout.branch.gather(-1, node.clamp(0, nodes - 1)) & (node < nodes))
    if window is not None:
        # The window counts positions, and a token's n-th visible slot holds position n.
        positions = layout.positions[..., None]
        ranks = slots + 1 if layout.branch is None else sees.cumsum(-1)
        start = positions - positions % window if is_chunked else positions + 1 - window
        sees = sees & (ranks > start)
    if layout.first is not None:
        sees = sees & (slots >= torch.minimum(layout.first[:, None], layout.slots)[..., None])
    return sees


def _mask(layout: PassLayout, kind: LayerKind, like: Tensor) -> Tensor:
    """A merely causal mask says so. A family that alters its mask makes a new tensor, which does not."""
    is_causal = layout.ends_the_text and layout.extent <= (kind.window or layout.extent)

    def build() -> Tensor:
        mask = additive_mask(visible(layout, kind.window, kind.is_chunked), like)
        if is_causal:
            vars(mask)["is_causal"] = True
        return mask

    return CausalMask.of(build) if is_causal and like.is_cuda else build()


def with_clones(module: Any, is_wanted: Callable[[nn.Module], bool], change: Callable[[nn.Module], None]) -> nn.Module:
    """Changes shallow copies of the wanted parts and of those around them. The user's own are never touched."""
    if not any(map(is_wanted, module.modules())):
        return module
    clone = copy.copy(module)
    clone._modules = {name: part and with_clones(part, is_wanted, change) for name, part in module._modules.items()}
    set_forward(clone, type(clone).forward)
    change(clone)
    return clone
