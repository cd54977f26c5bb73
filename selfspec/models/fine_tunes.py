"""What selfspec must know of peft's models. Most methods live wholly inside the layers, and need nothing."""

from typing import Any

from torch import nn

from selfspec.compat import mark_peft_adapter
from selfspec.errors import SelfSpecError, first_line

# Their own forward feeds the layers, or a token's output depends on what else its pass holds.
ONLY_IN_PEFT = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")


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
