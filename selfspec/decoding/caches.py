"""Carries a conversation between our store and the transformers Cache that callers hold."""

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
    if not (
        isinstance(history, History)
        and history.exits == exits
        and torch.equal(history.input_ids[:, :past], input_ids[:, :past].cpu())
        and torch.equal(history.mask[:, :past], mask[:, :past])
    ):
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
    for index in range(depth):
        keys, values = store.layer(index)
        rows, columns = store.rows.to(keys.device), slots.to(keys.device)
        cache.update(keys[rows, :, columns].transpose(1, 2), values[rows, :, columns].transpose(1, 2), index)
    states = [state[..., : int(slots.max()) + 1, :].clone() for state in store.states]
    cache.selfspec_history = History(sequences[:, :end].to("cpu", copy=True), mask, exits, states, first)
