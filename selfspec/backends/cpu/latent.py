"""Latent attention, as in DeepSeek-V3, without expanding the cache.

The cache holds one short latent for each token, from which `kv_b_proj` makes every head's key and value. The model's
own layer does that for the whole text at each step, which costs each row as much as a prefill of that matrix.
Since it is linear, a few queries can go through its transpose instead, and attend to the latents themselves.
"""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from selfspec.backends.eager.layers import with_clones
from selfspec.hf.attention import GROUPED_ATTENTION, grouped_attention
from selfspec.hf.changes import is_stock
from selfspec.hf.packed import Matrix, matrix_of
from selfspec.utils.compat import attention_name, set_attention_name

LATENT_ATTENTION = "selfspec_latent"
# Their layers hand what `expand_kv` returns straight to the attention function.
FAMILIES = (
    "axk1",
    "bailing_hybrid",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe_lite",
    "kimi_linear",
    "minicpm3",
    "youtu",
)
FEW_QUERIES = 64  # of a row; latents are wider than keys, so for many queries expanding is cheaper

_unpacked = WeakKeyDictionary[Matrix, Tensor]()


def with_latent_attention(layer: nn.Module) -> nn.Module:
    """Returns a copy of the layer whose attention reads the latents, or the layer itself if it has no such part."""

    def stand_in(clone: Any) -> None:
        if _suits(clone):
            AttentionInterface.register(LATENT_ATTENTION, _attend)
            clone.config = copy.copy(clone.config)
            set_attention_name(clone.config, LATENT_ATTENTION)
            clone.expand_kv = lambda latents, rotated: (latents, rotated)

    return with_clones(layer, _suits, stand_in)


def _suits(part: Any) -> bool:
    """A LoRA or a hook on the matrix needs the model's own way."""
    if not hasattr(part, "expand_kv") or part.config.model_type not in FAMILIES:
        return False
    matrix = matrix_of(part.kv_b_proj)
    is_plain = matrix is not None and matrix.bias is None and is_stock(part.kv_b_proj)
    return is_plain and attention_name(part.config) == GROUPED_ATTENTION


def _attend(
    module: Any, query: Tensor, latents: Tensor, rotated: Tensor, mask: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """The queries are [rows, heads, tokens, size]. The latents and the rotated part of the keys have one head."""
    if query.shape[2] > FEW_QUERIES:
        keys, values = type(module).expand_kv(module, latents, rotated)
        return grouped_attention(module, query, keys, values, mask, scaling)
    plain = module.qk_nope_head_dim
    to_keys, to_values = _by_head(module.kv_b_proj.matrix, query.shape[1]).tensor_split([plain], 1)
    query_latents = torch.einsum("rhtk,hkl->rhtl", query[..., :plain], to_keys)
    scores = query_latents.flatten(1, 2) @ latents[:, 0].mT + query[..., plain:].flatten(1, 2) @ rotated[:, 0].mT
    shares = (scores.unflatten(1, query.shape[1:3]) * scaling + mask).softmax(-1)
    mixed = (shares.flatten(1, 2) @ latents[:, 0]).unflatten(1, query.shape[1:3])
    return torch.einsum("rhtl,hvl->rthv", mixed, to_values), None


@torch.inference_mode(False)  # later calls may be outside it
def _by_head(matrix: Matrix, heads: int) -> Tensor:
    if matrix not in _unpacked:
        _unpacked[matrix] = matrix.dense().float().unflatten(0, (heads, -1))
    return _unpacked[matrix]
