"""Every use of transformers' and peft's private names. A new version of either should break nothing else."""

from typing import Any

from transformers.utils import cached_file

PEFT_SWITCHES = ("_active_adapter", "_disable_adapters")  # all that choosing an adapter changes in a layer


def attention_name(config: Any) -> str:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def is_stateful(model: Any) -> bool:
    return getattr(model, "_is_stateful", False)


def mark_peft_adapter(model: Any, is_loaded: bool = True) -> None:
    """So that transformers' `set_adapter` and `disable_adapters` find one that peft has loaded."""
    model._hf_peft_config_loaded = is_loaded


def has_file(name: str, file: str, **place: Any) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **place) is not None


def pad_token(generation_config: Any) -> int:
    return int(generation_config._pad_token_tensor)


def dropped_mask_length(generation_config: Any) -> int | None:
    """`generate` passes on only the length of a mask that is all ones."""
    return getattr(generation_config, "_mask_length", None)


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def stock_loop(model: Any, beams: bool) -> Any:
    """Which takes a call that `generate` has prepared."""
    return model._beam_search if beams else model._sample
