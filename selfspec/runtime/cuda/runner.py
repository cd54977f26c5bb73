"""The Triton runner: a Llama-shaped layer in 13 launches, where its own modules take over 40.

The products stay with the model's linear modules, so LoRA and quantised weights work as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.runtime.cuda.attention import Visible, attend
from selfspec.runtime.cuda.rowwise import add_and_normalize, gate, rotate_and_store
from selfspec.runtime.family import Anatomy
from selfspec.runtime.native import NativeRunner, Stack
from selfspec.runtime.store import Span, Store


class TritonRunner(NativeRunner):
    reads_whole_extent = False

    def _stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return _TritonStack(self.anatomy, layers, first)

    def normalizer(self, norm: nn.Module) -> Callable[[Tensor], Tensor]:
        def normalize(hidden: Tensor) -> Tensor:
            with torch.cuda.device_of(hidden):
                return add_and_normalize(hidden, None, norm)[1]

        return normalize


class _TritonStack:
    def __init__(self, anatomy: Anatomy, layers: Sequence[Any], first: int) -> None:
        self.anatomy, self.layers, self.first = anatomy, list(layers), first
        self.windows = [anatomy.window(index) for index in range(first, first + len(layers))]

    def __call__(self, hidden: Tensor, span: Span, store: Store, keys_only: bool = False) -> Tensor:
        if span.extent > store.capacity or len(hidden) != len(store.rows):
            raise RuntimeError("The pass does not fit the cache.")  # the kernels would not notice
        span = replace(span, positions=span.positions.contiguous(), slots=span.slots.contiguous())
        visible, branch = {window: Visible.of(span, window) for window in set(self.windows)}, None
        with torch.cuda.device_of(hidden):  # Triton launches on the current device
            for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True), self.first):
                attention, mlp, (keys, values) = layer.self_attn, layer.mlp, store.layer(index)
                hidden, normed = add_and_normalize(hidden, branch, layer.input_layernorm)
                projected = [attention.q_proj(normed), attention.k_proj(normed), attention.v_proj(normed)]
                queries = rotate_and_store(projected, attention, self.anatomy.rotary, span, keys, values)
                if keys_only and layer is self.layers[-1]:
                    return hidden
                branch = attention.o_proj(attend(queries, keys, values, visible[window], attention.scaling))
                hidden, normed = add_and_normalize(hidden, branch, layer.post_attention_layernorm)
                branch = mlp.down_proj(gate(mlp.gate_proj(normed), mlp.up_proj(normed)))
        return hidden if branch is None else hidden + branch
