"""Reads weights as plain tensors, whether they are packed, quantised, offloaded or wrapped by peft."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from selfspec.errors import SelfSpecError
from selfspec.hf.attention import private_config
from selfspec.hf.kinds import is_mixer
from selfspec.hf.packed import ExpertMatrices, matrix_of
from selfspec.hf.parts import ModelParts


@torch.no_grad()
def read_weight(module: Any, like: Tensor) -> Tensor:
    """Returns a linear layer's weights, [outputs, inputs]. `like` has the dtype and device of its activations."""
    module = in_use(module)
    if matrix := matrix_of(module):
        return matrix.dense()
    if type(module) in (nn.Linear, Conv1D):
        with align_module_device(module):
            weight = module.weight.detach().to(like.device)
        return weight.T if isinstance(module, Conv1D) else weight
    # Any other format reveals its weights through what it does to the unit vectors. A last zero row gives the bias.
    inputs = next(
        part.nx if isinstance(part, Conv1D) else part.in_features for part in module.modules() if _has_inputs(part)
    )
    units = torch.eye(inputs + 1, inputs, dtype=like.dtype, device=like.device)
    images = torch.cat([module(part[None])[0].to(like.device) for part in units.split(1024)])
    return (images[:-1] - images[-1]).T


def _has_inputs(module: nn.Module) -> bool:
    return isinstance(module, Conv1D) or "in_features" in vars(module)


def in_use(module: Any) -> Any:
    """peft's `modules_to_save` keeps a trained copy beside the original."""
    if "modules_to_save" not in module._modules:
        return module
    active = [name for name in module.active_adapters if name in module.modules_to_save]
    if module.disable_adapters or not active:
        return module.original_module
    return module.modules_to_save[active[0]]


def row_reader(module: Any, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Looks up rows of a linear layer's weights, holding no second copy where the format allows."""
    if matrix := matrix_of(in_use(module)):
        return matrix.row_reader()
    return read_weight(module, like).__getitem__


def linear_names(layer: nn.Module) -> list[str]:
    """Returns the linear layers under `layer`. One that peft has wrapped counts once, under its own name."""
    names: list[str] = []
    for name, module in layer.named_modules():
        base = getattr(module, "base_layer", module)
        is_linear = isinstance(base, nn.Linear | Conv1D)
        is_router = hasattr(base, "top_k")  # Llama 4's, which gives more than a matmul
        if is_linear and not is_router and not (names and name.startswith(names[-1] + ".")):
            names.append(name)
    return names


def _unwrapped(module: Any) -> Any:
    """Returns the module without what peft has added to it."""
    module = in_use(module)
    return _unwrapped(module.base_layer) if hasattr(module, "base_layer") else module  # experts get a wrapper a stack


def read_bias(module: Any) -> Tensor | None:
    module = _unwrapped(module)
    with align_module_device(module):
        return None if getattr(module, "bias", None) is None else module.bias.detach()


def head_like(parts: ModelParts) -> Tensor:
    """Returns an empty tensor with the dtype and device of the last layer, where the exit head lives."""
    return torch.empty(0, dtype=parts.dtype, device=parts.shapes[-1].device)


def copy_last_layer(parts: ModelParts) -> nn.Module:
    """Makes new modules over the weights of the last layer with keys. Plain ones are shared, so never change them."""
    source = parts.layers[parts.keyed[-1]]
    like = head_like(parts)
    layer = empty_layer(parts, parts.keyed[-1])
    _fill(layer, source, like)
    return layer.eval()


def _fill(empty: nn.Module, source: nn.Module, like: Tensor) -> None:
    source = _unwrapped(source)
    _share_tensors(source, empty, like)
    for name, part in list(empty.named_children()):
        original = getattr(source, name)
        if isinstance(original, ExpertMatrices):
            setattr(empty, name, original)
        elif hasattr(original, "down_proj_scale_inv") or hasattr(original, "down_proj_precision_config"):
            _dequantize_experts(part, original, like)
        elif type(part) in (nn.Linear, Conv1D):
            setattr(empty, name, plain_linear(read_weight(original, like), read_bias(original)))
        elif not isinstance(part, _NoBranch):
            _fill(part, original, like)


def _dequantize_experts(empty: nn.Module, source: Any, like: Tensor) -> None:
    """FP8 and MXFP4 experts are modules of their own, whose weights the family's module cannot read."""
    with align_module_device(source):
        for name, blank in list(empty.named_parameters()):
            if name.endswith("bias"):
                weights = getattr(source, name).detach()
            elif hasattr(source, f"{name}_scale_inv"):
                weights = _from_fp8(source, name, like)
                weights = weights.mT.contiguous() if getattr(empty, "is_transposed", False) else weights
            else:
                weights = _from_mxfp4(source, name, like)
            setattr(empty, name, nn.Parameter(weights.to(like).view(blank.shape), requires_grad=False))


def _from_fp8(experts: Any, name: str, like: Tensor) -> Tensor:
    stack = getattr(experts, name).detach()
    scales = getattr(experts, f"{name}_scale_inv").detach()
    if not stack.is_floating_point():
        raise SelfSpecError("An exit head cannot copy FP4 experts. Train one with --head eagle3, which copies none.")
    weights = like.new_empty(stack.shape)
    outputs, inputs = stack.shape[1:]
    rows, columns = experts.block_size or (outputs // scales.shape[1], inputs // scales.shape[2])
    for weight, narrow, scale in zip(weights, stack, scales, strict=True):  # a whole stack is too large for float32
        spread = scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        weight.copy_(narrow.float() * spread[:outputs, :inputs])
    return weights


def _from_mxfp4(experts: Any, name: str, like: Tensor) -> Tensor:
    """The GPU's kernels hold them in a layout of their own, which transformers undoes as it does to save them."""
    from transformers.integrations.mxfp4 import Mxfp4ReverseDeserialize, convert_moe_packed_tensors

    stored = Mxfp4ReverseDeserialize(None).convert({}, model=experts, full_layer_name=f"{name}_blocks")
    return convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=like.dtype)


def empty_layer(parts: ModelParts, index: int) -> nn.Module:
    """Makes a layer like that one, with no weights yet, and without branches that need more than keys and values."""
    kind = type(parts.layers[index])
    config = private_config(parts)
    for name in ("hidden_size_per_layer_input", "attn_temperature_tuning"):  # of Gemma 4 and Llama 4
        if setting := getattr(config, name, None):
            setattr(config, name, type(setting)(0))
    known: dict[str, Any] = {"layer_idx": index, "layer_number": index, "use_flexible_linear": False}
    known |= {"layer_type": parts.kinds[index].name or "full_attention"}
    arguments = {name: known[name] for name in inspect.signature(kind).parameters if name in known}
    try:
        with torch.device("meta"):
            layer = kind(config, **arguments)
    except TypeError as error:
        raise SelfSpecError(f"A head cannot copy a {kind.__name__} ({error}). Use the model with no head.") from error
    for name in [name for name, part in layer.named_modules() if is_mixer(part)]:
        layer.set_submodule(name, _NoBranch())
    return layer


class _NoBranch(nn.Module):
    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return torch.zeros_like(hidden_states)


def copy_norm(parts: ModelParts) -> nn.Module:
    """Returns the final norm without its hooks, over shared weights."""
    source = _unwrapped(parts.norm)
    norm = copy.copy(source)
    for hooked in ("forward", "_old_forward", "_hf_hook"):
        vars(norm).pop(hooked, None)
    norm._forward_pre_hooks = OrderedDict()
    norm._forward_hooks = OrderedDict()
    norm._parameters = dict(source._parameters)
    norm._buffers = dict(source._buffers)
    _share_tensors(source, norm, head_like(parts))
    return norm


def plain_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.to(weight.device), requires_grad=False)
    return linear


def _share_tensors(source: nn.Module, target: nn.Module, like: Tensor) -> None:
    with align_module_device(source):
        for name, weight in source.named_parameters(recurse=False):
            setattr(target, name, nn.Parameter(weight.detach().to(like.device), requires_grad=False))
        for name, buffer in source.named_buffers(recurse=False):
            setattr(target, name, buffer.to(like.device))
