"""Chooses how a model is loaded: its device, its precision, and whether the kernel takes its weights."""

import importlib.util
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from selfspec.backends.cpu.packing import has_kernel, is_packable, pack_model, packing_obstacle
from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.joining import join_weights
from selfspec.hf.kinds import check_supported
from selfspec.loading.attaching import load_fine_tune
from selfspec.loading.checkpoints import (
    BASE_ARGUMENTS,
    SHARED_ARGUMENTS,
    is_wrapper,
    read_config,
    read_model,
    read_tokenizer,
)
from selfspec.loading.false_alarms import drop_false_alarms
from selfspec.loading.fine_tunes import fine_tune_config, of_base, tokenizer_of, unwrap
from selfspec.loading.float16 import load_in_float16, suits_float16
from selfspec.loading.gguf import is_gguf
from selfspec.loading.gguf_pieces import read_quantized_gguf
from selfspec.loading.hub import MODEL_CONFIGS, asking_once, explained, locate, pick
from selfspec.loading.sharing import load_on_4_bits
from selfspec.utils.machine import best_device, emulates_bfloat16, fit_threads, gpu_obstacle, has_fast_bfloat16

logger = logging.getLogger(__name__)

BITS = {"8bit": 8, "4bit": 4}


def asks_for_bfloat16(arguments: dict[str, Any]) -> bool:
    """A bfloat16 checkpoint alone does not count: its user may expect the output of float32."""
    return (arguments.get("dtype") or arguments.get("torch_dtype")) in (torch.bfloat16, "bfloat16")


@asking_once()
def load_config(name: str, **arguments: Any) -> PreTrainedConfig:
    """Refuses an unsupported model before its weights are downloaded."""
    if not (is_gguf(name) or arguments.get("config")):
        _check_holds_model(name, arguments)
    if fine_tune := fine_tune_config(name, arguments):
        config = _config_of_base(name, fine_tune, arguments)
        name = fine_tune.base_model_name_or_path
    elif pick(arguments, BASE_ARGUMENTS):
        raise SelfSpecError(f"base= is for a LoRA or a head, and {name} is a whole model. Leave it out.")
    else:
        config = read_config(name, arguments)
    check_supported(config)
    if not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_wrapper(config) or getattr(config, "auto_map", None)):
        raise SelfSpecError(f"{name} is a {config.model_type} model, not a causal language model.")
    return config


def _config_of_base(name: str, fine_tune: Any, arguments: dict[str, Any]) -> PreTrainedConfig:
    try:
        return read_config(*of_base(fine_tune, arguments))
    except SelfSpecError as error:
        raise SelfSpecError(f"{error} To put {name} on your own copy of its base, name that with base=.") from error


def _check_holds_model(name: str, arguments: dict[str, Any]) -> None:
    snapshot = locate(name, **arguments)
    remedy = "Check the path."
    if any(map(snapshot.has, MODEL_CONFIGS)):
        return
    if files := snapshot.matching("*.gguf"):
        remedy = f"To load a GGUF file, name it: {Path(name, snapshot.subfolder, files[0])}"
    elif snapshot.matching("checkpoint.*"):
        remedy = "It holds an unfinished run: repeat its `selfspec train` command."
    with explained(name):
        raise snapshot.obstacle or SelfSpecError(f"{name} holds neither a model nor an adapter. {remedy}")


@asking_once()
def load_tokenizer(name: str, **arguments: Any) -> Any:
    """It pads on the left, whatever was saved: after padding on the right, a model would continue the padding."""
    fine_tune = fine_tune_config(name, arguments)
    tokenizer = tokenizer_of(name, fine_tune, arguments) if fine_tune else read_tokenizer(name, arguments)
    tokenizer.padding_side = "left"
    return tokenizer


@asking_once()
def load_base(
    name: str, *, pack: bool = True, quantize: str | None = None, low_bit_draft: bool | None = None, **arguments: Any
) -> Any:
    """Loads a transformers model, or a PeftModel around one. On a CPU its weights are packed for the kernel.

    `low_bit_draft` is only checked here, before the weights are read.
    """
    fit_threads()
    drop_false_alarms()
    device = arguments.pop("device", None)
    if device is not None and arguments.get("device_map") is not None:
        raise SelfSpecError("Both device and device_map are given. Leave one out.")
    device = _main_device(arguments.get("device_map")) if device is None else check_device(device)
    if device.type == "mps":
        logger.warning("selfspec has never been tested on MPS. If it fails or is slow, use device='cpu'.")
    on_kernel = pack and device.type == "cpu" and bool(quantize or low_bit_draft) and has_kernel()
    _check_low_bits(quantize, low_bit_draft, on_kernel, arguments)
    if on_kernel and quantize and is_gguf(name):
        model = read_quantized_gguf(name, arguments, BITS[quantize])
        if model:
            return model
    # A large GGUF file is never in memory as a whole, so none is calibrated.
    get_tokenizer = None if is_gguf(name) else partial(load_tokenizer, name, **pick(arguments, SHARED_ARGUMENTS))
    if on_kernel and quantize == "4bit" and (fine_tune := fine_tune_config(name, arguments)):
        model = load_on_4_bits(name, fine_tune, {"device_map": None} | arguments, get_tokenizer)
        if model:
            return model
    if on_kernel:
        model = _load(name, device, arguments, pack, only_packed=True)
        base = unwrap(model)[0]
        if is_packable(base):
            pack_model(base, BITS[quantize] if quantize else None, get_tokenizer)
            return model
        if low_bit_draft:
            raise SelfSpecError(
                f"low_bit_draft=True needs the CPU kernel, which cannot run this model, as {packing_obstacle(base)}."
            )
        logger.warning("bitsandbytes quantises this model, not the faster kernel, as %s.", packing_obstacle(base))
        del model, base
    if quantize and is_gguf(name):
        raise SelfSpecError("Only the CPU kernel can quantise a GGUF file again. Leave out quantize, or use the CPU.")

    def load(arguments: dict[str, Any]) -> Any:
        if quantize:
            config = quantization(quantize, device, arguments.get("dtype"))
            # bitsandbytes picks outliers on the host and over a whole pass: no graphs, and drafts would change logits.
            config.llm_int8_threshold = 0.0
            arguments = arguments | {"quantization_config": config}
        return _load(name, device, arguments, pack)

    may_narrow = pack and emulates_bfloat16(device) and not (arguments.get("dtype") or arguments.get("torch_dtype"))
    if may_narrow and suits_float16(load_config(name, **arguments), bool(quantize)):
        model = load_in_float16(load, arguments)
    else:
        model = load(arguments)
    if pack:
        take_weights(unwrap(model)[0])
    return model


def take_weights(model: PreTrainedModel) -> None:
    """Lays out the weights of a model that selfspec owns, for its device."""
    if is_packable(model):
        pack_model(model)
    elif model.device.type == "cuda":
        join_weights(model)


def _main_device(device_map: Any) -> torch.device:
    if device_map is None:
        return best_device()
    places = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    kinds = {str(place).partition(":")[0] for place in places}
    if kinds <= {"cpu", "disk"}:
        return torch.device("cpu")
    if "mps" in kinds:
        return torch.device("mps")
    return check_device("cuda") if torch.cuda.is_available() else best_device()


def _check_low_bits(quantize: Any, low_bit_draft: Any, on_kernel: bool, arguments: dict[str, Any]) -> None:
    if quantize not in (None, *BITS):
        raise SelfSpecError(f"quantize must be '8bit' or '4bit', not {quantize!r}.")
    if quantize and arguments.get("quantization_config") is not None:
        raise SelfSpecError("Both quantize and quantization_config are given. Leave one out.")
    if not isinstance(low_bit_draft, bool | None):
        raise SelfSpecError(f"low_bit_draft must be True or False, not {low_bit_draft!r}.")
    if low_bit_draft and quantize == "4bit":
        raise SelfSpecError("low_bit_draft=True gains nothing for a model that is in 4 bits itself. Leave it out.")
    if low_bit_draft and not on_kernel:
        raise SelfSpecError(
            "low_bit_draft=True needs the CPU kernel, which does not run on a GPU, with compile=True or pack=False, "
            "or without a C compiler. Leave it out."
        )


def _load(name: str, device: torch.device, arguments: dict[str, Any], pack: bool, only_packed: bool = False) -> Any:
    if arguments.get("device_map") is None:
        needs_map = device.type != "cpu" or arguments.get("quantization_config") is not None
        arguments = arguments | {"device_map": {"": device} if needs_map else None}
    fine_tune = fine_tune_config(name, arguments)
    if not fine_tune:
        return read_model(name, arguments)
    return load_fine_tune(name, fine_tune, arguments, pack, only_packed)


def check_device(name: str | int | torch.device) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SelfSpecError(
            f"The device {name!r} cannot be used ({first_line(error)[:80]}). The best one here is {best_device()}."
        ) from error
    if obstacle := gpu_obstacle(device):
        raise SelfSpecError(f"{obstacle} Or use the CPU.")
    return device


def quantization(bits: str, device: torch.device, dtype: torch.dtype | None) -> BitsAndBytesConfig:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SelfSpecError("Off the CPU kernel, quantising needs bitsandbytes: pip install bitsandbytes")
    if bits == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    compute = dtype or (torch.bfloat16 if has_fast_bfloat16(device) else torch.float32)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)
