"""An attention function for the model's own layers that takes any mask."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from selfspec.models.parts import ModelParts
from selfspec.utils.compat import attention_name, set_attention_name, supports_sdpa

GROUPED_ATTENTION = "selfspec_grouped"
# cuDNN plans anew for every set of sizes, and a growing text never repeats one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def additive_mask(sees: Tensor, like: Tensor) -> Tensor:
    """Eager attention silently misreads a boolean mask."""
    mask = torch.full_like(sees, torch.finfo(like.dtype).min, dtype=like.dtype).masked_fill_(sees, 0)
    return mask[:, None].to(like.device)


def private_config(parts: ModelParts) -> Any:
    """The model's config with an attention that takes a tree mask, which flash attention does not."""
    config = copy.deepcopy(parts.config)
    own = attention_name(config)
    # Where an older transformers runs a capped model under SDPA, it skips the cap, and so must we.
    is_capped = getattr(config, "attn_logit_softcapping", None) and own != "sdpa"
    AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)
    eager = own == "eager" or is_capped or not supports_sdpa(parts.model)
    set_attention_name(config, "eager" if eager else GROUPED_ATTENTION)
    return config


def grouped_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Stacks the queries that share keys, where stock attention would copy the keys out to every head."""
    batch, heads, tokens, size = query.shape
    if getattr(attention_mask, "is_causal", False) and _suits_flash_attention(query, key, value):
        causal = causal_lower_right(tokens, key.shape[2])
        with sdpa_kernel(WITHOUT_CUDNN):
            mixed = F.scaled_dot_product_attention(query, key, value, causal, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2).contiguous(), None
    stacked = query.reshape(batch, key.shape[1], -1, size)
    if attention_mask.shape[1] > 1:  # Doge gives each head a mask of its own
        mask = attention_mask.reshape(len(attention_mask), key.shape[1], -1, key.shape[2]).to(query.dtype)
    else:
        mask = attention_mask.repeat(1, 1, heads // key.shape[1], 1).to(query.dtype)
    with sdpa_kernel(WITHOUT_CUDNN) if query.is_cuda else nullcontext():
        mixed = F.scaled_dot_product_attention(stacked, key, value, attn_mask=mask, scale=scaling)
    return mixed.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None


def _suits_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    cuda = torch.backends.cuda
    return query.is_cuda and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True))
