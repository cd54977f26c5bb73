"""A whole stack of Llama-shaped layers in one call to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.backends.cache import SlotCache
from selfspec.engine.tree import PassLayout
from selfspec.kernel.library import NO_MEMORY, call_settings, ffi, pointer
from selfspec.kernel.matrices import PanelMatrix
from selfspec.models.parts import ModelParts


def _matrices(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    return [vars(linear).get("matrix") for linear in (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


def is_fusable(layer: nn.Module) -> bool:
    *_, gate, up, _ = matrices = _matrices(layer)
    return all(isinstance(matrix, PanelMatrix) for matrix in matrices) and gate.panels.dtype == up.panels.dtype


class KernelStack:
    def __init__(
        self, library: Any, parts: ModelParts, rotations: Callable[[int], Tensor], layers: Sequence[Any], first: int
    ) -> None:
        self.library, self.rotations, self.first = library, rotations, first
        self.layers = list(layers)  # the structs point into these
        self.head_shape = (parts.shapes[0].heads, parts.shapes[0].key_size)
        windows = map(parts.window, range(first, first + len(layers)))
        self.structs = ffi.new("Layer[]", list(map(_describe, layers, windows)))

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: SlotCache, keys_only: bool = False) -> Tensor:
        (rows, tokens, _), (heads, size) = hidden.shape, self.head_shape
        keys, values = cache.layer(self.first)
        if layout.extent > cache.capacity or rows != len(keys):
            raise RuntimeError("The pass does not fit the cache.")  # C would not notice
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        nodes = 0 if layout.branch is None else layout.branch.shape[2]
        positions, slots, prefix, branch = (
            None if array is None else array.contiguous()
            for array in (layout.positions, layout.slots, layout.prefix, layout.branch)
        )
        rotations = self.rotations(layout.extent)
        struct = [
            *(rows, tokens, nodes, layout.extent),
            *(pointer(array, (rows, tokens), torch.long) for array in (positions, slots, prefix)),
            pointer(branch, (rows, tokens, nodes), torch.bool),
            pointer(layout.first, (rows,), torch.long),
            pointer(rotations, (len(rotations), 2, size // 2)),
            *(pointer(part[0], (heads, cache.capacity, size)) for part in (keys, values)),
            *cache.keys[0].stride()[:3],
        ]
        states = pointer(hidden, (rows, tokens, self.structs[0].query.inputs))
        arguments = (states, ffi.new("PassLayout *", struct), keys_only, *call_settings())
        if not self.library.run_layers(self.structs, len(self.layers), *arguments):
            raise MemoryError(NO_MEMORY)
        return hidden


def _describe(layer: Any, window: int | None) -> list[Any]:
    attention = layer.self_attn
    head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    width = (attention.q_proj.in_features,)
    return [
        *(matrix.struct[0] for matrix in _matrices(layer)),
        *(pointer(norm.weight, width) for norm in (layer.input_layernorm, layer.post_attention_layernorm)),
        *(pointer(norm and norm.weight, (attention.head_dim,)) for norm in head_norms),
        *(attention.head_dim, window or 0, layer.input_layernorm.variance_epsilon, attention.scaling),
    ]
