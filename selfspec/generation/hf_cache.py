"""Carries a conversation between our cache and the transformers Cache that callers hold."""

import copy
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from selfspec.backends.hybrid_cache import HybridCache
from selfspec.engine.cache import KVCache
from selfspec.engine.request import Request
from selfspec.models.parts import ModelParts

PLAIN_LAYERS = {  # by name, since older versions of transformers lack some
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


@dataclass(frozen=True)
class History:
    """What the head needs of the cached tokens. It rides on the Cache, and is dropped if that no longer fits it."""

    input_ids: Tensor
    mask: Tensor
    taps: list[int]
    states: list[Tensor]
    first: list[int]


def is_plain_cache(cache: object, parts: ModelParts) -> bool:
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return False
    if parts.is_hybrid and (len(cache.layers) != parts.depth or any(map(cache.is_recording_past, range(parts.depth)))):
        return False
    return all(type(layer).__name__ in PLAIN_LAYERS for layer in cache.layers)


def cached_length(cache: DynamicCache | None) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def load_cache(request: Request, ours: KVCache, parts: ModelParts) -> list[int]:
    """Copies the caller's cache into ours, and returns how many tokens each row then has."""
    cache, mask = request.cache, request.mask
    if not (past := cached_length(cache)):
        return [0] * len(mask)
    lengths = mask[:, :past].sum(1).tolist()
    if isinstance(ours, HybridCache):
        ours.settle(lengths)
        for (index, slot), state in ours.recurrences.items():
            state.value.copy_(cache.get_recurrent_state(index) if slot is None else cache.get_conv_state(index, slot))
    for index in parts.keyed:
        layer = cache.layers[index]
        held = mask[:, past - layer.keys.shape[2] : past]  # a sliding layer holds only its window
        for source, target in zip((layer.keys, layer.values), ours.layer(index), strict=True):
            for row, length in enumerate(lengths):
                real = source[row][:, held[row].to(source.device)]
                target[row, :, length - real.shape[1] : length] = real
    history = _history(request, past)
    if history and history.taps == ours.taps:
        for source, target in zip(history.states, ours.states, strict=True):
            target[..., : max(lengths), :] = source[..., : max(lengths), :]
        ours.set_first(list(map(min, history.first, lengths)))
    else:
        ours.set_first(list(lengths))
    return lengths


def _history(request: Request, past: int) -> History | None:
    """If it covers all that the caller's cache holds."""
    history, mask = getattr(request.cache, "selfspec_history", None), request.mask
    if not isinstance(history, History) or len(history.mask) != len(mask):
        return None
    known = min(past, history.mask.shape[1])  # stock `generate` may have added to the cache since
    same_mask = torch.equal(history.mask[:, :known], mask[:, :known])
    if not (same_mask and torch.equal(history.input_ids[:, :known], request.input_ids[:, :known].cpu())):
        warnings.warn(
            "The cache was filled from other tokens than this prompt starts with, so the answer follows a mix of "
            "the two. Pass a new cache, or crop this one to where they agree.",
            stacklevel=2,
        )
        return None
    return history if known == past else None


def extend_cache(request: Request, sequences: Tensor, ours: KVCache, parts: ModelParts) -> None:
    """Appends what stock `generate` would have: every column but the last, padding included."""
    cache, mask = request.cache, request.mask
    past, end = cached_length(cache), sequences.shape[1] - 1
    mask = F.pad(mask, (0, end - mask.shape[1]), value=True)
    slots = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
    extended = copy.copy(cache)  # so that an interrupt leaves the caller's as it was
    extended.layers = list(map(copy.deepcopy if parts.is_hybrid else copy.copy, cache.layers))
    if isinstance(ours, HybridCache):
        ours.settle(mask.sum(1).tolist())
        _extend_states(extended, ours, parts, end - past)
    for index in parts.keyed:
        keys, values = ours.layer(index)
        rows, columns = ours.rows.to(keys.device), slots.to(keys.device)
        extended.update(keys[rows, :, columns].transpose(1, 2), values[rows, :, columns].transpose(1, 2), index)
    states = [state[..., : int(slots.max()) + 1, :].clone() for state in ours.states]
    extended.selfspec_history = History(sequences[:, :end].to("cpu", copy=True), mask, ours.taps, states, ours.first)
    vars(cache).update(vars(extended))


def _extend_states(cache: DynamicCache, ours: HybridCache, parts: ModelParts, count: int) -> None:
    for (index, slot), state in ours.recurrences.items():
        if slot is None:
            cache.update_recurrent_state(state.value.to(parts.kinds[index].recurrent_state), index)
        else:  # it counts its tokens by the inputs that it is given
            taps = state.value.shape[-1]
            cache.update_conv_state(F.pad(state.value, (count - taps, 0)), index, slot, conv_kernel_size=taps)
