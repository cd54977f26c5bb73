"""Loads a bfloat16 model in float16, for a GPU that only emulates the first. Some models overflow in that."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from selfspec.errors import NotFiniteError
from selfspec.loading.fine_tunes import unwrap

logger = logging.getLogger(__name__)

OVERFLOWING = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM refuses float16 for these too
PROBE_TOKENS = 64


def suits_float16(config: PreTrainedConfig, is_quantized: bool) -> bool:
    """A float32 checkpoint keeps its precision, unless it is being quantised anyway."""
    text = config.get_text_config(decoder=True)
    return text.model_type not in OVERFLOWING and (is_quantized or (config.dtype or text.dtype) == torch.bfloat16)


def load_in_float16(load: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Calls `load(arguments)` in float16, or as it is stored if a first text overflows.

    A later one raises an error.
    """
    model = load(arguments | {"dtype": torch.float16})
    if _survives(unwrap(model)[0]):
        logger.warning(
            "This GPU only emulates bfloat16, so the model runs in float16. --dtype bfloat16 prevents that."
        )
        return model
    logger.warning("This model overflows in float16, so it is loaded again as it is stored.")
    del model
    gc.collect()
    return load(arguments)


@torch.no_grad()
def _survives(model: Any) -> bool:
    """The hook stays. Rounds check their own logits, but beam search and plain forward passes would not."""
    model.get_decoder().register_forward_hook(_refuse_overflow)
    config = model.config.get_text_config(decoder=True)
    first = getattr(config, "bos_token_id", None) or 0  # which tends to have by far the largest states
    text = [first, *(position * 397 % config.vocab_size for position in range(1, PROBE_TOKENS))]
    try:
        return bool(model(torch.tensor([text], device=model.device), use_cache=False).logits.isfinite().all())
    except NotFiniteError:
        return False


def _refuse_overflow(decoder: nn.Module, inputs: Any, output: Any) -> None:
    if not output[0].isfinite().all():
        raise NotFiniteError
