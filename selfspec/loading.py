"""Loads a base model and its tokenizer in the fastest set-up, with errors that name the cause."""

import importlib.util
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import find_adapter_config_file

from selfspec.adapter.hub import HUB_ARGUMENTS, explain_hub_error
from selfspec.errors import SelfSpecError, first_line
from selfspec.runtime.family import check_supported
from selfspec.runtime.machine import best_device, has_fast_bfloat16
from selfspec.runtime.packing import is_packable, pack_model

SHARED_ARGUMENTS = (*HUB_ARGUMENTS, "revision", "subfolder", "trust_remote_code")


def pick(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def asks_for_bfloat16(arguments: dict[str, Any]) -> bool:
    """A bfloat16 checkpoint alone does not count: its user may expect the output of float32."""
    return (arguments.get("dtype") or arguments.get("torch_dtype")) in (torch.bfloat16, "bfloat16")


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except SelfSpecError:
        raise
    except (OSError, ValueError, SafetensorError, ImportError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, HfHubHTTPError | HFValidationError):
            cause = cause.__cause__
        raise SelfSpecError(explain_hub_error(name, cause or error)) from error


def _peft_base(name: str, arguments: dict[str, Any]) -> str | None:
    """The base's name, if `name` is a peft fine-tune."""
    file = find_adapter_config_file(name, **pick(arguments, (*HUB_ARGUMENTS, "revision", "subfolder")))
    return json.loads(Path(file).read_bytes()).get("base_model_name_or_path") if file else None


def load_config(name: str, **arguments: Any) -> PreTrainedConfig:
    """Refuses an unsupported model before its weights are downloaded."""
    folder = Path(name, arguments.get("subfolder") or "")
    if folder.is_dir() and not any((folder / file).exists() for file in ("config.json", "adapter_config.json")):
        unfinished = " It holds an unfinished run: repeat its `selfspec train` command." * any(
            folder.glob("checkpoint.*")
        )
        raise SelfSpecError(f"{name} holds neither a model nor an adapter.{unfinished or ' Check the path.'}")
    with explained(name):
        base = _peft_base(name, arguments)
        shared = pick(arguments, (*HUB_ARGUMENTS, "trust_remote_code") if base else SHARED_ARGUMENTS)
        config = arguments.get("config") or AutoConfig.from_pretrained(base or name, **shared)
    check_supported(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise SelfSpecError(f"{name} is a {config.model_type} model, not a causal language model.")
    return config


def load_tokenizer(name: str, **arguments: Any) -> Any:
    with explained(name):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **pick(arguments, SHARED_ARGUMENTS))
            if not tokenizer.encode("a b", add_special_tokens=False):  # what a folder with no tokenizer files gives
                raise ValueError("it has no tokenizer files")
        except (OSError, ValueError):
            if not (base := _peft_base(name, arguments)):
                raise
            return load_tokenizer(base, **pick(arguments, (*HUB_ARGUMENTS, "trust_remote_code")))
    return tokenizer


def load_base(name: str, *, pack: bool = True, **arguments: Any) -> PreTrainedModel:
    """`arguments` go to transformers. On a CPU the weights are packed for the few-row kernel."""
    device = arguments.pop("device", None)
    if device is not None and arguments.get("device_map") is not None:
        raise SelfSpecError("Both device and device_map are given. Leave one out.")
    if arguments.get("device_map") is None:
        device = check_device(device) if device is not None else best_device()
        needs_map = device.type != "cpu" or arguments.get("quantization_config") is not None
        arguments["device_map"] = {"": device} if needs_map else None
    with explained(name):
        model = AutoModelForCausalLM.from_pretrained(name, **arguments)
    if pack and is_packable(model):
        pack_model(model)
    return model


def check_device(name: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SelfSpecError(
            f"The device {name!r} cannot be used ({first_line(error)[:80]}). The best one here is {best_device()}."
        ) from error


def quantization(bits: str, device: torch.device, dtype: torch.dtype | None) -> BitsAndBytesConfig:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SelfSpecError("--quantize needs bitsandbytes: pip install bitsandbytes")
    if bits == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    compute = dtype or (torch.bfloat16 if has_fast_bfloat16(device) else torch.float32)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)
