"""The EAGLE-3 head (Li et al., 2025), as vLLM, SGLang and llama.cpp compute it, under the names that they load.

    g = fc([three states of the token before])
    r = g + attention([norm(embedding) ; norm(g)])
    y = r + mlp(norm(r))

`y` goes through `norm` and the model's LM head, and is the `g` of the next drafted token. No layer of the model
runs on a draft.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor, nn

from selfspec.errors import SelfSpecError
from selfspec.heads.loading import check_shapes, for_drafting
from selfspec.models.parts import ModelParts
from selfspec.models.weights import head_like

EPSILON = 1e-6
RECORDED = 4  # states of each token: its embedding and three taps. A cache has a spare layer for each.

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of queries, keys and values, all [batch, head, token, size]


class Design(BaseModel):
    """What a head reads, and its sizes."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    taps: tuple[int, int, int]  # tap i is the input of layer i, counted from 0
    heads: int = Field(ge=1, le=1024)
    key_value_heads: int = Field(ge=1, le=1024)
    head_size: int = Field(ge=2, le=1024, multiple_of=2)
    intermediate_size: int = Field(ge=1, le=1 << 18)
    rope_theta: float = Field(default=1e5, gt=1)

    @model_validator(mode="after")
    def _is_sound(self) -> "Design":
        if not 0 < self.taps[0] < self.taps[1] < self.taps[2] or self.heads % self.key_value_heads:
            raise ValueError("the taps must ascend from 1, and the heads must share keys evenly")
        return self

    @classmethod
    def usual(cls, parts: ModelParts, taps: list[int] | None = None) -> "Design":
        """A token reaches the head only through attention's values, so it takes as many of them as it can."""
        width, last, depth = parts.config.hidden_size, parts.shapes[-1], parts.depth
        # The engines read the config as Llama's, whose width must divide by its heads.
        most = min(parts.config.num_attention_heads, 1024)
        heads = max((n for n in range(last.heads, most + 1, last.heads) if width % n == 0), default=last.heads)
        layers = max(n for n in range(1, RECORDED + 1) if heads % (n * last.heads) == 0)
        low, middle, high = taps or usual_taps(depth)
        return cls(
            taps=(low, middle, high),
            heads=heads,
            key_value_heads=layers * last.heads,
            head_size=last.key_size,
            intermediate_size=-(-width * 8 // 3 // 256) * 256,
        )


def usual_taps(depth: int) -> list[int]:
    return [2, depth // 2, depth - 3] if depth >= 8 else [1, depth // 2, depth - 1]


def check_taps(taps: list[int], depth: int) -> None:
    if depth < 4:
        raise SelfSpecError(f"An EAGLE-3 head taps three layers after the first, and this model has only {depth}.")
    if len(taps) != 3 or not 0 < taps[0] < taps[1] < taps[2] < depth:
        raise SelfSpecError(f"The taps {taps} do not fit the model. Choose three rising layers from 1 to {depth - 1}.")


class Eagle3Head(nn.Module):
    """Its weights are empty until they are loaded or fitted."""

    def __init__(self, parts: ModelParts, design: Design) -> None:
        super().__init__()
        check_taps(list(design.taps), parts.depth)
        width, last = parts.config.hidden_size, parts.shapes[-1]
        layers, rest = divmod(design.key_value_heads, last.heads)
        if rest or layers > RECORDED or {last.key_size, last.value_size} != {design.head_size}:
            raise SelfSpecError(
                f"An EAGLE-3 head's keys and values do not fit the cache of {parts.config.model_type}. "
                "Train an exit head, which is the default."
            )
        self.design = design
        with torch.device("meta"):
            self.fc = nn.Linear(3 * width, width, bias=False)
            self.midlayer = _Layer(width, design)
            self.norm = nn.RMSNorm(width, EPSILON)
        steps = torch.arange(0, design.head_size, 2, device=head_like(parts).device, dtype=torch.float32)
        self.frequencies = design.rope_theta ** (-steps / design.head_size)

    def forward(self, embeddings: Tensor, before: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`before` is `g`. Training and drafting differ only in `attend`, which brings the mask and the cache."""
        angles = positions[:, None, :, None].to(self.frequencies) * self.frequencies
        return self.midlayer(embeddings, before, angles.cos(), angles.sin(), attend)

    def check(self, rank: int | None, tensors: dict[str, Tensor]) -> None:
        check_shapes({name: tuple(weight.shape) for name, weight in self.named_parameters()}, tensors)

    def merged(self, parts: ModelParts, tensors: dict[str, Tensor]) -> "Eagle3Head":
        """Made ready for drafting."""
        like = head_like(parts)
        self.load_state_dict({name: tensor.to(like) for name, tensor in tensors.items()}, assign=True)
        return for_drafting(self.requires_grad_(False), parts)


class _Layer(nn.Module):
    def __init__(self, width: int, design: Design) -> None:
        super().__init__()
        queries, keys = design.heads * design.head_size, design.key_value_heads * design.head_size
        self.head_size, inner = design.head_size, design.intermediate_size
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            nn.RMSNorm(width, EPSILON) for _ in range(3)
        )
        self.self_attn = _linears(
            q_proj=(2 * width, queries), k_proj=(2 * width, keys), v_proj=(2 * width, keys), o_proj=(queries, width)
        )
        self.mlp = _linears(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width))

    def forward(self, embeddings: Tensor, before: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attention, mlp = self.self_attn, self.mlp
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
