"""Carries a conversation between our cache and the transformers Cache that callers hold."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from selfspec.decoding.cache import KVCache
from selfspec.decoding.request import Request
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts

PLAIN_LAYERS = {  # by name, since older versions of transformers lack some
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


@dataclass(frozen=True)
class Marks:
    """Holds a number from each of a late layer's last columns. It depends on the whole text up to its column."""

    layer: int
    numbers: Tensor  # [rows, columns]
    end: int  # the cache's length

    @classmethod
    def of(cls, cache: DynamicCache, layer: int) -> "Marks":
        return cls(layer, cache.layers[layer].values[:, 0, :, 0].clone(), cached_length(cache))

    def are_in(self, cache: DynamicCache, column: int) -> bool:
        """Says whether nobody has since cropped the cache and filled it anew, up to this column."""
        then = self._at(column)
        now = Marks.of(cache, self.layer)._at(column)
        return bool(then) and then == now

    def _at(self, column: int) -> list[float]:
        is_held = self.end - column <= self.numbers.shape[1]  # a sliding layer holds only its window
        return self.numbers[:, column - self.end].tolist() if is_held else []


@dataclass(frozen=True)
class History:
    """Holds the cached tokens, and what the head needs of them. It rides on a Cache that may change without it."""

    input_ids: Tensor
    mask: Tensor
    taps: list[int]
    states: list[Tensor]
    first: list[int]
    marks: Marks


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
    cache = request.cache
    mask = request.mask
    past = cached_length(cache)
    if not past:
        return [0] * len(mask)
    lengths = mask[:, :past].sum(1).tolist()
    if ours.recurrent:
        ours.recurrent.settle(lengths)
        for (index, slot), state in ours.recurrent.states.items():
            theirs = cache.get_recurrent_state(index) if slot is None else cache.get_conv_state(index, slot)
            state.value.copy_(theirs)
    for index in parts.keyed:
        layer = cache.layers[index]
        held = mask[:, past - layer.keys.shape[2] : past]  # a sliding layer holds only its window
        for source, target in zip((layer.keys, layer.values), ours.layer(index), strict=True):
            for row, length in enumerate(lengths):
                real = source[row][:, held[row].to(source.device)]
                target[row, :, length - real.shape[1] : length] = real
    history = _history(request, past)
    if history and history.taps == ours.taps:
        for source, target in zip(history.states, ours.head_states, strict=True):
            target[..., : max(lengths), :] = source[..., : max(lengths), :]
        ours.set_first(list(map(min, history.first, lengths)))
    else:
        ours.set_first(list(lengths))
    return lengths


def _history(request: Request, past: int) -> History | None:
    """Returns it only if it covers all that the caller's cache holds."""
    history = getattr(request.cache, "selfspec_history", None)
    if not isinstance(history, History):
        return None
    same_mask = torch.equal(history.mask[:, :past], request.mask[:, :past])
    same_tokens = torch.equal(history.input_ids[:, :past], request.input_ids[:, :past].cpu())
    return history if same_mask and same_tokens else None


def check_origin(cache: Any, input_ids: Tensor, mask: Tensor | None) -> None:
    """Refuses a cache that an earlier call of ours filled from other tokens. Of any other, nothing is known."""
    history = getattr(cache, "selfspec_history", None)
    is_whole_text = mask is None or mask.shape == input_ids.shape
    if not (isinstance(history, History) and is_whole_text and len(history.mask) == len(input_ids)):
        return
    known = min(cached_length(cache), history.mask.shape[1], input_ids.shape[1])  # it may be cropped, or extended
    differs = history.input_ids[:, :known] != input_ids[:, :known].cpu()
    if mask is not None:
        differs = (differs | ~history.mask[:, :known]) & mask[:, :known].bool().cpu()
    if differs.any() and history.marks.are_in(cache, known - 1):
        agreeing = int(differs.any(0).nonzero()[0])
        raise SelfSpecError(
            f"The cache was filled from another text, which parts from this prompt after {agreeing} tokens. "
            "Pass a new cache, or crop this one to that length. An answer that is decoded and tokenised again can "
            "come back as other tokens."
        )


def extend_cache(request: Request, sequences: Tensor, ours: KVCache, parts: ModelParts) -> None:
    """Appends what stock `generate` would have: every column but the last, padding included."""
    cache = request.cache
    mask = request.mask
    past = cached_length(cache)
    end = sequences.shape[1] - 1
    mask = F.pad(mask, (0, end - mask.shape[1]), value=True)
    slots = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
    extended = copy.copy(cache)  # so that an interrupt leaves the caller's as it was
    extended.layers = list(map(copy.deepcopy if parts.is_hybrid else copy.copy, cache.layers))
    if ours.recurrent:
        ours.recurrent.settle(mask.sum(1).tolist())
        _extend_states(extended, ours, parts, end - past)
    for index in parts.keyed:
        keys, values = ours.layer(index)
        rows = ours.rows.to(keys.device)
        columns = slots.to(keys.device)
        extended.update(keys[rows, :, columns].transpose(1, 2), values[rows, :, columns].transpose(1, 2), index)
    states = [state[..., : int(slots.max()) + 1, :].clone() for state in ours.head_states]
    tokens = sequences[:, :end].to("cpu", copy=True)
    marks = Marks.of(extended, parts.keyed[-1])
    extended.selfspec_history = History(tokens, mask, ours.taps, states, ours.first, marks)
    vars(cache).update(vars(extended))


def _extend_states(cache: DynamicCache, ours: KVCache, parts: ModelParts, count: int) -> None:
    for (index, slot), state in ours.recurrent.states.items():
        if slot is None:
            cache.update_recurrent_state(state.value.to(parts.kinds[index].recurrent_state), index)
        else:  # it counts its tokens by the inputs that it is given
            taps = state.value.shape[-1]
            cache.update_conv_state(F.pad(state.value, (count - taps, 0)), index, slot, conv_kernel_size=taps)
