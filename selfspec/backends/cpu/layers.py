"""A whole stack of Llama-shaped layers in one call to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.backends.cache import SlotCache
from selfspec.backends.cpu.linears import Linears, kernel_matrix
from selfspec.engine.tree import PassLayout
from selfspec.kernel.library import call_settings, check, ffi, pointer
from selfspec.kernel.matrices import is_drafting
from selfspec.models.parts import ModelParts


def _linears(layer: Any) -> list[nn.Module]:
    attention, mlp = layer.self_attn, layer.mlp
    projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return [*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def is_fusable(layer: nn.Module) -> bool:
    return all(map(kernel_matrix, _linears(layer)))


class KernelStack:
    def __init__(
        self, library: Any, parts: ModelParts, rotations: Callable[[int], Tensor], layers: Sequence[Any], first: int
    ) -> None:
        self.library, self.rotations, self.first, self.linears = library, rotations, first, Linears()
        self.layers = list(layers)  # the structs point into these
        self.head_shape = (parts.shapes[0].heads, parts.shapes[0].key_size)
        self._windows = list(map(parts.window, range(first, first + len(layers))))
        self._structs: dict[bool, Any] = {}

    @property
    def structs(self) -> Any:
        """Of the weights in use: the model's own, or their 4-bit copies."""
        if (drafting := is_drafting()) not in self._structs:
            self._structs[drafting] = ffi.new("Layer[]", list(map(self._describe, self.layers, self._windows)))
        return self._structs[drafting]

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
        check(self.library.run_layers(self.structs, len(self.layers), *arguments))
        return hidden

    def _describe(self, layer: Any, window: int | None) -> list[Any]:
        attention, matrices = layer.self_attn, list(map(self.linears.describe, _linears(layer)))
        head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        width = (matrices[0].inputs,)
        return [
            *matrices,
            *(pointer(norm.weight, width) for norm in (layer.input_layernorm, layer.post_attention_layernorm)),
            *(pointer(norm and norm.weight, (attention.head_dim,)) for norm in head_norms),
            *(attention.head_dim, window or 0, layer.input_layernorm.variance_epsilon, attention.scaling),
        ]
