"""The CPU kernel's backend. Each step of a round is one call.

Streaming the weights empties the CPU's caches, so every small tensor operation between two products starts cold.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.backends.cpu.layers import KernelStack
from selfspec.backends.cpu.limits import epsilon, fits_kernel, weight_offset
from selfspec.backends.cpu.linears import kernel_matrix
from selfspec.backends.cpu.rotations import Rotations
from selfspec.engine.backend import Backend, DraftStep, Options
from selfspec.engine.cache import FINAL, KVCache
from selfspec.engine.layers import Stack
from selfspec.engine.tree import Tree
from selfspec.engine.vocabulary import DraftVocabulary
from selfspec.kernel.library import check, count_threads, ffi, load_library, pointer
from selfspec.kernel.matrices import KernelMatrix, is_drafting
from selfspec.models.parts import ModelParts
from selfspec.models.weights import in_use


class KernelCache(KVCache):
    def keep(self, paths: Tensor | None) -> None:
        if paths is not None:
            rows, paths = len(self.rows), paths.contiguous()
            moves = pointer(self.lengths, (rows, 1), torch.long), pointer(paths, (rows, paths.shape[1]), torch.long)
            for tensor in self.tensors:
                load_library().keep(pointer(tensor, tensor.shape), *tensor.shape, *moves, paths.shape[1])


class CpuBackend(Backend):
    tuning_name = "FusedRunner"
    cache_type = KernelCache
    notice = None

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return fits_kernel(parts)

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.library = load_library()
        self.rotations = Rotations(parts)
        super().__init__(parts, options)
        self.traits = replace(self.traits, same_bits_in_any_tree=True)
        self._layers = KernelStack(self.library, parts, self.rotations, parts.layers, 0)
        self._holds_ends = (
            bool(kernel_matrix(parts.embedding) and kernel_matrix(parts.lm_head)) and not parts.logit_cap
        )
        self._models: dict[bool, Any] = {}

    @property
    def _model(self) -> Any:
        """Of the weights in use, as `KernelStack.structs`."""
        if (drafting := is_drafting()) not in self._models:
            parts, describe = self.parts, self._layers.linears.describe
            ends = describe(parts.embedding, is_lookup=True), describe(parts.lm_head)
            norm = pointer(parts.norm.weight, (parts.config.hidden_size,))
            scale = getattr(in_use(parts.embedding), "scalar_embed_scale", 1) * (parts.embedding_multiplier or 1)
            self._models[drafting] = ffi.new("Model *", [*ends, self._layers.structs, norm, parts.depth, scale])
        return self._models[drafting]

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return KernelStack(self.library, self.parts, self.rotations, layers, first)

    def normalizer(self, norm: Any) -> Callable[[Tensor], Tensor]:
        def normalize(x: Tensor) -> Tensor:
            x, size = x.contiguous(), x.shape[-1]
            y = torch.empty_like(x)
            arrays = pointer(y, x.shape), pointer(x, x.shape), pointer(norm.weight, (size,))
            self.library.normalize(*arrays, x.numel() // size, size, epsilon(norm), weight_offset(norm))
            return y

        return normalize

    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        self.rotations.follow_model()  # a call starts here
        return super().new_cache(rows, slots, taps, heads)

    def fused_draft_step(
        self, fuse: nn.Module, layer: Stack, vocabulary: DraftVocabulary, prefix_only: bool
    ) -> DraftStep | None:
        if not self._holds_ends:
            return None
        matrix, words = vars(fuse)["matrix"], vocabulary.weights
        assert isinstance(words, KernelMatrix) and isinstance(layer, KernelStack)
        bias = pointer(vocabulary.bias, vocabulary.tokens.shape)
        struct = ffi.new("Head *", [matrix.struct[0], words.struct[0], layer.structs, bias, prefix_only])

        def step(tree: Tree, cache: KVCache, start: int, redo: int) -> Tensor:
            shape = (tree.size - start, struct.vocabulary.outputs)
            return self.call(self.library.run_head, tree, cache, start or -redo, shape, struct)

        return step

    def verify(self, tree: Tree, cache: KVCache, nodes_done: int = 0) -> Tensor:
        if not self._holds_ends or len(cache.taps) > 1:
            return super().verify(tree, cache, nodes_done)
        return self.call(self.library.run_rest, tree, cache, nodes_done, (tree.size, self._model.lm_head.outputs))

    def call(self, step: Any, tree: Tree, cache: KVCache, start: int, shape: tuple[int, int], *more: Any) -> Tensor:
        """One of the kernel's steps, which writes logits of `shape` for each row."""
        (keys,), (values,), (rows, nodes) = cache.keys, cache.values, tree.tokens.shape
        if cache.extent > cache.capacity:
            raise RuntimeError("The round does not fit the cache.")  # C would not notice
        layers, (heads, size) = self.parts.depth + len(cache.taps), self._layers.head_shape
        tokens, parents, rotations = (
            tree.tokens.contiguous(),
            tree.parents.contiguous(),
            self.rotations.up_to(cache.extent),
        )
        states = (1, rows, 1, cache.capacity, self.parts.config.hidden_size)
        layout = [
            *(rows, 0, nodes, cache.extent, ffi.NULL, ffi.NULL, ffi.NULL, ffi.NULL),
            pointer(cache.gap, (rows,), torch.long),
            pointer(rotations, (len(rotations), self.rotations.size)),
            *(pointer(part, (layers, rows, heads, cache.capacity, size)) for part in (keys, values)),
            *keys.stride()[:3],
        ]
        struct = [
            layout,
            # With no head there is one state, which holds the embeddings until the last layer's output replaces them.
            *(pointer(cache.states[index], states) for index in (-1, FINAL)),
            *(cache.capacity, max(cache.taps, default=0), pointer(cache.lengths, (rows, 1), torch.long)),
            *(pointer(array, (rows, nodes), torch.long) for array in (tokens, parents)),
        ]
        logits = torch.empty(rows, *shape, dtype=torch.float32, device="cpu")
        arguments = (start, count_threads(), pointer(logits, logits.shape), *more)
        check(step(self._model, ffi.new("Tree *", struct), *arguments))
        return self.parts.shape_logits(logits)
