"""The work between a layer's products. Each kernel rounds to the model's dtype wherever the stock modules do."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from selfspec.engine.tree import PassLayout

GATE_BLOCK = 1024
AS_WRITTEN = {"enable_fp_fusion": False}  # a fused multiply-add would skip one of stock's roundings


def add_and_normalize(hidden: Tensor, branch: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """The residual stream with `branch` added, and its RMS norm."""
    hidden, width = hidden.contiguous(), hidden.shape[-1]
    total = hidden if branch is None else torch.empty_like(hidden, dtype=torch.result_type(hidden, branch))
    normed = torch.empty_like(total, dtype=torch.result_type(total, norm.weight))
    branch, block = None if branch is None else branch.contiguous(), triton.next_power_of_2(width)
    _add_and_normalize[(hidden.numel() // width,)](
        hidden, branch, norm.weight, total, normed, norm.variance_epsilon, width, block, num_warps=8, **AS_WRITTEN
    )
    return total, normed


def rotate_and_store(
    projected: list[Tensor], attention: Any, rotary: Any, layout: PassLayout, keys: Tensor, values: Tensor
) -> Tensor:
    """Takes new queries, keys and values. Returns the rotated queries, and puts the others in the cache."""
    batch, tokens, _ = projected[0].shape
    _, key_heads, capacity, size = keys.shape
    heads = projected[0].shape[-1] // size
    queries = keys.new_empty(batch, tokens, heads, size)
    norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    _rotate_and_store[(batch * tokens, heads + key_heads)](
        *(part.contiguous() for part in projected),
        *(norm and norm.weight for norm in norms),
        *(queries, keys, values, layout.positions, layout.slots, rotary.inv_freq),
        *(float(rotary.attention_scaling), norms[0].variance_epsilon if norms[0] else 0.0, tokens, capacity),
        *(heads, key_heads, size, triton.next_power_of_2(size)),
        num_warps=1,
        **AS_WRITTEN,
    )
    return queries


def gate(gates: Tensor, inputs: Tensor) -> Tensor:
    """silu(gates) * inputs"""
    gated, count = gates.new_empty(gates.shape), gates.numel()
    _gate[(triton.cdiv(count, GATE_BLOCK),)](
        gates.contiguous(), inputs.contiguous(), gated, count, GATE_BLOCK, **AS_WRITTEN
    )
    return gated


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a.to(tl.float32) * b.to(tl.float32)).to(b.dtype)


@triton.jit
def _inverse_rms(x: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide) / SIZE + epsilon)


@triton.jit
def _add_and_normalize(
    hidden: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(hidden + at, inside, 0)
    scales = tl.load(weight + columns, inside, 0).to(tl.float32)
    if branch is not None:
        x = (x.to(tl.float32) + tl.load(branch + at, inside, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, x, inside)
    tl.store(normed + at, scales * _product(_inverse_rms(x, epsilon, WIDTH), x).to(tl.float32), inside)


@triton.jit
def _rotated(
    head: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Each element turns with its partner in the other half of the head."""
    own = tl.arange(0, BLOCK)
    partner, inside = (own + SIZE // 2) % SIZE, own < SIZE
    x, y = tl.load(head + own, inside, 0), tl.load(head + partner, inside, 0)
    if norm is not None:
        inverse = _inverse_rms(x, epsilon, SIZE)
        x = _product(tl.load(norm + own, inside, 0), _product(inverse, x))
        y = _product(tl.load(norm + partner, inside, 0), _product(inverse, y))
    straight, across = _product(cos.to(x.dtype), x).to(tl.float32), _product(sin.to(y.dtype), y).to(tl.float32)
    return tl.where(own < SIZE // 2, straight - across, straight + across)


@triton.jit(do_not_specialize=["positions", "slots", "tokens", "capacity"])
def _rotate_and_store(
    new_queries: tl.tensor, new_keys: tl.tensor, new_values: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, frequencies: tl.tensor,
    amplitude: tl.tensor, epsilon: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = tl.arange(0, BLOCK)
    inside = own < SIZE
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + own % (SIZE // 2)).to(tl.float32)
    cos, sin = tl.cos(angles) * amplitude, tl.sin(angles) * amplitude
    if head < HEADS:
        at = (token * HEADS + head) * SIZE
        tl.store(queries + at + own, _rotated(new_queries + at, query_norm, cos, sin, epsilon, SIZE, BLOCK), inside)
    else:
        at = (token * KEY_HEADS + head - HEADS) * SIZE
        cached = ((token // tokens * KEY_HEADS + head - HEADS) * capacity + tl.load(slots + token)) * SIZE + own
        tl.store(keys + cached, _rotated(new_keys + at, key_norm, cos, sin, epsilon, SIZE, BLOCK), inside)
        tl.store(values + cached, tl.load(new_values + at + own, inside), inside)


@triton.jit
def _gate(gates: tl.tensor, inputs: tl.tensor, gated: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gates + at, at < count)
    silu = x.to(tl.float32) / (1 + tl.exp(-x.to(tl.float32)))
    tl.store(gated + at, _product(tl.load(inputs + at, at < count), silu.to(x.dtype)), at < count)
