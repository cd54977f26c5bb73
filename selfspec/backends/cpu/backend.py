"""The CPU kernel's backend. Each step of a round is one call.

Streaming the weights empties the CPU's caches, so every small tensor operation between two products starts cold.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.backends.cache import FINAL, SlotCache
from selfspec.backends.cpu.layers import KernelStack, is_fusable
from selfspec.backends.cpu.linears import kernel_matrix
from selfspec.backends.heads import LoadedHeads
from selfspec.backends.layers import Stack
from selfspec.backends.modules import ModuleBackend, Options
from selfspec.engine.tree import Tree
from selfspec.heads.exit import ExitHead
from selfspec.kernel.library import check, count_threads, ffi, load_library, pointer
from selfspec.kernel.matrices import KernelMatrix, is_drafting
from selfspec.models.changes import is_hooked
from selfspec.models.parts import ModelParts


class KernelCache(SlotCache):
    def keep(self, paths: Tensor | None) -> None:
        if paths is not None:
            rows, paths = len(self.rows), paths.contiguous()
            moves = pointer(self.lengths, (rows, 1), torch.long), pointer(paths, (rows, paths.shape[1]), torch.long)
            for tensor in self.tensors:
                load_library().keep(pointer(tensor, tensor.shape), *tensor.shape, *moves, paths.shape[1])


class CpuBackend(ModuleBackend):
    tuning_name = "FusedRunner"
    cache_type = KernelCache
    notice = None

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        if not (parts.is_llama_shaped() and all(map(is_fusable, parts.layers))):
            return False
        modules = [parts.norm, *parts.layers.modules()]
        norms = {(part.variance_epsilon, part.weight.dtype) for part in modules if hasattr(part, "variance_epsilon")}
        fits_vectors = parts.config.hidden_size % 8 == 0 and parts.shapes[0].key_size % 8 == 0
        return fits_vectors and [dtype for _, dtype in norms] == [torch.float32] and not any(map(is_hooked, modules))

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.library = load_library()
        self._rotations = self._frequencies = torch.empty(0, dtype=torch.float32)
        super().__init__(parts, options)
        self.traits = replace(self.traits, same_bits_in_any_tree=True)
        self._layers = KernelStack(self.library, parts, self.rotations, parts.layers, 0)
        self._holds_ends = bool(kernel_matrix(parts.embedding) and kernel_matrix(parts.lm_head))
        self._models: dict[bool, Any] = {}

    @property
    def _model(self) -> Any:
        """Of the weights in use, as `KernelStack.structs`."""
        if (drafting := is_drafting()) not in self._models:
            parts, describe = self.parts, self._layers.linears.describe
            ends = describe(parts.embedding, is_lookup=True), describe(parts.lm_head)
            norm = pointer(parts.norm.weight, (parts.config.hidden_size,))
            self._models[drafting] = ffi.new("Model *", [*ends, self._layers.structs, norm, parts.depth])
        return self._models[drafting]

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return KernelStack(self.library, self.parts, self.rotations, layers, first)

    def normalizer(self, norm: Any) -> Callable[[Tensor], Tensor]:
        def normalize(x: Tensor) -> Tensor:
            x, size = x.contiguous(), x.shape[-1]
            y = torch.empty_like(x)
            arrays = pointer(y, x.shape), pointer(x, x.shape), pointer(norm.weight, (size,))
            self.library.normalize(*arrays, x.numel() // size, size, norm.variance_epsilon)
            return y

        return normalize

    def new_cache(self, rows: int, slots: int, exits: Sequence[int] = (), heads: bool = True) -> SlotCache:
        """A call starts here, and the user may have scaled the rotary frequencies in place since the last."""
        if not torch.equal(self._frequencies, frequencies := self.parts.rotary.inv_freq.float()):
            self._rotations, self._frequencies = self._rotations[:0], frequencies.clone()
        return super().new_cache(rows, slots, exits, heads)

    def rotations(self, positions: int) -> Tensor:
        """[position, cos and sin, head size / 2], from the model's own module, so rope scaling comes for free."""
        if self._rotations.shape[0] < positions:
            cos, sin = self.parts.rotary(self._rotations, torch.arange(2 * positions)[None])
            half = cos.shape[-1] // 2
            self._rotations = torch.stack([cos[0, :, :half], sin[0, :, :half]], dim=1)
        return self._rotations

    def _new_heads(self, *arguments: Any) -> LoadedHeads:
        heads = super()._new_heads(*arguments)
        is_known = [type(head) for _, head in heads.modules] == [ExitHead]
        return KernelHeads(heads) if self._holds_ends and is_known else heads

    def verify(self, tree: Tree, cache: SlotCache, nodes_done: int = 0) -> Tensor:
        if not self._holds_ends or len(cache.exits) > 1:
            return super().verify(tree, cache, nodes_done)
        return self.call(self.library.run_rest, tree, cache, nodes_done, (tree.size, self._model.lm_head.outputs))

    def call(self, step: Any, tree: Tree, cache: SlotCache, start: int, shape: tuple[int, int], *more: Any) -> Tensor:
        """One of the kernel's steps, which writes logits of `shape` for each row."""
        (keys,), (values,), (rows, nodes) = cache.keys, cache.values, tree.tokens.shape
        if cache.extent > cache.capacity:
            raise RuntimeError("The round does not fit the cache.")  # C would not notice
        layers, (heads, size) = self.parts.depth + len(cache.exits), self._layers.head_shape
        tokens, parents, rotations = tree.tokens.contiguous(), tree.parents.contiguous(), self.rotations(cache.extent)
        states = (1, rows, 1, cache.capacity, self.parts.config.hidden_size)
        layout = [
            *(rows, 0, nodes, cache.extent, ffi.NULL, ffi.NULL, ffi.NULL, ffi.NULL),
            pointer(cache.gap, (rows,), torch.long),
            pointer(rotations, (len(rotations), 2, size // 2)),
            *(pointer(part, (layers, rows, heads, cache.capacity, size)) for part in (keys, values)),
            *keys.stride()[:3],
        ]
        struct = [
            layout,
            # With no head there is one state, which holds the embeddings until the last layer's output replaces them.
            *(pointer(cache.states[index], states) for index in (-1, FINAL)),
            *(cache.capacity, max(cache.exits, default=0), pointer(cache.lengths, (rows, 1), torch.long)),
            *(pointer(array, (rows, nodes), torch.long) for array in (tokens, parents)),
        ]
        logits = torch.empty(rows, *shape, dtype=torch.float32, device="cpu")
        arguments = (start, count_threads(), pointer(logits, logits.shape), *more)
        check(step(self._model, ffi.new("Tree *", struct), *arguments))
        return logits


class KernelHeads(LoadedHeads):
    """One exit head, with the C version of its forward."""

    def __init__(self, heads: LoadedHeads) -> None:
        vars(self).update(vars(heads))
        ((_, head),), words = self.modules, self.vocabulary
        assert isinstance(words.weights, KernelMatrix)
        matrices = head.fuse.matrix.struct[0], words.weights.struct[0]
        bias = pointer(words.bias, words.tokens.shape)
        self._struct = ffi.new("Head *", [*matrices, self.twins[0].structs, bias, self.prefix_only])

    def logits(self, tree: Tree, cache: SlotCache, start: int, redo: int) -> list[Tensor]:
        backend, shape = self.backend, (tree.size - start, self._struct.vocabulary.outputs)
        return [backend.call(backend.library.run_head, tree, cache, start or -redo, shape, self._struct)]
