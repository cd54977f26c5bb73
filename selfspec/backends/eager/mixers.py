"""Runs the layers of hybrids, whose mixers carry a state from token to token beside attention.

It calls the model's own layers, with stand-ins for the functions by which a mixer looks back along the text. All
else that a mixer does is token by token, so its own forward can then run a tree. The stand-ins go by the kind of
layer, not by the family, and take the arguments of the functions that they replace.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from selfspec.backends.eager.layers import ModuleStack, Writer, with_clones
from selfspec.decoding.recurrent import Scan, Window
from selfspec.hf.kinds import is_mixer
from selfspec.hf.parts import ModelParts
from selfspec.utils.compat import set_forward, with_functions


@dataclass
class MixerWriter(Writer):
    """Gives a hybrid's layer all that it needs of a cache."""

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> "MixerWriter":
        """A mixer only hands it on to one of the functions below."""
        return self

    def get_recurrent_states_to_keep(self, *args: Any) -> int:
        return 0

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        """The scan has logged its inputs instead."""

    def to(self, *args: Any) -> "MixerWriter":
        return self

    def sees(self, like: Tensor) -> Tensor | None:
        return None if self.layout.branch is None else self.layout.branch.to(like.device)

    def window(self, slot: int) -> Window:
        return cast(Window, self.cache.recurrent.states[self.index, slot])

    @property
    def scan(self) -> Scan:
        return cast(Scan, self.cache.recurrent.states[self.index, None])


def convolve(
    conv1d: nn.Conv1d,
    inputs: Tensor,
    cache: MixerWriter,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> Tensor:
    mixed = cache.window(state_idx).convolve(inputs, conv1d.weight, conv1d.bias, cache.sees(inputs))
    if activation:
        mixed = F.silu(mixed) if activation == "silu" else ACT2FN[activation](mixed)
    return mixed.to(inputs.dtype)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: MixerWriter,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, MixerWriter]:
    """Runs Gated DeltaNet, or Kimi's kind, which decays each key channel. Tensors start [rows, tokens, heads]."""
    cache = initial_state
    readers = torch.stack([query, key]).float()
    if use_qk_l2norm_in_kernel:
        readers = readers * torch.rsqrt(readers.square().sum(-1, keepdim=True) + 1e-6)
    query, key = _to_heads(readers, value.shape[2])
    decay = g if g.ndim == 4 else g[..., None]
    parts = (query * key.shape[3] ** -0.5, key, value, decay, beta[..., None])
    query, key, values, decay, beta = (part.transpose(1, 2).float() for part in parts)
    cache.scan.as_matrices = torch.Tensor.contiguous
    mixed = cache.scan.run(query, key, values, decay, beta, cache.sees(key))
    return mixed.transpose(1, 2).contiguous().to(value.dtype), cache


def mamba2(mixer: Any, x: Tensor, b: Tensor, c: Tensor, step: Tensor, cache: MixerWriter, **_: Any) -> Tensor:
    """Tensors are [rows, tokens, size]."""
    step = F.softplus(step + mixer.dt_bias).float()
    if cache.layout.branch is None:  # as in transformers, which limits the steps of a prompt alone
        step = step.clamp(*mixer.time_step_limit)
    query, key = _to_heads(torch.stack([c, b]).unflatten(-1, (mixer.n_groups, -1)).float(), mixer.num_heads)
    heads = x.unflatten(-1, (mixer.num_heads, -1))
    step = step[..., None]
    parts = (query, key, heads * step, step * -mixer.A_log.float().exp()[:, None])
    query, key, value, decay = (part.transpose(1, 2) for part in parts)
    cache.scan.as_matrices = lambda state: state.mT
    mixed = cache.scan.run(query, key, value, decay, None, cache.sees(x)).transpose(1, 2)
    return (mixed + heads * mixer.D[:, None]).flatten(2).to(x.dtype)


def mamba(
    mixer: Any, x: Tensor, step: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: MixerWriter, **_: Any
) -> Tensor:
    """A channel is a head with one value. `b` and `c` are [rows, tokens, size], the rest [rows, channels, tokens]."""
    bias = mixer.dt_proj.bias
    step = step.float()
    if bias is not None:
        step = step + bias[:, None]
    step = F.softplus(step)[..., None]
    query, key = (part.float()[:, None].expand(-1, x.shape[1], -1, -1) for part in (c, b))
    decay = step * -mixer.A_log.float().exp()[:, None]
    cache.scan.as_matrices = lambda state: state[..., None]
    mixed = cache.scan.run(query, key, x[..., None] * step, decay, None, cache.sees(x))[..., 0]
    return ((mixed + x * mixer.D[:, None]) * F.silu(gate)).to(x.dtype)


def _to_heads(groups: Tensor, heads: int) -> Tensor:
    """Neighbouring heads share a query and a key."""
    return groups if groups.shape[-2] == heads else groups.repeat_interleave(heads // groups.shape[-2], -2)


STAND_INS = {
    "causal_conv1d_forward": convolve,
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
    "mamba2_scan_forward": mamba2,
    "mamba_scan_forward": mamba,
}


class HybridStack(ModuleStack):
    writer_type = MixerWriter

    def __init__(
        self, parts: ModelParts, layers: Sequence[nn.Module], first: int, adapt: Callable[[nn.Module], nn.Module]
    ) -> None:
        super().__init__(parts, layers, first, adapt)
        self.layers = [with_clones(layer, is_mixer, _stand_in) for layer in self.layers]


def _stand_in(clone: nn.Module) -> None:
    if is_mixer(clone):
        set_forward(clone, with_functions(type(clone).forward, STAND_INS))
