"""The parts of a layer that has sizes of its own, whatever the model's family. They are Llama's, or Qwen3's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from selfspec.hf.rope import rotate

MOST_TAPS = 32

Turn = Callable[[Tensor], Tensor]  # rotates [batch, head, token, size] to the tokens' positions


class LayerDesign(BaseModel):
    """A design says what a head reads, and gives its sizes. The defaults are those of a head that selfspec trains."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    taps: tuple[int, ...] = Field(min_length=1, max_length=MOST_TAPS)  # tap i is the input of layer i, counted from 0
    heads: int = Field(ge=1, le=1024)
    key_value_heads: int = Field(ge=1, le=1024)
    head_size: int = Field(ge=2, le=1024, multiple_of=2)
    intermediate_size: int = Field(ge=1, le=1 << 18)
    rope_theta: float = Field(default=1e5, gt=1)
    rope_scaling: dict[str, Any] = {}  # the rest of transformers' `rope_parameters`
    rotated_share: float = Field(default=1.0, gt=0, le=1)  # of each head's features
    context: int | None = Field(default=None, ge=1)  # tokens, if it was trained elsewhere
    epsilon: float = Field(default=1e-6, gt=0)
    has_bias: bool = False
    norms_heads: bool = False  # as Qwen3 does to queries and keys

    @model_validator(mode="after")
    def _shares_keys(self) -> "LayerDesign":
        if self.heads % self.key_value_heads:
            raise ValueError("the heads must share keys evenly")
        return self


class Rotary:
    def __init__(self, frequencies: Tensor, scale: float = 1.0) -> None:
        self.frequencies = frequencies
        self.scale = scale

    @classmethod
    def of(cls, design: LayerDesign, device: torch.device) -> "Rotary":
        if design.rope_scaling:
            rope = design.rope_scaling | {
                "rope_theta": design.rope_theta,
                "partial_rotary_factor": design.rotated_share,
            }
            config = LlamaConfig(
                head_dim=design.head_size, max_position_embeddings=design.context, rope_parameters=rope
            )
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
            return cls(frequencies.to(device), scale)
        size = int(design.head_size * design.rotated_share)
        steps = torch.arange(0, size, 2, device=device, dtype=torch.float32)
        return cls(design.rope_theta ** (-steps / size))

    def at(self, positions: Tensor) -> Turn:
        angles = positions[..., None].to(self.frequencies) * self.frequencies
        rotations = (angles.cos() * self.scale, angles.sin() * self.scale)
        # gpt-oss turns as Llama does, from tables that hold each angle once.
        return lambda heads: rotate(heads, rotations, "gpt_oss").to(heads.dtype)


class Norm(nn.RMSNorm):
    """It follows a matmul, whose output is narrower than this one's weights while the head learns."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class Attention(nn.Module):
    """It has the projections alone, since a head's queries, keys and values meet in the cache."""

    def __init__(self, inputs: int, width: int, design: LayerDesign) -> None:
        super().__init__()
        size = design.head_size
        self.head_size = size
        self.q_proj = nn.Linear(inputs, design.heads * size, design.has_bias)
        self.k_proj = nn.Linear(inputs, design.key_value_heads * size, design.has_bias)
        self.v_proj = nn.Linear(inputs, design.key_value_heads * size, design.has_bias)
        self.o_proj = nn.Linear(design.heads * size, width, design.has_bias)
        self.q_norm = Norm(size, design.epsilon) if design.norms_heads else nn.Identity()
        self.k_norm = Norm(size, design.epsilon) if design.norms_heads else nn.Identity()

    def queries(self, x: Tensor, turn: Turn) -> Tensor:
        return turn(self.q_norm(split_heads(self.q_proj(x), self.head_size)))

    def entries(self, x: Tensor, turn: Turn) -> tuple[Tensor, Tensor]:
        keys = self.k_norm(split_heads(self.k_proj(x), self.head_size))
        return turn(keys), split_heads(self.v_proj(x), self.head_size)

    def output(self, mixed: Tensor) -> Tensor:
        return self.o_proj(join_heads(mixed))


class Mlp(nn.Module):
    def __init__(self, width: int, design: LayerDesign) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, design.intermediate_size, bias=False)
        self.up_proj = nn.Linear(width, design.intermediate_size, bias=False)
        self.down_proj = nn.Linear(design.intermediate_size, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def split_heads(x: Tensor, size: int) -> Tensor:
    """Turns [batch, token, features] into [batch, head, token, size]."""
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)
