"""Loads a base model and its tokenizer in the fastest set-up, with errors that name the cause."""

import importlib.util
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
)
from transformers.utils import find_adapter_config_file

from selfspec.adapter.hub import HUB_ARGUMENTS, MODEL_CONFIGS, explain_hub_error, is_outage
from selfspec.compat import has_file, mark_peft_adapter
from selfspec.errors import SelfSpecError, first_line
from selfspec.kernel.library import load_library
from selfspec.models.fine_tunes import refuse_prompt_learning, unwrap
from selfspec.models.kinds import check_supported
from selfspec.models.packing import is_packable, pack_model, packing_obstacle
from selfspec.system.machine import best_device, has_fast_bfloat16

logger = logging.getLogger(__name__)

BITS = {"8bit": 8, "4bit": 4}
FILE_ARGUMENTS = (*HUB_ARGUMENTS, "revision", "subfolder")
SHARED_ARGUMENTS = (*FILE_ARGUMENTS, "trust_remote_code", "gguf_file")
OFFLOAD_ARGUMENTS = ("offload_folder", "max_memory")


def pick(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def is_gguf(name: str) -> bool:
    """Such a name is a file's: a path, or a Hub id and the path inside it."""
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


def _located(name: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """As transformers takes a GGUF file."""
    if not is_gguf(name):
        return name, arguments
    if (path := Path(name)).is_file():
        return str(path.parent), arguments | {"gguf_file": path.name}
    if path.is_absolute() or len(path.parts) < 3 or path.parent.is_dir():
        raise SelfSpecError(f"There is no file {name}. Give its path, or for the Hub OWNER/REPOSITORY/FILE.gguf.")
    return "/".join(path.parts[:2]), arguments | {"gguf_file": "/".join(path.parts[2:])}


def asks_for_bfloat16(arguments: dict[str, Any]) -> bool:
    """A bfloat16 checkpoint alone does not count: its user may expect the output of float32."""
    return (arguments.get("dtype") or arguments.get("torch_dtype")) in (torch.bfloat16, "bfloat16")


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except SelfSpecError:
        raise
    except struct.error as error:
        raise SelfSpecError(f"The GGUF file in {name} is damaged or cut short. Download it again.") from error
    except Exception as error:
        if not (isinstance(error, OSError | ValueError | SafetensorError | ImportError) or is_outage(error)):
            raise
        raise SelfSpecError(explain_hub_error(name, error)) from error


def _fine_tune_config(name: str, arguments: dict[str, Any]) -> Any:
    """peft's config, if `name` is a fine-tune that lies apart from its base."""
    if is_gguf(name) or arguments.get("gguf_file"):
        return None
    file = find_adapter_config_file(name, **pick(arguments, FILE_ARGUMENTS))
    if file is None or (Path(name).is_dir() and any(Path(file).parent.glob("model*.safetensors"))):
        return None
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(str(Path(file).parent))
    except (KeyError, TypeError) as error:
        raise ValueError(f"its adapter_config.json is damaged, or needs a newer peft ({error})") from error
    refuse_prompt_learning(config)
    if not config.base_model_name_or_path:
        raise ValueError("its adapter_config.json names no base. Set base_model_name_or_path there.")
    return config


def is_fine_tune(name: str, **arguments: Any) -> bool:
    """Then its sizes are known only once it is loaded: it may add tokens or repeat layers."""
    with explained(name):
        return _fine_tune_config(name, arguments) is not None


def _of_base(fine_tune: Any, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The revision and the subfolder were the fine-tune's own."""
    kept = {key: value for key, value in arguments.items() if key not in ("revision", "subfolder")}
    return fine_tune.base_model_name_or_path, kept | pick(vars(fine_tune), ("revision",))


def load_config(name: str, **arguments: Any) -> PreTrainedConfig:
    """Refuses an unsupported model before its weights are downloaded."""
    folder = Path(name, arguments.get("subfolder") or "")
    if folder.is_dir() and not any((folder / file).exists() for file in MODEL_CONFIGS):
        unfinished = " It holds an unfinished run: repeat its `selfspec train` command." * any(
            folder.glob("checkpoint.*")
        )
        if file := next(folder.glob("*.gguf"), None):
            unfinished = f" To load a GGUF file, name it: {file}"
        raise SelfSpecError(f"{name} holds neither a model nor an adapter.{unfinished or ' Check the path.'}")
    with explained(name):
        if fine_tune := _fine_tune_config(name, arguments):
            name, arguments = _of_base(fine_tune, arguments)
    config = _read_config(name, arguments)
    check_supported(config)
    if not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _is_wrapper(config) or getattr(config, "auto_map", None)):
        raise SelfSpecError(f"{name} is a {config.model_type} model, not a causal language model.")
    return config


def _read_config(name: str, arguments: dict[str, Any]) -> Any:
    name, arguments = _located(name, arguments)
    with explained(name):
        return arguments.get("config") or AutoConfig.from_pretrained(name, **pick(arguments, SHARED_ARGUMENTS))


def _is_wrapper(config: Any) -> bool:
    """Whether a language model lies inside it, beside the parts that take images."""
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in config.sub_configs


def _read_model(name: str, arguments: dict[str, Any], is_text_only: bool = False) -> Any:
    """A wrapper is loaded whole, so that it still takes images."""
    config = _read_config(name, arguments)
    is_whole = _is_wrapper(config) and not (is_text_only and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)
    name, arguments = _located(name, arguments)
    with explained(name):
        return (AutoModelForImageTextToText if is_whole else AutoModelForCausalLM).from_pretrained(name, **arguments)


def load_tokenizer(name: str, **arguments: Any) -> Any:
    name, arguments = _located(name, arguments)
    with explained(name):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **pick(arguments, SHARED_ARGUMENTS))
            if not tokenizer.encode("a b", add_special_tokens=False):  # what a folder with no tokenizer files gives
                raise ValueError("it has no tokenizer files")
        except (OSError, ValueError):
            if not (fine_tune := _fine_tune_config(name, arguments)):
                raise
            name, arguments = _of_base(fine_tune, arguments)
            return load_tokenizer(name, **arguments)
    return tokenizer


def load_base(
    name: str, *, pack: bool = True, quantize: str | None = None, low_bit_draft: bool | None = None, **arguments: Any
) -> Any:
    """A transformers model, or a PeftModel around one. On a CPU its weights are packed for the few-row kernel.

    `low_bit_draft` is only checked here, before the weights are read.
    """
    device = arguments.pop("device", None)
    if device is not None and arguments.get("device_map") is not None:
        raise SelfSpecError("Both device and device_map are given. Leave one out.")
    device = _main_device(arguments.get("device_map")) if device is None else check_device(device)
    on_kernel = pack and device.type == "cpu" and bool(quantize or low_bit_draft) and load_library() is not None
    _check_low_bits(quantize, low_bit_draft, on_kernel, arguments)
    if quantize and on_kernel:
        model = _load(name, device, arguments)
        if is_packable(base := unwrap(model)[0]):
            pack_model(base, BITS[quantize])
            return model
        logger.warning("bitsandbytes quantises this model, not the faster kernel, as %s.", packing_obstacle(base))
        del model, base
    if quantize:
        arguments["quantization_config"] = quantization(quantize, device, arguments.get("dtype"))
    model = _load(name, device, arguments)
    if pack and is_packable(base := unwrap(model)[0]):
        pack_model(base)
    return model


def _main_device(device_map: Any) -> torch.device:
    places = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    return torch.device("cpu") if {str(place) for place in places} <= {"cpu", "disk"} else best_device()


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


def _load(name: str, device: torch.device, arguments: dict[str, Any]) -> Any:
    if arguments.get("device_map") is None:
        needs_map = device.type != "cpu" or arguments.get("quantization_config") is not None
        arguments = arguments | {"device_map": {"": device} if needs_map else None}
    with explained(name):
        if fine_tune := _fine_tune_config(name, arguments):
            return _load_fine_tune(name, fine_tune, arguments)
        return _read_model(name, arguments)


def _load_fine_tune(name: str, config: Any, arguments: dict[str, Any]) -> Any:
    """Through peft itself. transformers' own way to load one drops DoRA's magnitudes, and added tokens."""
    from peft import PeftModelForCausalLM, load_peft_weights

    base_name, base_arguments = _of_base(config, arguments)
    place = pick(arguments, FILE_ARGUMENTS)
    # peft skips the tensors that it finds no place for, so the base must have the class that was fine-tuned.
    is_text_only = _is_wrapper(_read_config(base_name, base_arguments)) and not any(
        ".language_model." in key for key in load_peft_weights(name, "cpu", **place)
    )
    base = _read_model(base_name, base_arguments, is_text_only)
    if has_file(name, "tokenizer_config.json", **place):
        tokens = len(load_tokenizer(name, **arguments))
        if tokens > len(base.get_input_embeddings().weight):
            base.resize_token_embeddings(tokens)
    try:
        model = PeftModelForCausalLM.from_pretrained(base, name, **place, **pick(arguments, OFFLOAD_ARGUMENTS))
    except RuntimeError as error:
        raise SelfSpecError(
            f"The fine-tune {name} does not fit its base, {base_name} ({' '.join(str(error).split())[:250]}). "
            "If it added tokens, save its tokenizer beside it."
        ) from error
    mark_peft_adapter(base)
    return model.eval()


def check_device(name: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SelfSpecError(
            f"The device {name!r} cannot be used ({first_line(error)[:80]}). The best one here is {best_device()}."
        ) from error


def quantization(bits: str, device: torch.device, dtype: torch.dtype | None) -> BitsAndBytesConfig:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SelfSpecError("Off the CPU kernel, quantising needs bitsandbytes: pip install bitsandbytes")
    if bits == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    compute = dtype or (torch.bfloat16 if has_fast_bfloat16(device) else torch.float32)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)
