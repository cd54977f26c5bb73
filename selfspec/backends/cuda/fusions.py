"""Stand-ins that do the work of a layer's parts in fewer kernels, each of which costs a GPU a few microseconds.

They go into shallow copies of the modules, and read the model's own weights on every pass. A norm or a rotary
function is recognised by what it computes, not by its family.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.hf.changes import is_stock
from selfspec.hf.experts import has_common_experts
from selfspec.hf.joining import share_matmuls
from selfspec.utils.compat import apply_gate, calls_function, set_forward, with_functions

ROTARY = "apply_rotary_pos_emb"
FEW_TOKENS = 512  # past this, giving every token to every expert is bound by arithmetic
COPYING = 3  # a gathered expert is read, written and read again


def fused(module: Any, is_recorded: bool) -> Any:
    """Copies `module` with the stand-ins that fit. Hooks, kernels from the Hub and peft's layers stay."""
    if not is_stock(module) or hasattr(module, "active_adapters"):
        return module
    clone = copy.copy(module)
    clone._modules = {name: part and fused(part, is_recorded) for name, part in module._modules.items()}
    share_matmuls(clone)
    forward = _norm_forward(module) or _attention_forward(module)
    if is_recorded and not forward:
        forward = _experts_forward(module)
    if forward:
        set_forward(clone, forward)
    is_changed = forward is not None or clone._modules != module._modules
    return clone if is_changed else module


def _samples(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def _agree(ours: Callable[..., Any], theirs: Callable[..., Any], *inputs: Any) -> bool:
    try:
        return all(map(partial(torch.allclose, rtol=1e-4, atol=1e-5), ours(*inputs), theirs(*inputs)))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # it takes other arguments
        return False


# Norms


def _norm_forward(norm: Any) -> Callable[..., Tensor] | None:
    weight = norm._parameters.get("weight")
    if weight is None or weight.ndim != 1 or norm._modules or len(norm._parameters) > 1 or not _epsilon(norm):
        return None
    if len(inspect.signature(norm.forward).parameters) > 1:  # a gated one
        return None
    probe = copy.copy(norm)
    x, gains = _samples((2, 1, len(weight)), weight.shape)
    probe._parameters = {"weight": gains}
    x[0] *= _epsilon(norm) ** 0.5  # where epsilon matters
    return next((ours for ours in (_rms_norm, _offset_rms_norm) if _agree(ours, type(norm).forward, probe, x)), None)


def _epsilon(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    if x.dtype != norm.weight.dtype:  # families differ in what they then return
        return type(norm).forward(norm, x)
    return F.rms_norm(x, norm.weight.shape, norm.weight, _epsilon(norm))


def _offset_rms_norm(norm: Any, x: Tensor) -> Tensor:
    """Gemma's norm scales by 1 + weight. In 16 bits that sum would round most of the weight away."""
    if x.dtype != norm.weight.dtype:
        return type(norm).forward(norm, x)
    normed = F.rms_norm(x, norm.weight.shape, None, _epsilon(norm))
    return torch.addcmul(normed, normed, norm.weight)


# Rotary embeddings


def _attention_forward(attention: nn.Module) -> Callable[..., Any] | None:
    forward = type(attention).forward
    if not calls_function(forward, ROTARY):
        return None
    stock = inspect.unwrap(forward).__globals__.get(ROTARY)
    if not stock:
        return None
    ours = partial(_rotate, stock)
    inputs = _samples((2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), (2, 3, 8))
    return with_functions(forward, {ROTARY: ours}) if _agree(ours, stock, *inputs) else None


def _rotate(stock: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Rotates queries and keys together. The sines carry the sign, and keep it for the pass's other layers."""
    if options or len(inputs) != 4:
        return stock(*inputs, **options)
    query, key, cos, sin = inputs
    if len({(part.shape[-1], part.dtype) for part in inputs}) > 1 or (query.ndim, cos.ndim) != (4, 3):
        return stock(*inputs)
    half = sin.shape[-1] // 2
    both = torch.cat([query, key], 1)
    if "signed" not in vars(sin):
        vars(sin)["signed"] = torch.cat([-sin[..., :half], sin[..., half:]], -1)[:, None]
    rotated = torch.addcmul(both * cos[:, None], both.roll(half, -1), vars(sin)["signed"])
    return rotated.split([query.shape[1], key.shape[1]], 1)


# Experts


def _experts_forward(experts: Any) -> Callable[..., Tensor] | None:
    """With no grouped matmul, transformers reads the routing on the host, or copies an expert for each token."""
    if not has_common_experts(experts) or experts.down_proj.dtype.itemsize < 2:
        return None
    weight = experts.down_proj
    if (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    ):
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward
    return _run_experts


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Gathers the chosen experts where they are few. Otherwise every expert takes every token, and none is copied."""
    tokens, top = top_k_index.shape
    count = len(experts.down_proj)
    if tokens > FEW_TOKENS:
        return type(experts).forward(experts, hidden_states, top_k_index, top_k_weights)
    gathers = COPYING * tokens * top < count
    chosen = top_k_index.flatten() if gathers else slice(None)

    def matmul(name: str, rows: Tensor) -> Tensor:
        weights = getattr(experts, name)[chosen]
        outputs = rows @ (weights if experts.is_transposed else weights.mT)
        return outputs + getattr(experts, f"{name}_bias")[chosen, None] if experts.has_bias else outputs

    if gathers:
        rows = hidden_states[:, None].expand(-1, top, -1).flatten(0, 1)[:, None]
    else:
        rows = hidden_states[None].expand(count, -1, -1)
    if experts.has_gate:
        inner = matmul("gate_up_proj", rows)
        inner = apply_gate(experts, inner.flatten(0, 1)).unflatten(0, inner.shape[:2])
    else:
        inner = experts.act_fn(matmul("up_proj", rows))
    outputs = matmul("down_proj", inner)
    if not gathers:
        outputs = outputs[top_k_index, torch.arange(tokens, device=outputs.device)[:, None]]
    return (outputs.view(tokens, top, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
