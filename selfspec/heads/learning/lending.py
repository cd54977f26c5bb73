"""Shows a head what the model's attention did on the teacher's texts, so that the head can learn to borrow it.

The teacher records each layer's input. The layer runs on that again, but only until it is about to attend.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from selfspec.backends.cpu.views import rounded
from selfspec.backends.eager.layers import with_clones
from selfspec.heads.borrowing import Borrowed
from selfspec.heads.learning.batches import CHUNK_TOKENS, Sample
from selfspec.hf.kinds import is_mixer
from selfspec.hf.parts import ModelParts
from selfspec.hf.rope import ROPES, rotate
from selfspec.hf.sample import FAILURES
from selfspec.utils.compat import set_attention_name, set_forward

STOPPING_ATTENTION = "selfspec_stopping"
ROPE_TOLERANCE = 0.03  # above what half precision makes of a rotation


@dataclass
class _AboutToAttend(Exception):
    """Ends a layer's forward. The tensors are [1, heads, tokens, size], and the queries suit the default scaling."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def _stop(module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **settings: Any) -> None:
    usual = queries.shape[-1] ** -0.5
    raise _AboutToAttend(queries * ((settings.get("scaling") or usual) / usual), keys, values)


class _PassingCache:
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.entries = keys, values
        return keys, values

    def get_seq_length(self, *args: Any) -> int:
        return 0


class Lender:
    """It runs one of the model's layers up to its attention."""

    def __init__(self, parts: ModelParts, index: int) -> None:
        self.parts = parts
        self.index = index
        AttentionInterface.register(STOPPING_ATTENTION, _stop)
        config = copy.deepcopy(parts.config)
        set_attention_name(config, STOPPING_ATTENTION)

        def change(clone: Any) -> None:
            if is_mixer(clone):  # one beside the attention adds nothing to its inputs
                set_forward(clone, lambda _, hidden_states, **__: torch.zeros_like(hidden_states))
            elif hasattr(clone, "config"):
                clone.config = config

        layer = rounded(parts.layers[index])
        self.layer = with_clones(layer, lambda part: hasattr(part, "is_causal") or is_mixer(part), change)

    def offer(self) -> Borrowed | None:
        """Returns all of its attention, or None if that works in a way that a head cannot repeat."""
        hidden = self.parts.sample.states[self.index]
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        try:
            unturned = self._run(hidden, positions * 0).queries
            seen = self._run(hidden, positions)
        except FAILURES:
            return None
        key_heads = seen.keys.shape[1]
        for rope in (None, *ROPES):
            try:
                # A rope may stretch its queries too, so both are turned back.
                start = self._turned_back(unturned, positions * 0, rope)
                error = self._turned_back(seen.queries, positions, rope) - start
            except FAILURES:
                continue
            if error.norm() <= ROPE_TOLERANCE * start.norm():
                group = seen.queries.shape[1] // key_heads
                return Borrowed(layer=self.index, key_heads=list(range(key_heads)), group=group, rope=rope)
        return None

    def lend(self, borrowed: Borrowed, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the unturned queries, [tokens, features], and each key beside its value, [tokens, heads, size]."""
        seen = self._run(hidden[None], positions[None])
        grouped = seen.queries.unflatten(1, (-1, borrowed.group))[:, borrowed.key_heads].flatten(1, 2)
        queries = self._turned_back(grouped, positions[None], borrowed.rope)
        entries = torch.cat([seen.keys[0, borrowed.key_heads], seen.values[0, borrowed.key_heads]], -1)
        return queries[0].transpose(0, 1).flatten(1), entries.transpose(0, 1)

    def _turned_back(self, queries: Tensor, positions: Tensor, rope: str | None) -> Tensor:
        queries = queries.float()
        if rope is None:
            return queries
        cos, sin = self.parts.rotations(queries, positions.to(queries.device), self.index)
        stretch = cos.square() + sin.square()
        return rotate(queries, (cos / stretch, -sin / stretch), rope)

    @torch.no_grad()
    def _run(self, hidden: Tensor, positions: Tensor) -> _AboutToAttend:
        parts = self.parts
        shape = parts.kinds[self.index].shape
        assert shape is not None
        hidden = hidden.to(shape.device, parts.dtype)
        positions = positions.to(shape.device)
        cache = _PassingCache()
        arguments = parts.layer_arguments(positions, parts.rotations(hidden, positions, self.index))
        try:
            self.layer(hidden, attention_mask=None, **arguments, **{parts.cache_keyword: cache})
        except _AboutToAttend as seen:
            keys, values = cache.entries
            if seen.keys is keys and seen.values is values:
                return seen.with_traceback(None)
        raise ValueError("the layer does not attend plainly to what it stores")


def with_attention(
    parts: ModelParts, borrowed: Sequence[Borrowed], samples: list[Sample], taps: list[int], kept_taps: int
) -> Iterator[Sample]:
    """Trades the layers' inputs for their attention, and keeps the first `kept_taps`.

    It keeps their order, and empties `samples` as it goes, so that a buffer never lies in memory twice.
    """
    lenders = [Lender(parts, each.layer) for each in borrowed]
    while samples:
        chunk = [samples.pop(0)]
        while samples and sum(len(sample.tokens) for sample in chunk) < CHUNK_TOKENS:
            chunk.append(samples.pop(0))
        lengths = [len(sample.tokens) for sample in chunk]
        positions = torch.cat([torch.arange(length) for length in lengths])
        queries = []
        entries = []
        for lender, each in zip(lenders, borrowed, strict=True):
            place = 1 + taps.index(each.layer)
            hidden = torch.cat([sample.states[place] * sample.sizes[place, :, None] for sample in chunk])
            own_queries, own_entries = (
                part.to("cpu", torch.bfloat16) for part in lender.lend(each, hidden, positions)
            )
            queries.append(own_queries)
            entries.append(own_entries.split(lengths))
        for number, (sample, asked) in enumerate(zip(chunk, torch.cat(queries, 1).split(lengths), strict=True)):
            yield replace(
                sample,
                states=sample.states[: 1 + kept_taps].clone(),
                sizes=sample.sizes[: 1 + kept_taps],
                queries=asked,
                entries={each.layer: texts[number] for each, texts in zip(borrowed, entries, strict=True)},
            )
