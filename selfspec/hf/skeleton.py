"""Where a model keeps its parts."""

import functools
import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from selfspec.errors import SelfSpecError
from selfspec.hf.kinds import REMEDY, check_supported

NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f", "embedding_norm")


class Skeleton:
    """Finds the embedding, the layers, the final norm and the LM head, without running the model."""

    def __init__(self, model: PreTrainedModel) -> None:
        check_supported(model.config)
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        decoder = model.get_decoder()  # which for Llama 4 is a whole causal model
        self.decoder = decoder if hasattr(decoder, "layers") else getattr(decoder, "model", decoder)
        self.layers = self._part("list of layers", ("layers", "h"))
        self.norm = self._part("final norm", NORMS)
        self.embedding = model.get_input_embeddings()
        self.lm_head = model.get_output_embeddings()
        if self.lm_head is None:
            raise SelfSpecError(f"{type(model).__name__} has no LM head. Load it with AutoModelForCausalLM.")
        # Offloaded weights sit on the meta device; their hooks know where they run.
        device = getattr(getattr(self.embedding, "_hf_hook", None), "execution_device", None)
        self.input_device = model.device if device is None else device

    def refusal(self, cause: str) -> SelfSpecError:
        return SelfSpecError(f"{type(self.model).__name__} {cause}. {REMEDY}")

    def _part(self, what: str, names: tuple[str, ...]) -> Any:
        for name in names:
            part = getattr(self.decoder, name, None)
            if isinstance(part, nn.Module):
                return part
        raise self.refusal(f"has no {what} where selfspec looks for one")


def cache_keyword(module: nn.Module) -> str:
    """Returns what a layer or model calls its cache. transformers has renamed it, and swallows unknown keywords."""
    return _cache_keyword(type(module).forward)


@functools.cache
def _cache_keyword(forward: Any) -> str:
    parameters = inspect.signature(forward).parameters
    return next((name for name in ("cache", "past_key_values", "layer_past") if name in parameters), "cache")
