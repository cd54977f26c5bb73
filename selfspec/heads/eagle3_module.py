"""The EAGLE-3 head's sizes and forward pass are here. Its modules have the names that other engines load."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from selfspec.errors import SelfSpecError
from selfspec.heads.layers import Attention, LayerDesign, Mlp, Rotary, Turn
from selfspec.hf.parts import ModelParts

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of queries, keys and values, all [batch, head, token, size]


class Eagle3Design(LayerDesign):
    """Published heads differ in where they norm. These options have the names that their configs have."""

    norm_before_fc: bool = False  # one norm over all taps...
    fc_norm: bool = False  # ...or one for each
    norm_before_residual: bool = False
    norm_output: bool = False  # the next step takes the normed output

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
            rope_theta=1e5,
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
        tapped = len(design.taps) * width
        self.norms_output = design.norm_output
        self.rotary = Rotary.of(design, device)
        with torch.device("meta"):
            self.input_norm = nn.RMSNorm(tapped, design.epsilon) if design.norm_before_fc else nn.Identity()
            self.fc_norm = nn.ModuleList(
                nn.RMSNorm(width, design.epsilon) if design.fc_norm else nn.Identity() for _ in design.taps
            )
            self.fc = nn.Linear(tapped, width, bias=False)
            self.midlayer = _Layer(width, design)
            self.norm = nn.RMSNorm(width, design.epsilon)

    def fuse(self, taps: list[Tensor]) -> Tensor:
        """Returns `g`."""
        normed = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        return self.fc(self.input_norm(torch.cat(normed, -1)))

    def forward(self, embeddings: Tensor, before: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`before` is `g`. Training and drafting differ only in `attend`, which brings the mask and the cache."""
        output = self.midlayer(embeddings, before, self.rotary.at(positions), attend)
        return self.norm(output) if self.norms_output else output


class _Layer(nn.Module):
    def __init__(self, width: int, design: Eagle3Design) -> None:
        super().__init__()
        self.norms_residual = design.norm_before_residual
        self.input_layernorm = nn.RMSNorm(width, design.epsilon)
        self.hidden_norm = nn.RMSNorm(width, design.epsilon)
        self.post_attention_layernorm = nn.RMSNorm(width, design.epsilon)
        self.self_attn = Attention(2 * width, width, design)
        self.mlp = Mlp(width, design)

    def forward(self, embeddings: Tensor, before: Tensor, turn: Turn, attend: Attend) -> Tensor:
        attention = self.self_attn
        normed = self.hidden_norm(before)
        both = torch.cat([self.input_layernorm(embeddings), normed], -1)
        mixed = attend(attention.queries(both, turn), *attention.entries(both, turn))
        hidden = (normed if self.norms_residual else before) + attention.output(mixed)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
