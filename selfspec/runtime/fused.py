"""The fused runner: a whole stack of Llama-shaped layers in one call to the CPU kernel."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.runtime.changes import is_hooked
from selfspec.runtime.family import Anatomy
from selfspec.runtime.kernel.library import CLayer, CSpan, address, call_settings, load_library
from selfspec.runtime.matrices import PanelMatrix
from selfspec.runtime.native import NativeRunner, Stack
from selfspec.runtime.store import Layout, Span, Store


def _matrices(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    return [vars(linear).get("matrix") for linear in (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


def can_fuse(anatomy: Anatomy) -> bool:
    if not anatomy.is_llama_shaped():
        return False
    fits_vectors = anatomy.config.hidden_size % 8 == 0 and anatomy.layers[0].self_attn.head_dim % 8 == 0
    parts = [anatomy.norm, *anatomy.layers.modules()]
    norms = [part for part in parts if hasattr(part, "variance_epsilon")]
    plain_norms = {(norm.variance_epsilon, norm.weight.dtype) for norm in norms} == {
        (norms[0].variance_epsilon, torch.float32)
    }
    return fits_vectors and plain_norms and all(map(is_fusable, anatomy.layers)) and not any(map(is_hooked, parts))


def is_fusable(layer: nn.Module) -> bool:
    *_, gate, up, _ = matrices = _matrices(layer)
    return all(isinstance(matrix, PanelMatrix) for matrix in matrices) and gate.panels.dtype == up.panels.dtype


class FusedRunner(NativeRunner):
    def __init__(self, anatomy: Anatomy, layouts: Sequence[Layout]) -> None:
        library = load_library()
        assert library is not None
        self.library = library
        self._rotations = self._frequencies = torch.empty(0, dtype=torch.float32)
        super().__init__(anatomy, layouts)

    def _stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return FusedStack(self, layers, first) if all(map(is_fusable, layers)) else super()._stack(layers, first)

    def new_store(self, *arguments: Any, **keywords: Any) -> Store:
        """A call starts here, and the user may have scaled the rotary frequencies in place since the last."""
        if not torch.equal(self._frequencies, frequencies := self.anatomy.rotary.inv_freq.float()):
            self._rotations, self._frequencies = self._rotations[:0], frequencies.clone()
        return super().new_store(*arguments, **keywords)

    def normalizer(self, norm: Any) -> Callable[[Tensor], Tensor]:
        weight, epsilon = norm.weight, norm.variance_epsilon

        def normalize(x: Tensor) -> Tensor:
            x, size = x.contiguous(), x.shape[-1]
            y = torch.empty_like(x)
            self.library.normalize(
                address(y), address(x), address(weight, size=size), x.numel() // size, size, epsilon
            )
            return y

        return normalize

    def rotations(self, positions: int) -> Tensor:
        """[position, cos and sin, head size / 2], from the model's own module, so rope scaling comes for free."""
        if self._rotations.shape[0] < positions:
            cos, sin = self.anatomy.rotary(self._rotations, torch.arange(2 * positions)[None])
            half = cos.shape[-1] // 2
            self._rotations = torch.stack([cos[0, :, :half], sin[0, :, :half]], dim=1)
        return self._rotations


class FusedStack:
    def __init__(self, runner: FusedRunner, layers: Sequence[nn.Module], first: int) -> None:
        self.runner, self.first = runner, first
        self.layers = list(layers)  # the structs point into these
        windows = map(runner.anatomy.window, range(first, first + len(layers)))
        self.structs = (CLayer * len(layers))(*map(_describe, layers, windows))

    def __call__(self, hidden: Tensor, span: Span, store: Store, keys_only: bool = False) -> Tensor:
        block, offset = store.address[self.first]
        keys, values = store.keys[block], store.values[block]
        if span.extent > keys.shape[3] or hidden.shape[0] != keys.shape[1] or keys.dtype != torch.float32:
            raise RuntimeError("The pass does not fit the cache.")  # C would not notice
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        given = (span.positions, span.slots, span.prefix, span.branch, span.first, self.runner.rotations(span.extent))
        arrays = [None if array is None else array.contiguous() for array in given]
        dtypes = (torch.long, torch.long, torch.long, torch.bool, torch.long, torch.float32)
        skipped = offset * keys.stride(0) * keys.itemsize
        struct = CSpan(
            *hidden.shape[:2],
            0 if span.branch is None else span.branch.shape[2],
            span.extent,
            *map(address, arrays, dtypes),
            keys.data_ptr() + skipped,
            values.data_ptr() + skipped,
            *keys.stride()[:3],
        )
        run = self.runner.library.run_layers
        if not run(self.structs, len(self.layers), address(hidden), ctypes.byref(struct), keys_only, *call_settings()):
            raise MemoryError("No memory left for the CPU kernel's activations.")
        return hidden


def _describe(layer: Any, window: int | None) -> CLayer:
    attention = layer.self_attn
    head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    norms = (layer.input_layernorm, layer.post_attention_layernorm, *head_norms)
    sizes = (*[attention.q_proj.in_features] * 2, *[attention.head_dim] * 2)
    return CLayer(
        *(matrix.struct for matrix in _matrices(layer)),
        *(address(norm and norm.weight, size=size) for norm, size in zip(norms, sizes, strict=True)),
        attention.head_dim,
        window or 0,
        layer.input_layernorm.variance_epsilon,
        attention.scaling,
    )
