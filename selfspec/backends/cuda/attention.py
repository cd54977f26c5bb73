"""Attention for a tree or for plain text, with no mask in memory.

The kernel reads each row's length from the device, so one recorded graph serves every length. A few queries would
leave most of the GPU idle, so the context is split among programs and their sums are merged (flash decoding).
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from selfspec.engine.tree import PassLayout

MOST_SPLITS = 32
LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Visible:
    """A token sees the slots from `lowest` to below `prefix`, and slot prefix + n where `branch` is true."""

    lowest: Tensor  # [batch, tokens]
    prefix: Tensor
    slots: Tensor  # its own, which is the last that it sees
    branch: Tensor  # [batch, tokens, nodes]

    @classmethod
    def of(cls, layout: PassLayout, window: int | None) -> "Visible":
        slots = layout.slots
        lowest = torch.zeros_like(slots) if layout.first is None else torch.minimum(layout.first[:, None], slots)
        branch = slots.new_empty(*slots.shape, 0, dtype=torch.bool) if layout.branch is None else layout.branch
        if window is not None:
            lowest = torch.maximum(lowest, layout.positions + (1 - window))
            if window < branch.shape[-1]:  # a window counts positions, and a node's slot lies past its position
                branch = branch & (layout.prefix[..., None] + branch.cumsum(-1) > lowest[..., None])
        return cls(*(part.contiguous() for part in (lowest, layout.prefix, slots, branch)))


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Visible, scale: float) -> Tensor:
    """Queries are [batch, tokens, heads, size], and the cache is [batch, key heads, capacity, size]."""
    batch, tokens, heads, size = queries.shape
    _, key_heads, capacity, _ = keys.shape
    group, padded = heads // key_heads, max(16, triton.next_power_of_2(size))
    tile = 64 if padded * keys.itemsize <= 256 else 32  # so that it fits the shared memory of any GPU since Ampere
    rows = 16 if tokens * group <= 64 else tile
    blocks = triton.cdiv(tokens * group, rows)
    splits = max(1, min(MOST_SPLITS, 2 * _processors(keys.device) // (blocks * batch * key_heads)))
    mixed = torch.empty_like(queries)
    kept = batch * tokens * heads * splits if splits > 1 else 1
    parts, log_sums = (keys.new_empty(shape, dtype=torch.float32) for shape in ((kept, size), (kept,)))
    _attend[(blocks, batch * key_heads, splits)](
        *(queries, keys, values, mixed, parts, log_sums, *vars(visible).values()),
        *(scale * LOG2_E, tokens, visible.branch.shape[-1], capacity, key_heads, group, size, padded, rows, tile),
        num_stages=2,
        enable_fp_fusion=True,
    )
    if splits > 1:
        _merge[(batch * tokens * heads,)](
            parts, log_sums, mixed, splits, size, padded, MOST_SPLITS, enable_fp_fusion=True
        )
    return mixed.flatten(2)


@cache
def _processors(device: torch.device) -> int:
    """Triton's interpreter, on a CPU, gets a few so that it splits too."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@triton.jit(do_not_specialize=["lowest", "prefix", "slots", "branch", "tokens", "nodes", "capacity"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, mixed: tl.tensor, parts: tl.tensor, log_sums: tl.tensor,
    lowest: tl.tensor, prefix: tl.tensor, slots: tl.tensor, branch: tl.tensor,
    scale: tl.tensor, tokens: tl.tensor, nodes: tl.tensor, capacity: tl.tensor,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS of the queries that share a key head, and one split of their context."""
    cache_head, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = rows < tokens * GROUP
    rows = tl.minimum(rows, tokens * GROUP - 1)
    token = cache_head // KEY_HEADS * tokens + rows // GROUP
    query = (token * KEY_HEADS + cache_head % KEY_HEADS) * GROUP + rows % GROUP
    columns = tl.arange(0, PADDED)[None, :]
    inside = columns < SIZE
    q = tl.load(queries + query[:, None] * SIZE + columns, inside, 0)
    low, high = tl.load(lowest + token).to(tl.int32)[:, None], tl.load(prefix + token).to(tl.int32)[:, None]

    start, end = tl.min(tl.minimum(low, high)), tl.max(tl.load(slots + token).to(tl.int32)) + 1
    share = tl.cdiv(end - start, splits * TILE) * TILE
    start += split * share
    end = tl.minimum(end, start + share)

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that has seen nothing yet stays a number
    total, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(start, end, TILE):
        slot = first + tl.arange(0, TILE)
        at, held = (cache_head * capacity + slot[:, None]) * SIZE + columns, (slot[:, None] < end) & inside
        scores = tl.dot(q, tl.trans(tl.load(keys + at, held, 0)), input_precision="ieee") * scale
        node = slot[None, :] - high
        sees = (node < 0) & (slot[None, :] >= low)
        if (nodes > 0) & (first + TILE > tl.min(high)):
            sees |= tl.load(branch + token[:, None] * nodes + node, (node >= 0) & (node < nodes), 0) != 0
        scores = tl.where(sees, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = tl.load(values + at, held, 0)
        sums = sums * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total, peak = total * decay + tl.sum(weights, 1), new_peak

    total = tl.maximum(total, 1e-30)
    sums /= total[:, None]
    if splits == 1:
        tl.store(mixed + query[:, None] * SIZE + columns, sums, real[:, None] & inside)
    else:
        part = query * splits + split
        tl.store(log_sums + part, peak + tl.log2(total), real)
        tl.store(parts + part[:, None] * SIZE + columns, sums, real[:, None] & inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    mixed: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query, split, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, PADDED)
    part, real, inside = query * splits + split, split < splits, columns < SIZE
    logs = tl.load(log_sums + part, real, float("-inf"))
    means = tl.load(parts + part[:, None] * SIZE + columns[None, :], real[:, None] & inside[None, :], 0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(mixed + query * SIZE + columns, tl.sum(means * weights[:, None], 0) / tl.sum(weights), inside)
