"""An attention function for the model's own layers that takes any mask."""

import copy
import functools
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface

from selfspec.errors import first_line
from selfspec.hf.parts import ModelParts
from selfspec.utils.compat import attention_name, efficient_attention, mark_constant, set_attention_name, supports_sdpa

logger = logging.getLogger(__name__)

GROUPED_ATTENTION = "selfspec_grouped"
# cuDNN plans anew for every set of sizes, and a growing text never repeats one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

QUERIES_A_BLOCK = 64  # of CUDA's memory-efficient kernel, the only fast one that takes a mask
ALIGNMENT = 8  # of that kernel's keys
BLOCKS = 256  # about two for each multiprocessor of the largest GPUs
SHORTEST_CHUNK = 128  # below this and the next, merging costs more than splitting saves
FEWEST_CHUNKS = 4
COMPILED_SLOTS = 2048  # which gives at most 16 chunks, and those divide every bucket
# The dtype's least value overflows in the kernel, which then gives an empty chunk a log-sum-exp of 0.
HIDDEN = -(2.0**22)


def additive_mask(sees: Tensor, like: Tensor) -> Tensor:
    """Eager attention silently misreads a boolean mask."""
    mask = torch.full_like(sees, torch.finfo(like.dtype).min, dtype=like.dtype).masked_fill_(sees, 0)
    return mask[:, None].to(like.device)


class CausalMask(Tensor):
    """Flash attention never reads a merely causal mask, so this is built only when an operation first takes it."""

    is_causal = True
    build: Callable[[], Tensor]

    @classmethod
    def of(cls, build: Callable[[], Tensor]) -> "CausalMask":
        mask = torch.empty(0, device="meta").as_subclass(cls)
        mask.build = functools.cache(build)
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.build(), (args, kwargs or {}))
        return function(*args, **kwargs)


def private_config(parts: ModelParts) -> Any:
    """Returns the model's config with an attention that takes a tree mask, which flash attention does not."""
    config = copy.deepcopy(parts.config)
    own = attention_name(config)
    # Where an older transformers runs a capped model under SDPA, it skips the cap, and so must we.
    is_capped = getattr(config, "attn_logit_softcapping", None) and own != "sdpa"
    AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)
    eager = own == "eager" or is_capped or not supports_sdpa(parts.model)
    set_attention_name(config, "eager" if eager else GROUPED_ATTENTION)
    return config


def grouped_attention(
    module: nn.Module | None,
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
    chunks = count_chunks(stacked, key) if _suits_splitting(query, key, value) else 1
    if chunks > 1 and not can_split(query.device, query.dtype, size, value.shape[3]):
        chunks = 1
    mask = _mask_for(stacked, attention_mask, chunks)
    if chunks > 1:
        mixed = _split_attention(stacked, key, value, mask, scaling)
    else:
        with sdpa_kernel(WITHOUT_CUDNN) if query.is_cuda else nullcontext():
            mixed = F.scaled_dot_product_attention(stacked, key, value, attn_mask=mask, scale=scaling)
    return mixed.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None


def _suits_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    cuda = torch.backends.cuda
    return query.is_cuda and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True))


def _suits_splitting(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The private kernel is not autocast, and reads all three in the query's dtype. Its log-sums have no gradient."""
    learns = query.requires_grad or key.requires_grad or value.requires_grad
    return query.is_cuda and query.dtype == key.dtype == value.dtype and not learns


def count_chunks(stacked: Tensor, key: Tensor) -> int:
    """The kernel gives each key head's queries to one multiprocessor, so a few tokens would leave most idle."""
    batch, heads, queries, _ = stacked.shape
    chunks = 1
    blocks = batch * heads * -(-queries // QUERIES_A_BLOCK)
    # Compiled code serves every bucket of slots, so its count must not depend on theirs.
    slots = COMPILED_SLOTS if torch.compiler.is_compiling() else key.shape[2]
    while 2 * chunks <= min(BLOCKS // blocks, slots // SHORTEST_CHUNK):
        if key.shape[2] % (2 * chunks * ALIGNMENT):
            break
        chunks *= 2
    return chunks if chunks >= FEWEST_CHUNKS else 1


def _mask_for(stacked: Tensor, mask: Tensor, chunks: int) -> Tensor:
    """Every layer of a pass gets the same mask, which so keeps its rearranged form."""
    forms = {} if torch.compiler.is_compiling() else vars(mask).setdefault("forms", {})
    name = (stacked.shape[:3], stacked.dtype, chunks)
    if name not in forms:
        batch, heads, queries, _ = stacked.shape
        if mask.shape[1] > 1:  # Doge gives each head a mask of its own
            form = mask.reshape(len(mask), heads, queries, -1).to(stacked.dtype)
        else:
            form = mask.repeat(1, 1, queries // mask.shape[2], 1).to(stacked.dtype)
        if chunks > 1:
            form = form.clamp(min=max(HIDDEN, torch.finfo(form.dtype).min)).expand(batch, heads, -1, -1)
            form = form.flatten(0, 1).unflatten(2, (chunks, -1)).transpose(1, 2)
        forms[name] = form
    return forms[name]


def _split_attention(stacked: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float | None) -> Tensor:
    """Attends to each chunk of the keys on its own, and merges by log-sum-exp, as flash decoding does.

    The chunks take the place of the heads, which join the batch. So the cache is read where it lies.
    """
    chunks, queries = mask.shape[1:3]
    key, value = (part.flatten(0, 1).unflatten(1, (chunks, -1)) for part in (key, value))
    repeated = stacked.flatten(0, 1)[:, None].expand(-1, chunks, -1, -1)
    mixed, log_sums = efficient_attention(repeated, key, value, mask, scaling)
    shares = log_sums[..., :queries].softmax(1)  # the kernel pads that axis
    return (mixed * shares[..., None]).sum(1).to(stacked.dtype)


def can_split(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Split attention calls a private kernel, and so is trusted only after it has matched plain arithmetic."""
    return _try_splitting(device, dtype, key_size, value_size)


mark_constant(can_split)


@functools.cache
def _try_splitting(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    slots = torch.arange(4 * SHORTEST_CHUNK, device=device)
    query, key, value = (
        torch.randn(1, 2, *shape, generator=generator, device="cpu").to(device, dtype)
        for shape in ((3, key_size), (len(slots), key_size), (len(slots), value_size))
    )
    mask = additive_mask((slots < slots[[4, 150, 500], None])[None], query)  # the first two leave chunks empty
    expected = (query.float() @ key.float().mT * key_size**-0.5 + mask).softmax(-1) @ value.float()
    try:
        found = _split_attention(query, key, value, _mask_for(query, mask, 4), None)
        if (found - expected).norm() <= 0.02 * expected.norm():
            return True
        fault = "it differs from plain attention"
    except RuntimeError as error:
        fault = first_line(error)
    logger.warning("Attention cannot be split on this GPU (%s), so long texts are slower.", fault)
    return False
