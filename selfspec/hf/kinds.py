"""What each of a model's layers attends to and stores, as its own forward shows it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from selfspec.errors import SelfSpecError
from selfspec.utils.compat import calls_function

REMEDY = "Use transformers' own generate for this model."
ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba"}
STATELESS = {"mlp", "moe"}


def check_supported(config: PreTrainedConfig) -> None:
    """Refuses what the config alone rules out, before any weights are read."""
    name = config.model_type
    if config.is_encoder_decoder:
        raise SelfSpecError(f"{name} is an encoder-decoder model; selfspec needs a decoder. {REMEDY}")
    text = config.get_text_config(decoder=True)
    types = set(getattr(text, "layer_types", None) or ())
    if others := sorted(types - ATTENDING - RECURRENT - STATELESS):
        raise SelfSpecError(
            f"{name} has layers of type {', '.join(others)}, whose state cannot be rolled back "
            f"after a rejected draft. {REMEDY}"
        )
    if not hasattr(text, "num_attention_heads"):
        raise SelfSpecError(f"{name} has no plain attention, and so no cache to roll back. {REMEDY}")
    if "local" in getattr(text, "attention_layers", ()):
        raise SelfSpecError(f"{name} has local attention that ignores a draft's positions. {REMEDY}")


@dataclass(frozen=True)
class LayerShape:
    """Describes what one layer stores for a token."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class LayerKind:
    name: str | None = None  # as in the config's `layer_types`
    window: int | None = None
    keys_of: int | None = None  # the layer whose keys and values it attends to: mostly itself, and None for none
    shape: LayerShape | None = None  # if it stores its own
    conv_states: dict[int, Tensor] = field(default_factory=dict)  # of one row, shaped as transformers holds them
    recurrent_state: Tensor | None = None
    is_chunked: bool = False  # then the window does not slide: it starts anew at every multiple of its size

    @property
    def states(self) -> list[Tensor]:
        return [*self.conv_states.values(), *([] if self.recurrent_state is None else [self.recurrent_state])]


def read_kinds(config: PreTrainedConfig, layers: nn.ModuleList, cache: Any) -> list[LayerKind]:
    """Reads a transformers cache that the model's own forward has filled. The windows are the cache's."""
    names = getattr(config, "layer_types", None) or [None] * len(layers)
    kinds: list[LayerKind] = []
    for index, (name, layer) in enumerate(zip(names, layers, strict=False)):
        held = cache.layers[index] if index < len(cache.layers) else None
        if any(getattr(part, "is_kv_shared_layer", False) for part in layer.modules()):
            source = next(kind for kind in reversed(kinds) if kind.name == name)
            kinds.append(LayerKind(name, source.window, source.keys_of))
            continue
        keys = getattr(held, "keys", None)
        values = getattr(held, "values", None)
        shape = None
        if isinstance(keys, Tensor) and isinstance(values, Tensor) and keys.ndim == 4:
            shape = LayerShape(keys.shape[1], keys.shape[3], values.shape[3], values.dtype, keys.device)
        convs = {slot: state for slot, state in getattr(held, "conv_states", {}).items() if state is not None}
        recurrent = getattr(held, "recurrent_states", {}).get(0)
        window = getattr(held, "sliding_window", None)
        kind = LayerKind(name, window, index if shape else None, shape, convs, recurrent)
        kinds.append(kind)
        if (kind.states or name in RECURRENT) and not any(map(is_mixer, layer.modules())):
            raise SelfSpecError(
                f"{config.model_type} has a kind of recurrent state that cannot be rolled back. {REMEDY}"
            )
        if not (shape or kind.states or name in STATELESS):
            raise SelfSpecError(f"{config.model_type} does not keep keys and values for every layer. {REMEDY}")
    if len(kinds) != len(layers) or len(cache.layers) > len(layers):
        raise SelfSpecError(f"{config.model_type} does not keep keys and values for every layer. {REMEDY}")
    if not any(kind.shape for kind in kinds):
        raise SelfSpecError(f"{config.model_type} has no attention layer for a head to copy. {REMEDY}")
    return kinds


def is_mixer(module: nn.Module) -> bool:
    """Tells whether it carries a state from token to token: a convolution's last inputs, or a scan's matrix too."""
    return calls_function(type(module).forward, "causal_conv1d_forward")
