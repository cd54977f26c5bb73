"""Models and heads with random weights let a device be checked and timed with no download."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from selfspec.adapter.config import AdapterConfig, Base, take_fingerprint
from selfspec.adapter.files import Adapter
from selfspec.heads.base import HeadSpec
from selfspec.heads.kinds import head_type
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import emulates_bfloat16

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
TIED = {"tie_word_embeddings": True}
LLAMA = {"temperature": 0.6, "top_p": 0.9}
QWEN = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
# name -> family, the sizes above, other settings, and the sampling that the model ships with
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any], dict[str, Any]]] = {
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}, LLAMA),
    "Qwen2.5-1.5B": (
        "qwen2",
        (151936, 1536, 8960, 28, 12),
        {"num_key_value_heads": 2, **TIED},
        QWEN | {"repetition_penalty": 1.1},
    ),
    "SmolLM2-135M": ("llama", (49152, 576, 1536, 30, 9), {"num_key_value_heads": 3, **TIED}, LLAMA),
    "tiny": ("llama", (1024, 64, 128, 4, 8), {"num_key_value_heads": 2}, LLAMA),
}


def random_model(shape: str, device: torch.device, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """It has the shape of a real model, and by default the dtype that it would get on this device."""
    family, sizes, settings, sampling = SHAPES[shape]
    usual = torch.float16 if emulates_bfloat16(device) else torch.bfloat16
    model = build(family, dict(zip(SIZES, sizes, strict=True)) | settings, device, dtype or usual)
    model.generation_config = GenerationConfig(do_sample=True, pad_token_id=0, **sampling)
    return model


@contextmanager
def saved(make: Callable[[], PreTrainedModel]) -> Iterator[str]:
    """Yields a temporary folder with the model's files, so that it can be loaded as a user's is."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        make().save_pretrained(folder, max_shard_size="2GB")  # a shard passes through the host's memory whole
        gc.collect()  # the model need not fit twice
        yield folder


def build(family: str, settings: dict[str, Any], device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """It gets the same weights each time, and has no stop token."""
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **settings, **tokens, max_position_embeddings=65536)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def untrained_head(model: PreTrainedModel) -> Adapter:
    """It claims a trained head's rates, so `auto` plans for a large tree and must find out."""
    parts = ModelParts(model)
    size = model.config.vocab_size
    spec = HeadSpec(layer=1, rank=8, greedy_rates=[0.6, 0.11, 0.05, 0.03, 0.02, 0.015, 0.01, 0.01])
    shapes = head_type(spec.kind)(parts, spec).stored_shapes()
    generator = torch.Generator().manual_seed(0)
    tensors = {name: 0.02 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    origin = Base(name=None, fingerprint=take_fingerprint(parts))
    config = AdapterConfig(base=origin, exits=[spec], default_exit=1, vocabulary=max(size // 8, min(size, 256)))
    return Adapter(config, {1: tensors}, torch.zeros(size, dtype=torch.int32))
