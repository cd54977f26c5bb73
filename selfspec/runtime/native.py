"""The native runner: calls the model's own layer modules, so it serves any family, device and weight format."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from selfspec.runtime.family import Anatomy
from selfspec.runtime.store import Layout, Span, Store

GROUPED_ATTENTION = "selfspec_grouped"


class Stack(Protocol):
    """Consecutive layers. With `keys_only`, the caller wants the cache filled and ignores the result."""

    def __call__(self, hidden: Tensor, span: Span, store: Store, keys_only: bool = False) -> Tensor: ...


class NativeRunner:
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
            like = min(index, len(anatomy.layers) - 1)  # a twin is like the last layer
            window = anatomy.windows[like]
            if window not in by_window:
                by_window[window] = anatomy.layer_arguments(hidden, span.positions.to(hidden.device), like)
                by_window[window]["attention_mask"] = additive_mask(visible(span, window), hidden)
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


def additive_mask(sees: Tensor, like: Tensor) -> Tensor:
    """Eager attention silently misreads a boolean mask."""
    mask = torch.where(sees, 0.0, torch.finfo(like.dtype).min)
    return mask[:, None].to(like.device, like.dtype)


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
    stacked = query.reshape(batch, key.shape[1], -1, size)
    mask = mask.repeat(1, 1, heads // key.shape[1], 1).to(query.dtype)
    mixed = F.scaled_dot_product_attention(stacked, key, value, attn_mask=mask, scale=scaling)
    return mixed.reshape(batch, heads, tokens, -1).transpose(1, 2), None
