"""Recognises a base model across dtypes and quantisation."""

from collections.abc import Collection

import torch
from transformers import PreTrainedConfig

from selfspec.adapter.config import Base, Fingerprint
from selfspec.errors import SelfSpecError
from selfspec.models.packing import is_quantized
from selfspec.models.parts import ModelParts
from selfspec.models.weights import copy_norm, head_like, linear_names, read_weight

SHAPE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SAMPLE = 24  # weights taken from each tensor
ROUNDING = 0.01  # above bfloat16's relative step, so a change of dtype passes
TUNED = 0.5  # relative distance of embeddings; unrelated ones lie 1.4 apart


def architecture(config: PreTrainedConfig) -> dict[str, object]:
    text = config.get_text_config(decoder=True)
    return {name: getattr(text, name, None) for name in SHAPE}


@torch.no_grad()
def take_fingerprint(parts: ModelParts) -> Fingerprint:
    like = head_like(parts)
    plain = [_embedding(parts, parts.config.vocab_size), *copy_norm(parts).parameters()]
    linear = None
    if not is_quantized(parts.model):
        layer = parts.layers[parts.depth // 2]
        linear = _sample([read_weight(layer.get_submodule(name), like)[0] for name in linear_names(layer)[:3]])
    return Fingerprint(architecture=architecture(parts.config), plain_weights=_sample(plain), linear_weights=linear)


def _embedding(parts: ModelParts, vocabulary_size: int) -> torch.Tensor:
    return parts.embedding(torch.tensor([vocabulary_size // 3], device=parts.device))


@torch.no_grad()
def is_related(theirs: Fingerprint, parts: ModelParts) -> bool:
    """Whether the model is theirs or a fine-tune of it, which may have added tokens."""
    ours, size = architecture(parts.config), theirs.architecture["vocab_size"]
    if ours | {"vocab_size": size} != theirs.architecture or parts.config.vocab_size < size:
        return False
    before, now = torch.tensor(theirs.plain_weights[:SAMPLE]), torch.tensor(_sample([_embedding(parts, size)]))
    return bool((now - before).norm() <= TUNED * before.norm())


def _sample(tensors: list[torch.Tensor]) -> list[float]:
    return [float(f"{value:.5g}") for tensor in tensors for value in tensor.flatten()[:SAMPLE].tolist()]


def check_architecture(base: Base, config: PreTrainedConfig, free: Collection[str] = ()) -> None:
    theirs = base.fingerprint.architecture
    ours = {key: size for key, size in architecture(config).items() if key not in free}
    differences = [f"{key} {theirs.get(key)}, not {ours[key]}" for key in ours if theirs.get(key) != ours[key]]
    if differences:
        raise SelfSpecError(
            f"The adapter was made for {base.name or 'another model'}, whose architecture differs "
            f"({'; '.join(differences)}). Use it with that model, or make one for this model with `selfspec train`."
        )


def same_weights(theirs: Fingerprint, ours: Fingerprint) -> bool:
    pairs = [(theirs.plain_weights, ours.plain_weights), (theirs.linear_weights, ours.linear_weights)]
    slack = 1e-5
    if theirs.linear_weights is None or ours.linear_weights is None:  # the embedding may be in 8 bits
        slack += ROUNDING * max(map(abs, ours.plain_weights[:SAMPLE]), default=0)
    return theirs.architecture == ours.architecture and all(
        len(a) == len(b) and torch.allclose(torch.tensor(a), torch.tensor(b), rtol=ROUNDING, atol=slack)
        for a, b in pairs
        if a is not None and b is not None
    )
