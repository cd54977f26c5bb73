"""Carries a conversation between our store and the transformers Cache that callers hold."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from selfspec.runtime.store import Store


@dataclass(frozen=True)
class History:
    """What the head needs of the cached tokens. It rides on the Cache, and is dropped if that no longer fits it."""

    input_ids: Tensor
    mask: Tensor
    exits: list[int]
    states: list[Tensor]
    first: list[int]


def is_plain_cache(cache: Any) -> bool:
    plain_layers = all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in getattr(cache, "layers", ())
    )
    return isinstance(cache, DynamicCache) and plain_layers and not cache.offloading


def load_cache(cache: Any, input_ids: Tensor, mask: Tensor, exits: list[int], store: Store) -> list[int]:
    """Copies the cache into the store, and returns where each row's history starts for the head."""
    past = cache.get_seq_length()
    lengths = mask[:, :past].sum(1).tolist()
    for index, layer in enumerate(cache.layers):
        held = mask[:, past - layer.keys.shape[2] : past]  # a sliding layer holds only its window
        for source, target in zip((layer.keys, layer.values), store.layer(index), strict=True):
            for row, length in enumerate(lengths):
                real = source[row][:, held[row].to(source.device)]
                target[row, :, length - real.shape[1] : length] = real
    history = getattr(cache, "selfspec_history", None)
    if not isinstance(history, History) or len(history.mask) != len(mask):
        return lengths
    known = min(past, history.mask.shape[1])  # stock `generate` may have added to the cache since
    same_mask = torch.equal(history.mask[:, :known], mask[:, :known])
    if not (same_mask and torch.equal(history.input_ids[:, :known], input_ids[:, :known].cpu())):
        warnings.warn(
            "The cache was filled from other tokens than this prompt starts with, so the answer follows a mix of "
            "the two. Pass a new cache, or crop this one to where they agree.",
            stacklevel=2,
        )
        return lengths
    if known < past or history.exits != exits:
        return lengths
    for source, target in zip(history.states, store.states, strict=True):
        target[..., : max(lengths), :] = source[..., : max(lengths), :]
    return list(map(min, history.first, lengths))


def extend_cache(
    cache: Any, sequences: Tensor, mask: Tensor, exits: list[int], first: list[int], store: Store, depth: int
) -> None:
    """Appends what stock `generate` would have: every column but the last, padding included."""
    past, end = cache.get_seq_length(), sequences.shape[1] - 1
    mask = F.pad(mask, (0, end - mask.shape[1]), value=True)
    slots = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
    extended = copy.copy(cache)  # so that an interrupt leaves the caller's as it was
    extended.layers = list(map(copy.copy, cache.layers))
    for index in range(depth):
        keys, values = store.layer(index)
        rows, columns = store.rows.to(keys.device), slots.to(keys.device)
        extended.update(keys[rows, :, columns].transpose(1, 2), values[rows, :, columns].transpose(1, 2), index)
    states = [state[..., : int(slots.max()) + 1, :].clone() for state in store.states]
    extended.selfspec_history = History(sequences[:, :end].to("cpu", copy=True), mask, exits, states, first)
    vars(cache).update(vars(extended))
