"""peft's fine-tunes: loading one onto its base with no tensor lost or rounded, taking it apart, and merging it."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from selfspec.errors import SelfSpecError, first_line
from selfspec.loading.checkpoints import TOKENIZER_FILES, is_wrapper, read_config, read_model, read_tokenizer
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import Snapshot, explained, locate, pick
from selfspec.models.changes import Checksums
from selfspec.models.packing import is_packable
from selfspec.utils.compat import mark_peft_adapter

OFFLOAD_ARGUMENTS = ("offload_folder", "max_memory")
FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b")
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# Their own forward feeds the layers, or a token's output depends on what else its pass holds.
ONLY_IN_PEFT = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")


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


def unwrap(model: Any) -> tuple[Any, Any]:
    """The transformers model, and the PeftModel around it or None."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(model, "get_base_model"):
        return model, None
    refuse_prompt_learning(model.active_peft_config)
    return model.get_base_model(), model


def refuse_prompt_learning(config: Any) -> None:
    if config.is_prompt_learning:
        raise SelfSpecError(
            "peft's prompt-learning methods change the input, which selfspec cannot follow. Use peft's own generate."
        )


def needs_peft(tuned: Any) -> str | None:
    """Names an active method that only peft's own `generate` applies."""
    for config in (tuned.peft_config[name] for name in tuned.active_adapters if name in tuned.peft_config):
        if getattr(config, "alora_invocation_tokens", None):
            return "an activated LoRA"
    kind = tuned.active_peft_config.peft_type
    return f"peft's {kind.value}" if kind in ONLY_IN_PEFT else None


def merge(tuned: Any) -> Any:
    """The plain transformers model whose weights hold the fine-tune. `tuned` is spent."""
    base = tuned.get_base_model()
    try:
        if method := needs_peft(tuned):
            raise ValueError(f"it is {method}")
        if getattr(tuned.active_peft_config, "layer_replication", None):
            raise ValueError("it repeats layers, whose copies share their weights")
        if getattr(base, "is_quantized", False):
            raise ValueError("its base is quantised, and rounding would undo it")
        # A change to one of two tied ends would be merged into both.
        ends = base.get_input_embeddings(), base.get_output_embeddings()
        if any(hasattr(end, "base_layer") for end in ends):
            head = getattr(ends[1], "base_layer", ends[1])
            head.weight = nn.Parameter(head.weight.detach().clone())
        merged = tuned.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError) as error:
        raise SelfSpecError(
            f"This fine-tune cannot be merged ({first_line(error)}). `selfspec serve` runs it as it is."
        ) from error
    if not merged.get_input_embeddings().weight.equal(merged.get_output_embeddings().weight):
        merged.config.get_text_config(decoder=True).tie_word_embeddings = merged.config.tie_word_embeddings = False
    mark_peft_adapter(merged, False)
    return merged
