"""What selfspec must know of peft's models. Most methods live wholly inside the layers, and need nothing."""

from typing import Any

from selfspec.errors import SelfSpecError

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
