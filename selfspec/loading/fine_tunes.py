"""Finds the base and the tokenizer of a peft fine-tune, takes one apart, and merges it."""

import os
from pathlib import Path
from typing import Any

from torch import nn
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from selfspec.errors import SelfSpecError, first_line
from selfspec.loading.checkpoints import BASE_ARGUMENTS, TOKENIZER_FILES, read_tokenizer
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import explained, locate, pick
from selfspec.utils.compat import mark_peft_adapter

# Their own forward feeds the layers, or a token's output depends on what else its pass holds.
ONLY_IN_PEFT = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")


def fine_tune_config(name: str, arguments: dict[str, Any]) -> Any:
    """Returns peft's config, if `name` is a fine-tune. It names the base to load, which the arguments may override."""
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
            config.base_model_name_or_path = str(snapshot.folder)  # as transformers has it
            config.revision = None
        if arguments.get("base"):
            config.base_model_name_or_path = arguments["base"]
            config.revision = None
        config.revision = arguments.get("base_revision") or config.revision
    base = config.base_model_name_or_path or ""
    before = arguments.get("moved_from")
    if before and Path(base).is_absolute() and not Path(base).exists():
        moved = Path(name, os.path.relpath(base, before)).resolve()
        config.base_model_name_or_path = str(moved) if moved.exists() else base
    return config


def is_fine_tune(name: str, **arguments: Any) -> bool:
    """A fine-tune's sizes are known only once it is loaded: it may add tokens or repeat layers."""
    return fine_tune_config(name, arguments) is not None


def of_base(fine_tune: Any, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The revision and the subfolder were the fine-tune's own."""
    if not fine_tune.base_model_name_or_path:
        raise SelfSpecError("The fine-tune's adapter_config.json names no base.")
    kept = {key: value for key, value in arguments.items() if key not in ("revision", "subfolder", *BASE_ARGUMENTS)}
    return fine_tune.base_model_name_or_path, kept | pick(vars(fine_tune), ("revision",))


def tokenizer_of(name: str, config: Any, arguments: dict[str, Any]) -> Any:
    """Loads its own tokenizer if it has a vocabulary, or else its base's, under any chat template that it brings."""
    snapshot = locate(name, **arguments)
    files = snapshot.matching(*TOKENIZER_FILES)
    folder = snapshot.fetch(*files)
    if any(not file.startswith(("tokenizer_config", "special", "added", "chat", "additional")) for file in files):
        return read_tokenizer(name, arguments)
    tokenizer = read_tokenizer(*of_base(config, arguments))
    with explained(name):
        if "chat_template.jinja" in files:
            tokenizer.chat_template = (folder / "chat_template.jinja").read_text("utf-8")
            return tokenizer
        template = get_tokenizer_config(str(folder)).get("chat_template")
        if template and isinstance(template, list):
            tokenizer.chat_template = {one["name"]: one["template"] for one in template}
        elif template:
            tokenizer.chat_template = template
    return tokenizer


def unwrap(model: Any) -> tuple[Any, Any]:
    """Returns the transformers model, and the PeftModel around it or None."""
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
    """Returns the plain transformers model whose weights hold the fine-tune. `tuned` is spent."""
    base = tuned.get_base_model()
    try:
        method = needs_peft(tuned)
        if method:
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
        merged.config.get_text_config(decoder=True).tie_word_embeddings = False
        merged.config.tie_word_embeddings = False
    mark_peft_adapter(merged, False)
    return merged
