"""The native runner: calls the model's own layer modules, so it serves any family, device and weight format."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from selfspec.runtime.family import Anatomy
from selfspec.runtime.store import Layout, Span, Store

GROUPED_ATTENTION = "selfspec_grouped"
# cuDNN plans anew for every set of sizes, and a growing text never repeats one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Stack(Protocol):
    """Consecutive layers. With `keys_only`, the caller wants the cache filled and ignores the result."""

    def __call__(self, hidden: Tensor, span: Span, store: Store, keys_only: bool = False) -> Tensor: ...


class NativeRunner:
    reads_whole_extent = True  # attention costs as much as a span's extent, however few slots are visible

    def __init__(self, anatomy: Anatomy, layouts: Sequence[Layout]) -> None:
        self.anatomy, self.layouts = anatomy, list(layouts)
        self.depth, self.device, self.dtype = len(layouts), layouts[0].device, layouts[-1].dtype
        self.vocabulary_size: int = anatomy.config.vocab_size
        self.embed: Callable[[Tensor, Tensor], Tensor] = anatomy.embed
        self.norm = self.normalizer(anatomy.norm)

    def stack(self, start: int, stop: int) -> Stack:
        return self._stack(self.anatomy.layers[start:stop], start)

    def twin(self, layer: nn.Module, cache_index: int) -> Stack:
        """A stand-in for the last layer, with a cache layer of its own."""
        return self._stack([layer], cache_index)

    def _stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        return _NativeStack(self.anatomy, layers, first)

    def normalizer(self, norm: nn.Module) -> Callable[[Tensor], Tensor]:
        return norm

    def logits(self, final: Tensor) -> Tensor:
        return self.anatomy.shape_logits(self.anatomy.lm_head(final)).to(self.device, torch.float32)

    def new_store(self, batch: int, capacity: int, *, heads: int = 0, states: int = 0, stacked: bool = True) -> Store:
        layouts, width = self.layouts + self.layouts[-1:] * heads, self.anatomy.config.hidden_size
        return Store(layouts, batch, capacity, states=states, width=width, stacked=stacked)


class _NativeStack:
    def __init__(self, anatomy: Anatomy, layers: Sequence[nn.Module], first: int) -> None:
        self.anatomy, self.first = anatomy, first
        config = private_config(anatomy)
        self.layers = [_with_config(layer, config) for layer in layers]

    def __call__(self, hidden: Tensor, span: Span, store: Store, keys_only: bool = False) -> Tensor:
        anatomy, by_window = self.anatomy, {}
        for index, layer in enumerate(self.layers, self.first):
            if (window := anatomy.window(index)) not in by_window:
                by_window[window] = anatomy.layer_arguments(hidden, span.positions.to(hidden.device), index)
                by_window[window]["attention_mask"] = _mask(span, window, hidden)
            hidden = layer(hidden, **by_window[window], **{anatomy.cache_keyword: _Writer(store, index, span)})
        return hidden


@dataclass
class _Writer:
    """All that a layer needs of a cache."""

    store: Store
    index: int
    span: Span

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.store.write(self.index, self.span.slots, keys, values)
        keys, values = self.store.layer(self.index)
        return keys[:, :, : self.span.extent], values[:, :, : self.span.extent]


def visible(span: Span, window: int | None) -> Tensor:
    """Which slots each token sees, [batch, tokens, extent]."""
    slots = torch.arange(span.extent, device=span.slots.device)
    node = slots - span.prefix[..., None]
    sees = node < 0
    if span.branch is not None:
        nodes = span.branch.shape[-1]
        sees = sees | (span.branch.gather(-1, node.clamp(0, nodes - 1)) & (node < nodes))
    if window is not None:
        # The window counts positions, and a token's n-th visible slot holds position n.
        sees = sees & (sees.cumsum(-1) > span.positions[..., None] + 1 - window)
    if span.first is not None:
        sees = sees & (slots >= torch.minimum(span.first[:, None], span.slots)[..., None])
    return sees


def _mask(span: Span, window: int | None, like: Tensor) -> Tensor:
    """A merely causal mask says so. A family that alters its mask makes a new tensor, which does not."""
    mask = additive_mask(visible(span, window), like)
    if span.ends_the_text and span.extent <= (window or span.extent):
        vars(mask)["is_causal"] = True
    return mask


def additive_mask(sees: Tensor, like: Tensor) -> Tensor:
    """Eager attention silently misreads a boolean mask."""
    mask = torch.full_like(sees, torch.finfo(like.dtype).min, dtype=like.dtype).masked_fill_(sees, 0)
    return mask[:, None].to(like.device)


def private_config(anatomy: Anatomy) -> Any:
    """The model's config with an attention that takes a tree mask, which flash attention does not."""
    config = copy.deepcopy(anatomy.config)
    own = config._attn_implementation
    # Where an older transformers runs a capped model under SDPA, it skips the cap, and so must we.
    is_capped = getattr(config, "attn_logit_softcapping", None) and own != "sdpa"
    AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)
    eager = own == "eager" or is_capped or not anatomy.model._supports_sdpa
    config._attn_implementation = "eager" if eager else GROUPED_ATTENTION
    return config


def _with_config(module: nn.Module, config: Any) -> nn.Module:
    """A shallow copy that shares weights and hooks, so that the user's own config is never touched."""
    if not any(hasattr(part, "is_causal") for part in module.modules()):
        return module
    clone = copy.copy(module)
    clone._modules = {name: part and _with_config(part, config) for name, part in module._modules.items()}
    if hasattr(clone, "config"):
        clone.config = config
    return clone


def grouped_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Stacks the queries that share keys, where stock attention would copy the keys out to every head."""
    batch, heads, tokens, size = query.shape
    if getattr(mask, "is_causal", False) and _suits_flash_attention(query, key, value):
        causal = causal_lower_right(tokens, key.shape[2])
        with sdpa_kernel(WITHOUT_CUDNN):
            mixed = F.scaled_dot_product_attention(query, key, value, causal, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2), None
    stacked = query.reshape(batch, key.shape[1], -1, size)
    mask = mask.repeat(1, 1, heads // key.shape[1], 1).to(query.dtype)
    with sdpa_kernel(WITHOUT_CUDNN) if query.is_cuda else nullcontext():
        mixed = F.scaled_dot_product_attention(stacked, key, value, attn_mask=mask, scale=scaling)
    return mixed.reshape(batch, heads, tokens, -1).transpose(1, 2), None


def _suits_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    cuda = torch.backends.cuda
    return query.is_cuda and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True))
