"""Where a model keeps its parts. Every difference between model families lives here."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from selfspec.compat import is_stateful
from selfspec.errors import SelfSpecError, first_line
from selfspec.models.changes import has_hooks, is_hooked

LAYER_TYPES = ("full_attention", "sliding_attention")
LLAMA_SHAPED = ("llama", "mistral", "qwen2", "qwen3")
REMEDY = "Use transformers' own generate for this model."


def check_supported(config: PreTrainedConfig) -> None:
    """Refuses what the config alone rules out, before any weights are read."""
    if config.is_encoder_decoder:
        raise SelfSpecError(f"{config.model_type} is an encoder-decoder model; selfspec needs a decoder. {REMEDY}")
    text = config.get_text_config(decoder=True)
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - set(LAYER_TYPES)):
        raise SelfSpecError(
            f"{config.model_type} has layers of type {', '.join(others)}, whose state cannot be rolled back "
            f"after a rejected draft. {REMEDY}"
        )
    if not hasattr(text, "num_attention_heads"):
        raise SelfSpecError(f"{config.model_type} is a recurrent model, with no cache to roll back. {REMEDY}")


@dataclass(frozen=True)
class LayerShape:
    """What one layer stores for a token."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device


class ModelParts:
    """A causal language model taken apart: embed, then the layers, then `norm`, then the LM head."""

    def __init__(self, model: PreTrainedModel) -> None:
        check_supported(model.config)
        if is_stateful(model):
            raise SelfSpecError(f"{type(model).__name__} has recurrent state that cannot be rolled back. {REMEDY}")
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        self.decoder = model.get_decoder()
        self.layers = self._part("layers", "h")
        self.norm = self._part("norm", "ln_f", "final_layernorm", "final_layer_norm")
        self.embedding = model.get_input_embeddings()
        self.lm_head = model.get_output_embeddings()
        if self.lm_head is None:
            raise SelfSpecError(f"{type(model).__name__} has no LM head. Load it with AutoModelForCausalLM.")
        self.position_table = getattr(self.decoder, "wpe", None)
        self.rotary: Any = getattr(self.decoder, "rotary_emb", None)
        self._rotary_by_type = bool(self.rotary and "layer_type" in inspect.signature(self.rotary.forward).parameters)

        cache_layers = DynamicCache(config=self.config).layers
        self.windows: list[int | None] = [getattr(layer, "sliding_window", None) for layer in cache_layers]
        self.cache_keyword = cache_keyword(self.layers[0])
        self.rope_threshold = self._rope_threshold()
        self.position_limit = self.position_table.num_embeddings if self.position_table else self.rope_threshold
        self.depth, self.vocabulary_size = len(self.layers), int(self.config.vocab_size)
        # What the model's own forward makes of a short text. A backend must make the same of it.
        self.sample_text = [(position * 397 + 11) % self.vocabulary_size for position in range(5)]
        self.sample_logits, self.shapes = self._run_sample()
        self.device, self.dtype = self.shapes[0].device, self.shapes[-1].dtype

    @torch.no_grad()
    def _run_sample(self) -> tuple[Tensor, list[LayerShape]]:
        model, cache, name = self.model, DynamicCache(), type(self.model).__name__
        # Offloaded weights sit on the meta device; their hooks know where they run.
        device = getattr(getattr(self.embedding, "_hf_hook", None), "execution_device", None)
        tokens = torch.tensor([self.sample_text], device=model.device if device is None else device)
        try:
            logits = model(tokens, use_cache=True, **{cache_keyword(model): cache}).logits[:, -1].float()
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, RuntimeError, TypeError) as failure:
            raise SelfSpecError(
                f"{name} fails in its own forward ({first_line(failure)}). Undo the last change to it."
            ) from failure
        if len(cache.layers) != self.depth:
            raise SelfSpecError(f"{name} does not keep keys and values for every layer. {REMEDY}")
        pairs = ((layer.keys, layer.values) for layer in cache.layers)
        return logits, [LayerShape(k.shape[1], k.shape[3], v.shape[3], v.dtype, k.device) for k, v in pairs]

    def check_position(self, position: int) -> None:
        """Learned positions simply end. Stock fails at the same token, with an IndexError."""
        if self.position_table and position >= self.position_table.num_embeddings:
            raise SelfSpecError(
                f"The text has outgrown the model's {self.position_table.num_embeddings} positions. "
                "Shorten the prompt or lower max_new_tokens."
            )

    def _part(self, *names: str) -> Any:
        for name in names:
            if isinstance(part := getattr(self.decoder, name, None), nn.Module):
                return part
        raise SelfSpecError(f"{type(self.model).__name__} has no module named {' or '.join(names)}. {REMEDY}")

    def _rope_threshold(self) -> int | None:
        """The length past which rotary frequencies depend on how many tokens a call holds."""
        parameters = getattr(self.config, "rope_parameters", None) or {}
        for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
            if rope.get("rope_type") == "longrope":
                return int(rope["original_max_position_embeddings"])
            if rope.get("rope_type") == "dynamic":
                return int(self.config.max_position_embeddings)
        return None

    def is_llama_shaped(self) -> bool:
        """Whether a kernel may stand in for all that the layers do between their products."""
        config = self.config
        if config.model_type not in LLAMA_SHAPED or config.hidden_act != "silu" or self.rope_threshold is not None:
            return False
        parts = [self.rotary, self.norm]
        for layer in self.layers:
            if not _is_stock(layer):
                return False
            inner = [*layer.named_children(), *layer.self_attn.named_children(), *layer.mlp.named_children()]
            parts += [layer, *(part for name, part in inner if not name.endswith("_proj"))]
        if not all(map(_is_stock, parts)) or any(map(is_hooked, parts)):
            return False
        return 2 * len(self.rotary.inv_freq) == self.layers[0].self_attn.head_dim

    @property
    def is_bypassed(self) -> bool:
        """Whether a user's hook lies on a module around the layers, which a round never calls."""
        return has_hooks(self.model) or has_hooks(self.decoder)

    def window(self, index: int) -> int | None:
        """Of a cache layer. Those after the model's own are twins of its last layer."""
        return self.windows[min(index, len(self.layers) - 1)]

    def clamp(self, positions: Tensor) -> Tensor:
        """Drafts may run past the last position. They are never kept, so any valid position will do."""
        return positions if self.position_limit is None else positions.clamp(max=self.position_limit - 1)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        if self.position_table:
            hidden = hidden + self.position_table(self.clamp(positions)).to(hidden.device)
        multiplier = getattr(self.decoder, "embedding_multiplier", None)
        return hidden if multiplier is None else hidden * multiplier

    def layer_arguments(self, hidden: Tensor, positions: Tensor, index: int) -> dict[str, Any]:
        """What layer `index`, and any with the same window, needs besides its input, mask and cache."""
        arguments: dict[str, Any] = {"position_ids": (positions := self.clamp(positions))}
        if self.rotary:
            layer_type = (self.config.layer_types[min(index, len(self.layers) - 1)],) if self._rotary_by_type else ()
            arguments["position_embeddings"] = self.rotary(hidden, positions, *layer_type)
        return arguments

    def shape_logits(self, logits: Tensor) -> Tensor:
        """What some families do to the LM head's output."""
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        if scale := getattr(self.config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        return logits


def _is_stock(module: nn.Module) -> bool:
    """Whether it is a part that transformers gives a Llama-shaped model, with the code that it came with."""
    kind = type(module)
    is_known = kind.__name__.endswith(
        ("DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding", "SiLUActivation")
    )
    return kind is nn.SiLU or (is_known and kind.forward.__module__.startswith("transformers."))


def stop_tokens(model: PreTrainedModel) -> set[int]:
    ids = model.generation_config.eos_token_id
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())


def check_tokens(tokens: Tensor, vocabulary_size: int) -> None:
    if tokens.numel() and not 0 <= int(tokens.min()) <= int(tokens.max()) < vocabulary_size:
        raise SelfSpecError(
            f"The prompt holds token ids outside 0..{vocabulary_size - 1}. Use the model's own tokenizer."
        )


def cache_keyword(module: nn.Module) -> str:
    """What a layer or model calls its cache. transformers has renamed it, and swallows unknown keywords."""
    return _cache_keyword(type(module).forward)


@functools.cache
def _cache_keyword(forward: Any) -> str:
    parameters = inspect.signature(forward).parameters
    return next((name for name in ("cache", "past_key_values", "layer_past") if name in parameters), "cache")
