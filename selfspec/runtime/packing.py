"""Swaps a CPU model's linear layers for packed ones, in place. The stock forward keeps working over them."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfspec.runtime.matrices import FORMATS, Arena, Matrix, PanelMatrix, can_pack, pack


class Packed(nn.Module):
    def __init__(self, matrix: Matrix, transposed: bool = False) -> None:
        super().__init__()
        self.matrix, self.bias, self.transposed = matrix, matrix.bias, transposed

    @property
    def weight(self) -> Tensor:
        """A copy of the weights, as the replaced module held them."""
        dense = self.matrix.dense().float()
        return dense.T.contiguous() if self.transposed else dense

    def extra_repr(self) -> str:
        return f"{self.matrix.shape[1]} -> {self.matrix.shape[0]}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias


class PackedLinear(Packed):
    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x)


class PackedEmbedding(Packed):
    def __init__(self, matrix: Matrix, scale: float | None) -> None:
        super().__init__(matrix)
        self.bias, self.scale = None, scale
        self.num_embeddings, self.embedding_dim = matrix.shape

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.matrix.rows(tokens).float()
        return rows if self.scale is None else rows * self.scale


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())


def is_packable(model: PreTrainedModel) -> bool:
    """Plain weights on the CPU. Stacked experts are no linear layers, and would double in size as float32."""
    plain = all(weight.is_cpu and weight.ndim <= 2 and weight.dtype in FORMATS for weight in model.parameters())
    hooked = any(hasattr(module, "_hf_hook") for module in model.modules())
    # Other peft methods than plain LoRA read the base layer's weights on every call.
    tuners = getattr(model, "peft_config", {}).values()
    only_lora = all(tuner.peft_type == "LORA" and not tuner.use_dora for tuner in tuners)
    return plain and only_lora and not hooked and can_pack()


def pack_model(model: PreTrainedModel) -> None:
    """Only for a model that selfspec loaded: the old weights' memory is handed back. Activations become float32."""
    arena = Arena()
    embedding = model.get_input_embeddings()
    tied = embedding.weight.data_ptr() == model.get_output_embeddings().weight.data_ptr()
    scale = getattr(embedding, "scalar_embed_scale", None)
    replaceable = type(embedding) is nn.Embedding or scale is not None
    owners = [weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False)]
    for weight in pack_linears(model, arena):
        if owners.count(weight.data_ptr()) == 1:
            _release(weight)

    head = getattr(model.get_output_embeddings(), "matrix", None)
    if replaceable and isinstance(head, PanelMatrix):
        table = head if tied else pack(embedding.weight, None, arena)
        assert table is not None
        model.set_input_embeddings(PackedEmbedding(table, scale))
        _release(embedding.weight)
    model.float()
    for weight in model.parameters():
        weight.data = weight.data.clone()  # the last views of the checkpoint file


def pack_linears(root: nn.Module, arena: Arena, coarse: bool = False) -> Iterator[Tensor]:
    """Packs every linear layer under `root`, yielding each old weight once it has been replaced."""
    names = [name for name, module in root.named_modules() if type(module) in (nn.Linear, Conv1D)]
    for name in (name for name in names if ".lora_" not in name):  # peft reads those weights on every call
        module: Any = root.get_submodule(name)
        transposed = isinstance(module, Conv1D)
        if matrix := pack(module.weight.T if transposed else module.weight, module.bias, arena, coarse):
            root.set_submodule(name, PackedLinear(matrix, transposed))
            yield module.weight


def _release(weight: Tensor) -> None:
    """Weights are views of one mapped file, whose pages would all stay resident until the last view died."""
    if sys.platform == "linux" and weight.is_contiguous():
        start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
