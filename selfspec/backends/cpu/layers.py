"""A whole stack of layers in one call to the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cpu.limits import GELU, activation, epsilon, weight_offset
from selfspec.backends.cpu.linears import Linears
from selfspec.backends.cpu.rotations import Rotations
from selfspec.engine.cache import KVCache
from selfspec.engine.tree import PassLayout
from selfspec.kernel.library import call_settings, check, ffi, pointer
from selfspec.kernel.matrices import is_drafting
from selfspec.models.parts import ModelParts

# The kernel's name for each of a layer's matrices. Phi's fused ones stand in the place of their first part.
MATRICES = {
    **{"q_proj": "query", "k_proj": "key", "v_proj": "value", "qkv_proj": "query", "o_proj": "output"},
    **{"gate_proj": "gate", "up_proj": "up", "gate_up_proj": "gate", "down_proj": "down"},
}
NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
SANDWICH_NORMS = {  # Gemma 3 also norms what each branch gives
    **{"input_layernorm": "attention_norm", "post_attention_layernorm": "attention_output_norm"},
    **{"pre_feedforward_layernorm": "mlp_norm", "post_feedforward_layernorm": "mlp_output_norm"},
}


class KernelStack:
    def __init__(
        self, library: Any, parts: ModelParts, rotations: Rotations, layers: Sequence[Any], first: int
    ) -> None:
        self.library, self.parts, self.rotations, self.first, self.linears = (
            library,
            parts,
            rotations,
            first,
            Linears(),
        )
        self.layers = list(layers)  # the structs point into these
        self.head_shape = (parts.shapes[0].heads, parts.shapes[0].key_size)
        self._structs: dict[bool, Any] = {}

    @property
    def structs(self) -> Any:
        """Of the weights in use: the model's own, or their 4-bit copies."""
        if (drafting := is_drafting()) not in self._structs:
            self._structs[drafting] = ffi.new(
                "Layer[]", [self._describe(*pair) for pair in enumerate(self.layers, self.first)]
            )
        return self._structs[drafting]

    def __call__(self, hidden: Tensor, layout: PassLayout, cache: KVCache, keys_only: bool = False) -> Tensor:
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
        rotations = self.rotations.up_to(layout.extent)
        struct = [
            *(rows, tokens, nodes, layout.extent),
            *(pointer(array, (rows, tokens), torch.long) for array in (positions, slots, prefix)),
            pointer(branch, (rows, tokens, nodes), torch.bool),
            pointer(layout.first, (rows,), torch.long),
            pointer(rotations, (len(rotations), self.rotations.size)),
            *(pointer(part[0], (heads, cache.capacity, size)) for part in (keys, values)),
            *cache.keys[0].stride()[:3],
        ]
        states = pointer(hidden, (rows, tokens, self.structs[0].query.inputs))
        arguments = (states, ffi.new("PassLayout *", struct), keys_only, *call_settings())
        check(self.library.run_layers(self.structs, len(self.layers), *arguments))
        return hidden

    def _describe(self, index: int, layer: Any) -> dict[str, Any]:
        attention, (heads, size), norm = layer.self_attn, self.head_shape, layer.input_layernorm
        inner = dict(attention.named_children()) | dict(layer.mlp.named_children())
        norms = SANDWICH_NORMS if hasattr(layer, "pre_feedforward_layernorm") else NORMS
        start, rotated = self.rotations.columns(index)
        return {
            **{field: self.linears.describe(inner[name]) for name, field in MATRICES.items() if name in inner},
            **{field: pointer(getattr(layer, name).weight, norm.weight.shape) for name, field in norms.items()},
            "query_norm": pointer(inner["q_norm"].weight if "q_norm" in inner else None, (size,)),
            "key_norm": pointer(inner["k_norm"].weight if "k_norm" in inner else None, (size,)),
            "head_size": size,
            "key_heads": heads,
            "window": self.parts.window(index) or 0,
            "rotated": rotated if getattr(attention, "use_rope", True) else 0,
            "rotation_start": start,
            "rotation_stride": self.rotations.size,
            "has_gelu": activation(self.parts) == GELU,
            "epsilon": epsilon(norm),
            "norm_offset": weight_offset(norm),
            "scaling": attention.scaling,
            "branch_scale": getattr(layer, "residual_multiplier", 1),
        }
