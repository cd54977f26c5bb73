"""Finds the stored tensors that transformers passes over, though the model was made to compute with them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from selfspec.errors import SelfSpecError

SCALES = re.compile(r"(^|[._])(scales?|zero_point|qzeros|absmax|SCB)($|[._])")
# These say how another engine may round activations, keys and values. The model is whole without them.
FOR_ACTIVATIONS = re.compile(
    r"(input|output|activation|act|prob|\b[qkv]|kv|kv_cache)_(global_)?(scale|zero_point)|scale_input|_ub$"
)
LEARNED = re.compile(r"(weight|bias|sinks)$|lora_")


def check_all_read(name: str, folder: Path, model: Any, unexpected: Iterable[str]) -> None:
    """What lies outside the layers that run, such as a value head or an MTP head, does no harm."""
    suspects = sorted(key for key in unexpected if _would_matter(model, key))
    neutral = _neutral(folder, set(suspects))
    unread = [key for key in suspects if key not in neutral]
    if unread:
        if SCALES.search(unread[0]):
            remedy = "transformers cannot read this kind of quantisation. Load the model from which it was made."
        else:
            remedy = "Its config does not describe its weights. Download or save it again, or upgrade transformers."
        raise SelfSpecError(
            f"{name} holds {len(unread)} tensors that nothing reads, such as {unread[0]}, so it would run as another "
            f"model. {remedy}"
        )


def _would_matter(model: Any, key: str) -> bool:
    owner, rest = _deepest_module(model, key)
    decoder = model.get_decoder()
    runs = owner is model.get_output_embeddings() or any(owner is part for part in decoder.modules())
    if not runs or isinstance(owner, PreTrainedModel | nn.ModuleList) or FOR_ACTIVATIONS.search(rest):
        return False
    if rest in ("bias", "masked_bias"):  # attention once stored its causal mask under these names
        return hasattr(owner, "weight")
    return bool(SCALES.search(rest) or LEARNED.search(rest))


def _deepest_module(model: Any, key: str) -> tuple[nn.Module, str]:
    """Returns the last module along the key that the model has, and what is left of the key."""
    path = key.split(".")
    module = model if path[0] in model._modules else model.base_model
    while len(path) > 1 and module._modules.get(path[0]) is not None:
        module = module._modules[path.pop(0)]
    return module, ".".join(path)


def _neutral(folder: Path, keys: set[str]) -> set[str]:
    """Returns the keys that would change nothing if they were read: biases of zero, and scales of one."""
    neutral = set()
    for path in folder.glob("*.safetensors") if keys else ():
        with safe_open(path, "pt") as file:
            for key in keys.intersection(file.keys()):
                if key.endswith(("bias", "zero_point")):
                    idle = 0
                elif "scale" in key:
                    idle = 1
                else:
                    continue
                if (file.get_tensor(key).float() == idle).all():
                    neutral.add(key)
    return neutral
