"""The EAGLE-3 head's sizes and forward pass are here. Its modules have the names that other engines load."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor, nn

from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts

EPSILON = 1e-6

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of queries, keys and values, all [batch, head, token, size]


class Eagle3Design(BaseModel):
    """A design says what a head reads, and gives its sizes."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    taps: tuple[int, int, int]  # tap i is the input of layer i, counted from 0
    heads: int = Field(ge=1, le=1024)
    key_value_heads: int = Field(ge=1, le=1024)
    head_size: int = Field(ge=2, le=1024, multiple_of=2)
    intermediate_size: int = Field(ge=1, le=1 << 18)
    rope_theta: float = Field(default=1e5, gt=1)

    @model_validator(mode="after")
    def _is_sound(self) -> "Eagle3Design":
        if not 0 < self.taps[0] < self.taps[1] < self.taps[2] or self.heads % self.key_value_heads:
            raise ValueError("the taps must ascend from 1, and the heads must share keys evenly")
        return self

    @classmethod
    def usual(cls, parts: ModelParts, taps: list[int] | None = None) -> "Eagle3Design":
        """It has the model's key heads, since SGLang budgets a head's cache as one more layer of the model's."""
        width = parts.config.hidden_size
        last = parts.shapes[-1]
        depth = parts.depth
        # The engines read the config as Llama's, whose width must divide by its heads.
        most = min(parts.config.num_attention_heads, 1024)
        heads = max((n for n in range(last.heads, most + 1, last.heads) if width % n == 0), default=last.heads)
        low, middle, high = taps or usual_taps(depth)
        return cls(
            taps=(low, middle, high),
            heads=heads,
            key_value_heads=last.heads,
            head_size=last.key_size,
            intermediate_size=math.ceil(width * 8 / 3 / 256) * 256,
        )


def usual_taps(depth: int) -> list[int]:
    return [2, depth // 2, depth - 3] if depth >= 8 else [1, depth // 2, depth - 1]


def check_taps(taps: list[int], depth: int) -> None:
    if depth < 4:
        raise SelfSpecError(f"An EAGLE-3 head taps three layers after the first, and this model has only {depth}.")
    if len(taps) != 3 or not 0 < taps[0] < taps[1] < taps[2] < depth:
        raise SelfSpecError(f"The taps {taps} do not fit the model. Choose three rising layers from 1 to {depth - 1}.")


class Eagle3Module(nn.Module):
    """Its weights are empty until they are loaded or fitted."""

    def __init__(self, width: int, design: Eagle3Design, device: torch.device) -> None:
        super().__init__()
        with torch.device("meta"):
            self.fc = nn.Linear(3 * width, width, bias=False)
            self.midlayer = _Layer(width, design)
            self.norm = nn.RMSNorm(width, EPSILON)
        steps = torch.arange(0, design.head_size, 2, device=device, dtype=torch.float32)
        self.frequencies = design.rope_theta ** (-steps / design.head_size)

    def forward(self, embeddings: Tensor, before: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`before` is `g`. Training and drafting differ only in `attend`, which brings the mask and the cache."""
        angles = positions[:, None, :, None].to(self.frequencies) * self.frequencies
        return self.midlayer(embeddings, before, angles.cos(), angles.sin(), attend)


class _Layer(nn.Module):
    def __init__(self, width: int, design: Eagle3Design) -> None:
        super().__init__()
        queries = design.heads * design.head_size
        keys = design.key_value_heads * design.head_size
        self.head_size = design.head_size
        inner = design.intermediate_size
        self.input_layernorm = nn.RMSNorm(width, EPSILON)
        self.hidden_norm = nn.RMSNorm(width, EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(width, EPSILON)
        self.self_attn = _linears(
            q_proj=(2 * width, queries), k_proj=(2 * width, keys), v_proj=(2 * width, keys), o_proj=(queries, width)
        )
        self.mlp = _linears(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width))

    def forward(self, embeddings: Tensor, before: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attention = self.self_attn
        mlp = self.mlp
        both = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(before)], -1)
        queries, keys, values = (
            attention[name](both).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        mixed = attend(_rotate(queries, cos, sin), _rotate(keys, cos, sin), values)
        hidden = before + attention["o_proj"](mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(hidden)
        return hidden + mlp["down_proj"](F.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
