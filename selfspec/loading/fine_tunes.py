"""Loads a peft fine-tune onto its base, with every tensor in its place and none rounded."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from selfspec.adapter.hub_errors import explained
from selfspec.adapter.snapshots import Snapshot, locate, pick
from selfspec.compat import mark_peft_adapter
from selfspec.errors import SelfSpecError
from selfspec.loading.checkpoints import TOKENIZER_FILES, is_wrapper, read_config, read_model, read_tokenizer
from selfspec.loading.gguf_files import is_gguf
from selfspec.models.checksums import Checksums
from selfspec.models.fine_tunes import refuse_prompt_learning
from selfspec.models.packing import is_packable

OFFLOAD_ARGUMENTS = ("offload_folder", "max_memory")
FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b")
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def fine_tune_config(name: str, arguments: dict[str, Any]) -> Any:
    """peft's config, if `name` is a fine-tune."""
    if is_gguf(name):
        return None
    snapshot = locate(name, **arguments)
    if not snapshot.has("adapter_config.json"):
        return None
    from peft import PeftConfig

    with explained(name):
        try:
            config = PeftConfig.from_pretrained(str(snapshot.folder))
        except (KeyError, TypeError) as error:
            raise ValueError(f"its adapter_config.json is damaged, or needs a newer peft ({error})") from error
        refuse_prompt_learning(config)
        if Path(name).is_dir() and snapshot.has("config.json") and snapshot.matching("model*.safetensors"):
            config.base_model_name_or_path, config.revision = str(snapshot.folder), None  # as transformers has it
        if not config.base_model_name_or_path:
            raise ValueError("its adapter_config.json names no base. Set base_model_name_or_path there.")
    base = config.base_model_name_or_path
    if (before := arguments.get("moved_from")) and Path(base).is_absolute() and not Path(base).exists():
        moved = Path(name, os.path.relpath(base, before)).resolve()
        config.base_model_name_or_path = str(moved) if moved.exists() else base
    return config


def is_fine_tune(name: str, **arguments: Any) -> bool:
    """Then its sizes are known only once it is loaded: it may add tokens or repeat layers."""
    return fine_tune_config(name, arguments) is not None


def of_base(fine_tune: Any, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The revision and the subfolder were the fine-tune's own."""
    kept = {key: value for key, value in arguments.items() if key not in ("revision", "subfolder")}
    return fine_tune.base_model_name_or_path, kept | pick(vars(fine_tune), ("revision",))


def fetch_fine_tune(snapshot: Snapshot) -> Path:
    """The tokenizer comes first, so that a cached fine-tune never lacks its own chat template."""
    weights = next(filter(snapshot.has, WEIGHTS), WEIGHTS[0])
    return snapshot.fetch(
        *snapshot.matching(*TOKENIZER_FILES, "generation_config.json"), "adapter_config.json", weights
    )


def load_fine_tune(name: str, config: Any, arguments: dict[str, Any], pack: bool) -> Any:
    """Through peft itself. transformers' own way to load one drops DoRA's magnitudes, and added tokens."""
    from peft import PeftModelForCausalLM, load_peft_weights

    snapshot, (base_name, base_arguments) = locate(name, **arguments), of_base(config, arguments)
    folder = str(fetch_fine_tune(snapshot))
    with explained(name):
        tensors = load_peft_weights(folder, "cpu")
    # The base must have the class that was fine-tuned.
    is_text_only = is_wrapper(read_config(base_name, base_arguments)) and not any(
        ".language_model." in key for key in tensors
    )
    if is_beside_base := base_name == folder:  # where transformers would load the adapter too, if it found it
        base_arguments["adapter_kwargs"] = {"subfolder": "no adapter"}
    base = read_model(base_name, base_arguments, is_text_only)
    if snapshot.has("tokenizer_config.json"):
        tokens = len(tokenizer_of(name, config, arguments))
        if tokens > len(base.get_input_embeddings().weight):
            base.resize_token_embeddings(tokens)
    is_dense = not getattr(base, "is_quantized", False) and all(weight.is_cpu for weight in base.parameters())
    is_asked = (arguments.get("dtype") or arguments.get("torch_dtype") or "auto") != "auto"
    widened = _would_round(base, config, tensors) if is_dense and (pack or not is_asked) else []
    narrow = base.dtype
    for weight in widened:
        weight.data = weight.data.float()
    del tensors
    checksums = Checksums(base)
    loading = {"config": config, "strict_adapter_check": "error", **pick(arguments, OFFLOAD_ARGUMENTS)}
    try:
        with explained(name):
            model = PeftModelForCausalLM.from_pretrained(base, folder, **loading)
    except (KeyError, RuntimeError) as error:
        is_short = isinstance(error, KeyError) or "missing adapter keys" in str(error)
        raise SelfSpecError(
            f"The fine-tune {name} {'lacks weights, or ' * is_short}does not fit its base, {base_name} "
            f"({' '.join(str(error).split())[:250]}). "
            + ("Download or save it again." if is_short else "If it added tokens, save its tokenizer beside it.")
        ) from error
    model.rewrote_base = checksums.have_changed()
    if widened and not (pack and is_packable(base)):  # only the kernel can mix widths
        for key, weight in base.named_parameters():
            if ".lora_" not in key:
                weight.data = weight.data.to(narrow if is_asked else torch.float32)
    mark_peft_adapter(base)
    return base.eval() if is_beside_base else model.eval()


def tokenizer_of(name: str, config: Any, arguments: dict[str, Any]) -> Any:
    """Its own if it has a vocabulary, or else its base's, under any chat template that it brings."""
    snapshot = locate(name, **arguments)
    files = snapshot.matching(*TOKENIZER_FILES)
    folder = snapshot.fetch(*files)
    if any(not file.startswith(("tokenizer_config", "special", "added", "chat", "additional")) for file in files):
        return read_tokenizer(name, arguments)
    tokenizer = read_tokenizer(*of_base(config, arguments))
    with explained(name):
        if "chat_template.jinja" in files:
            tokenizer.chat_template = (folder / "chat_template.jinja").read_text("utf-8")
        elif template := get_tokenizer_config(str(folder)).get("chat_template"):
            is_named = isinstance(template, list)
            tokenizer.chat_template = {one["name"]: one["template"] for one in template} if is_named else template
    return tokenizer


def _would_round(base: Any, config: Any, tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """The 16-bit weights in whose dtype peft would load or compute. Only a plain LoRA's factors escape that."""
    weights = dict(base.named_parameters(remove_duplicate=False))
    narrow = [weight for weight in weights.values() if weight.dtype.itemsize < 4]
    if config.peft_type != "LORA" or config.init_lora_weights not in (True, False, "gaussian", "eva"):
        return narrow  # PiSSA and its like take their first values out of the base
    replaced = []
    for key, tensor in tensors.items():
        if not FACTOR.search(key):
            weight = weights.get(key.removeprefix("base_model.model.").replace(".base_layer.", "."))
            if weight is None:  # such as DoRA's magnitudes, which are divided by norms of the base's weights
                return narrow
            replaced += [weight] * (weight.dtype.itemsize < 4 and weight.dtype != tensor.dtype)
    return replaced
