"""Swaps a CPU model's linear layers for packed ones, in place. The stock forward keeps working over them."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfspec.backends.cpu.experts import PackedExperts, packed_type
from selfspec.backends.cpu.kernel.arena import Arena
from selfspec.backends.cpu.kernel.formats import FLOATS, GroupPanels
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.matrices import KernelMatrix, can_pack, pack
from selfspec.backends.cpu.read_only import UNCHANGEABLE, ReadOnly
from selfspec.backends.cpu.rounding import GetTokenizer, Rounding
from selfspec.errors import SelfSpecError
from selfspec.hf.experts import has_known_forward
from selfspec.hf.kinds import is_mixer
from selfspec.hf.packed import Matrix, matrices_of
from selfspec.hf.parts import check_tokens
from selfspec.utils.logs import progress_bar
from selfspec.utils.machine import fit_threads

FEW_WEIGHTS = 1 << 18
MOST_UNPACKED = 0.05  # of the weights, in stacks that the kernel cannot read; they double in size as float32


class Packed(nn.Module):
    """A packed module adds this to its stock class. It stays of that class, so that peft can still wrap it."""

    matrix: Matrix
    fixed: tuple[str, ...] = ("weight", "bias")  # attributes whose new values it could not follow

    @classmethod
    def convert(cls, module: nn.Module, matrix: Matrix) -> None:
        for name in ("weight", "bias"):
            module._parameters.pop(name, None)
        module.__class__ = cls
        vars(module)["matrix"] = matrix

    @property
    @torch.inference_mode(False)  # where a tensor would not count its changes
    def weight(self) -> Tensor:
        """Returns a copy of the weights, as the module held them."""
        return self.unpacked().as_subclass(ReadOnly)

    @property
    def bias(self) -> Tensor | None:
        return self.matrix.bias

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fixed:
            raise SelfSpecError(UNCHANGEABLE)
        super().__setattr__(name, value)

    def unpacked(self) -> Tensor:
        return self.matrix.dense().to(torch.float32, copy=True)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *details: Any) -> None:
        if prefix + "weight" in state or prefix + "bias" in state:
            raise SelfSpecError(UNCHANGEABLE)


class PackedLinear(Packed, nn.Linear):  # type: ignore[misc, override]
    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x)


class PackedConv1D(Packed, Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x)

    def unpacked(self) -> Tensor:
        return super().unpacked().T.contiguous()


class PackedEmbedding(Packed, nn.Embedding):  # type: ignore[override]
    matrix: KernelMatrix
    bias = None  # a tied LM head may have one
    fixed = (*Packed.fixed, "max_norm")
    embed_scale: Tensor  # only Gemma's has one

    def forward(self, tokens: Tensor) -> Tensor:
        check_tokens(tokens, self.num_embeddings)
        return self.scaled(self.matrix.rows(tokens).float())

    def scaled(self, rows: Tensor) -> Tensor:
        return rows * self.embed_scale if "scalar_embed_scale" in vars(self) else rows


def packed_modules(model: nn.Module) -> Iterator[Packed]:
    return (module for module in model.modules() if isinstance(module, Packed))


def packed_matrices(model: nn.Module) -> Iterator[Matrix]:
    """Yields the matrices that matmuls read, and so leaves out an embedding that is not tied."""
    for module in model.modules():
        if not isinstance(module, PackedEmbedding):
            yield from matrices_of(module)


def is_packed(model: nn.Module) -> bool:
    return next(packed_modules(model), None) is not None


def _holds_quantized(model: nn.Module) -> bool:
    """transformers marks every GGUF as quantised, even one that it has unpacked into plain layers."""
    if getattr(model, "quantization_method", None) == "gguf":
        return not all(weight.is_floating_point() for weight in model.parameters())
    return getattr(model, "is_quantized", False)


def is_quantized(model: nn.Module) -> bool:
    """Tells whether it is quantised, by transformers or in the kernel's own formats."""
    return _holds_quantized(model) or any(part.matrix.quantized_bits for part in packed_modules(model))


def packing_obstacle(model: PreTrainedModel) -> str | None:
    """Says what keeps a model on the CPU from being packed, and what to do about it."""
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        return "its weights are offloaded. Load it without a device_map"
    if _holds_quantized(model) or any(weight.dtype not in FLOATS for weight in model.parameters()):
        return "it cannot read this format of weights. Load them in 16 bits; quantize= then uses the kernel's own"
    others = (
        part
        for part in model.modules()
        if not (isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) or _packed_type(part))
    )
    stacks = (weight for part in others for weight in part.parameters(recurse=False) if weight.ndim > 2)
    if sum(weight.numel() for weight in stacks) > MOST_UNPACKED * model.num_parameters():
        return "it cannot read this family's stacked experts. Only a GPU makes those faster"
    if method := _other_than_lora(model):
        return f"its fine-tune is no plain LoRA, but {method}. Merge it with `selfspec export --merge`"
    return None


def _other_than_lora(model: PreTrainedModel) -> str | None:
    """Other peft methods than plain LoRA read the base layer's weights on every call."""
    for tuner in getattr(model, "peft_config", {}).values():
        if tuner.peft_type != "LORA":
            return f"peft's {tuner.peft_type.value}"
        if tuner.use_dora or tuner.target_parameters:
            return "a DoRA" if tuner.use_dora else "one on experts or other target_parameters"
    if any(hasattr(part, "token_adapter") for part in model.modules()):
        return "one with trainable tokens"
    return "a variant" if any(getattr(part, "lora_variant", None) for part in model.modules()) else None


def check_fine_tunes(model: PreTrainedModel) -> None:
    """peft looks for `target_parameters` among the parameters, and so passes over a packed layer in silence."""
    tuners = getattr(model, "peft_config", {}).values()
    targets = tuple(f".{target}" for tuner in tuners for target in getattr(tuner, "target_parameters", None) or ())
    for name, module in model.named_modules() if targets else ():
        own = "." + name.replace(".base_layer", "")
        if isinstance(module, Packed) and any(f"{own}.{part}".endswith(targets) for part in ("weight", "bias")):
            raise SelfSpecError(f"The fine-tune's target_parameters name the weights of {name}. {UNCHANGEABLE}")


def check_experts(model: PreTrainedModel) -> None:
    """Packed experts never call their stock class's `forward`, and so would pass over a new one in silence."""
    for module in model.modules():
        if isinstance(module, PackedExperts) and not has_known_forward(module.stock):
            raise SelfSpecError(f"{type(module.stock).__name__} has been given another forward. {UNCHANGEABLE}")


def has_kernel() -> bool:
    """Tells whether the kernel runs here. The first call builds it, or says why it cannot."""
    return load_library() is not None


def is_packable(model: PreTrainedModel) -> bool:
    return all(weight.is_cpu for weight in model.parameters()) and not packing_obstacle(model) and can_pack()


def pack_model(model: PreTrainedModel, bits: int | None = None, get_tokenizer: GetTokenizer | None = None) -> None:
    """The model must be one that selfspec loaded, as its old weights' memory is freed. Activations become float32.

    `bits` quantises. The embedding and the LM head keep 8, since their errors go straight into the logits. So does
    attention's value projection, which is small and suffers most.
    """
    fit_threads()
    rounding = Rounding()
    _swap_modules(model, rounding, bits)
    model.float()
    for part in model.modules():
        if "scalar_embed_scale" in vars(part):  # Gemma's, which was rounded to the checkpoint's dtype
            part.embed_scale = torch.tensor(part.scalar_embed_scale, dtype=torch.float32)
    for weight in model.parameters():
        weight.data = weight.data.clone()  # the last views of the checkpoint file
    rounding.finish(model, get_tokenizer)
    for matrix in {*packed_matrices(model), *(module.matrix for module in packed_modules(model))}:
        if isinstance(matrix, KernelMatrix) and isinstance(matrix.panels, GroupPanels):
            matrix.panels.check_finite()


def _swap_modules(model: PreTrainedModel, rounding: Rounding, bits: int | None) -> None:
    """Exact weights are packed at once, and their old memory is handed back. The others wait in `rounding`."""
    end_bits = 8 if bits else None
    embedding = model.get_input_embeddings()
    lm_head = model.get_output_embeddings()
    is_fresh = not (is_packed(embedding) or is_packed(lm_head))  # asking for a packed weight would unpack it
    tied = is_fresh and embedding.weight.data_ptr() == lm_head.weight.data_ptr()
    owners = [weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False)]
    ends = _pack_linears(lm_head, rounding, end_bits)
    with progress_bar("Packing weights", sum(weight.ndim > 1 for weight in model.parameters())) as bar:
        for weight in chain(ends, _pack_linears(model, rounding, bits), _pack_experts(model, rounding, bits)):
            if not bits and owners.count(weight.data_ptr()) == 1:
                _release(weight)
            bar.update()

    head = getattr(getattr(lm_head, "base_layer", lm_head), "matrix", None)
    tables: tuple[Any, ...] = (embedding, getattr(model.get_decoder(), "embed_tokens_per_layer", None))
    for table in filter(_is_plain_table, tables):
        # transformers asks the first parameter for the device, and a model whose norms have no weights has no other.
        has_other_weights = any(part is not table.weight for part in model.parameters())
        if isinstance(head, KernelMatrix) and has_other_weights:
            weight = table.weight
            matrix = head if tied and table is embedding else rounding.pack(weight, None, end_bits)
            assert matrix is not None
            PackedEmbedding.convert(table, matrix)
            if not bits:
                _release(weight)


def pack_head(module: nn.Module, bits: int) -> None:
    """Packs a head's weights in few bits, which can change only a draft."""
    bits = draft_bits(sum(weight.numel() for weight in module.parameters()), bits)
    rounding = Rounding()
    for _ in chain(_pack_linears(module, rounding, bits), _pack_experts(module, rounding, bits)):
        pass
    rounding.finish()


def draft_bits(weights: int, wanted: int) -> int:
    """Few weights are read in no time, so fewer than 8 bits would only spoil them."""
    return wanted if weights >= FEW_WEIGHTS else 8


def pack_matrix(weight: Tensor) -> Matrix | None:
    """Packs one matrix as a model's are packed. It returns None if nothing here beats `F.linear`."""
    return pack(weight, None, Arena())


def _is_plain_table(table: Any) -> bool:
    """Tells whether it is an embedding that only looks its rows up, and perhaps scales them as Gemma's does."""
    if not isinstance(table, nn.Embedding) or isinstance(table, Packed) or table.max_norm is not None:
        return False
    return type(table) is nn.Embedding or "scalar_embed_scale" in vars(table)


def _pack_linears(root: nn.Module, rounding: Rounding, bits: int | None = None) -> Iterator[Tensor]:
    """Packs every linear layer under `root`, yielding each old weight once it has been replaced."""
    names = [name for name, module in root.named_modules() if type(module) in (nn.Linear, Conv1D)]
    for name in (name for name in names if not _is_read_directly(root, name)):
        module: Any = root.get_submodule(name)
        weight = module.weight
        transposed = isinstance(module, Conv1D)
        if matrix := rounding.pack(weight.T if transposed else weight, module.bias, _bits_of(name, bits)):
            (PackedConv1D if transposed else PackedLinear).convert(module, matrix)
            yield weight


def _bits_of(name: str, bits: int | None) -> int | None:
    path = name.split(".")
    if not bits or "modules_to_save" in path:  # what a fine-tune trained stays exact
        return None
    return 8 if "v_proj" in path else bits


def _is_read_directly(root: nn.Module, name: str) -> bool:
    """peft takes its factors' weights on every call, and so does Mamba one of its own."""
    owner, _, last = name.rpartition(".")
    return ".lora_" in f".{name}" or (last == "dt_proj" and is_mixer(root.get_submodule(owner)))


def _pack_experts(root: nn.Module, rounding: Rounding, bits: int | None = None) -> Iterator[Tensor]:
    """Does the same as `_pack_linears` for stacked experts."""
    for name, module in list(root.named_modules()):
        if kind := _packed_type(module):
            weights = list(module.parameters())
            root.set_submodule(name, kind(module, rounding, bits))
            yield from weights


def _packed_type(module: nn.Module) -> type[PackedExperts] | None:
    kind = packed_type(module)
    return kind if kind and load_library() else None


def _release(weight: Tensor) -> None:
    """Weights are views of one mapped file, whose pages would all stay resident until the last view died."""
    if sys.platform == "linux" and weight.is_contiguous():
        start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
