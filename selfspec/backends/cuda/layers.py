"""A Llama-shaped layer in 13 launches, where its own modules take over 40.

The products stay with the model's linear modules, so LoRA and quantised weights work as they are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cache import SlotCache
from selfspec.backends.cuda.attention import Visible, attend
from selfspec.backends.cuda.rowwise import add_and_normalize, gate, rotate_and_store
from selfspec.engine.tree import PassLayout
from selfspec.models.parts import ModelParts


class TritonStack:
    def __init__(self, parts: ModelParts, layers: Sequence[Any], first: int) -> None:
        self.parts, self.layers, self.first = parts, list(layers), first
        self.windows = [parts.window(index) for index in range(first, first + len(layers))]

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: SlotCache, keys_only: bool = False) -> Tensor:
        if layout.extent > cache.capacity or len(hidden) != len(cache.rows):
            raise RuntimeError("The pass does not fit the cache.")  # the kernels would not notice
        layout = replace(layout, positions=layout.positions.contiguous(), slots=layout.slots.contiguous())
        visible, branch = {window: Visible.of(layout, window) for window in set(self.windows)}, None
        with torch.cuda.device_of(hidden):  # Triton launches on the current device
            for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True), self.first):
                attention, mlp, (keys, values) = layer.self_attn, layer.mlp, cache.layer(index)
                hidden, normed = add_and_normalize(hidden, branch, layer.input_layernorm)
                projected = [attention.q_proj(normed), attention.k_proj(normed), attention.v_proj(normed)]
                queries = rotate_and_store(projected, attention, self.parts.rotary, layout, keys, values)
                if keys_only and layer is self.layers[-1]:
                    return hidden
                branch = attention.o_proj(attend(queries, keys, values, visible[window], attention.scaling))
                hidden, normed = add_and_normalize(hidden, branch, layer.post_attention_layernorm)
                branch = mlp.down_proj(gate(mlp.gate_proj(normed), mlp.up_proj(normed)))
        return hidden if branch is None else hidden + branch
