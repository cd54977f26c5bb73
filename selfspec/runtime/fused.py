"""The fused runner: a whole stack of Llama-shaped layers in one call to the CPU kernel."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.runtime.family import Anatomy
from selfspec.runtime.kernel.library import CLayer, CSpan, call_settings, load_library
from selfspec.runtime.matrices import PanelMatrix
from selfspec.runtime.native import NativeRunner, Stack
from selfspec.runtime.store import Layout, Span, Store


def _matrices(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    return [getattr(linear, "matrix", None) for linear in (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


def can_fuse(anatomy: Anatomy) -> bool:
    if not anatomy.is_llama_shaped():
        return False
    fits_vectors = anatomy.config.hidden_size % 8 == 0 and anatomy.layers[0].self_attn.head_dim % 8 == 0
    return fits_vectors and all(is_fusable(layer) for layer in anatomy.layers)


def is_fusable(layer: nn.Module) -> bool:
    *_, gate, up, _ = matrices = _matrices(layer)
    return all(isinstance(matrix, PanelMatrix) for matrix in matrices) and gate.panels.dtype == up.panels.dtype


class FusedRunner(NativeRunner):
    def __init__(self, anatomy: Anatomy, layouts: Sequence[Layout]) -> None:
        library = load_library()
        assert library is not None
        self.library = library
        self._rotations = torch.empty(0)
        super().__init__(anatomy, layouts)

    def _stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return FusedStack(self, layers, first) if all(map(is_fusable, layers)) else super()._stack(layers, first)

    def normalizer(self, norm: Any) -> Callable[[Tensor], Tensor]:
        weight, epsilon = norm.weight, norm.variance_epsilon

        def normalize(x: Tensor) -> Tensor:
            x, size = x.contiguous(), x.shape[-1]
            y = torch.empty_like(x)
            self.library.normalize(y.data_ptr(), x.data_ptr(), weight.data_ptr(), x.numel() // size, size, epsilon)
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
        if span.extent > keys.shape[3] or hidden.shape[0] != keys.shape[1] or hidden.dtype != torch.float32:
            raise RuntimeError("The pass does not fit the cache.")  # C would not notice
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        given = (span.positions, span.slots, span.prefix, span.branch, span.first, self.runner.rotations(span.extent))
        arrays = [None if array is None else array.contiguous() for array in given]
        skipped = offset * keys.stride(0) * keys.itemsize
        struct = CSpan(
            *hidden.shape[:2],
            0 if span.branch is None else span.branch.shape[2],
            span.extent,
            *map(address, arrays),
            keys.data_ptr() + skipped,
            values.data_ptr() + skipped,
            *keys.stride()[:3],
        )
        run = self.runner.library.run_layers
        if not run(
            self.structs, len(self.layers), hidden.data_ptr(), ctypes.byref(struct), keys_only, *call_settings()
        ):
            raise MemoryError("No memory left for the CPU kernel's activations.")
        return hidden


def _describe(layer: Any, window: int | None) -> CLayer:
    attention = layer.self_attn
    head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    norms = (layer.input_layernorm, layer.post_attention_layernorm, *head_norms)
    return CLayer(
        *(matrix.struct for matrix in _matrices(layer)),
        *(address(norm and norm.weight) for norm in norms),
        attention.head_dim,
        window or 0,
        layer.input_layernorm.variance_epsilon,
        attention.scaling,
    )


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
