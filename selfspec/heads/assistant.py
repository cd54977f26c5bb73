"""Gemma 4's assistant is a few narrow Gemma layers with no keys of their own. They read the model's cache.

    x = pre_projection([the token's embedding ; the normed last state of the token before])

Every step of a draft has the position of its first. `post_projection` makes the state that the next step takes, and
the assistant has its own LM head, of which it scores only the tokens of the best clusters.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from selfspec.errors import first_line
from selfspec.heads.base import HeadSpec, Tensors
from selfspec.heads.layers import Rotary, join_heads, split_heads
from selfspec.heads.layouts import Layout
from selfspec.heads.passes import HeadPass
from selfspec.heads.published import Published, Value
from selfspec.hf.parts import ModelParts

TABLE = "model.embed_tokens.weight"  # which serves only as the LM head
ORDER = "masked_embedding.token_ordering"
OWN_SETTINGS = "text_config backbone_hidden_size use_ordered_embeddings num_centroids centroid_intermediate_top_k"


class AssistantHead(Published):
    kind = "assistant"
    title = "Gemma assistant"
    architectures = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
    module: Any

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        super().__init__(parts, spec, place)
        config = _own_config(self.config)
        text = config.text_config
        with torch.device("meta"):
            self.module = AutoModelForCausalLM.from_config(config)
        rotary = type(self.module.model.rotary_emb)(text)
        del self.module.lm_head, self.module.model.embed_tokens, self.module.model.rotary_emb
        self.width = text.hidden_size
        self.own_layers = []
        self.refines_logits = config.use_ordered_embeddings
        self.kinds = text.layer_types
        self.rotaries = {kind: _rotary(rotary, kind, self.device) for kind in self.kinds}
        self.sources = {parts.kinds[layer].name: layer for layer in parts.keyed}  # the last of each kind
        self.key_heads = {
            parts.kinds[layer].name: torch.arange(shape.heads, device=self.device)
            for layer, shape in zip(parts.keyed, parts.shapes, strict=True)
        }

    @classmethod
    def taps(cls, spec: HeadSpec) -> list[int]:
        return [0]

    # Drafting

    def draft(self, tokens: HeadPass) -> Tensor:
        """Its output is narrower than the model's states, and is filled up with zeros."""
        module = self.module
        before = tokens.parent_state()
        if tokens.parents_are_verified:
            before = self.model_norm(before)
        else:
            before = module.post_projection(self.normalize(before))
        hidden = module.pre_projection(torch.cat([tokens.state(0), before], -1))
        turns = {kind: rotary.at(tokens.root_positions) for kind, rotary in self.rotaries.items()}
        for kind, layer in zip(self.kinds, module.model.layers, strict=True):
            attention = layer.self_attn
            queries = split_heads(attention.q_proj(layer.input_layernorm(hidden)), attention.head_dim)
            queries = turns[kind](attention.q_norm(queries)) * attention.head_dim**0.5  # Gemma's scores are unscaled
            mixed = tokens.borrow(self.sources[kind], self.key_heads[kind], queries)
            hidden = hidden + layer.post_attention_layernorm(attention.o_proj(join_heads(mixed)))
            hidden = hidden + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(hidden)))
            hidden = hidden * layer.layer_scalar
        return torch.cat([module.model.norm(hidden), torch.zeros_like(before[..., self.width :])], -1)

    def normalize(self, output: Tensor) -> Tensor:
        return output[..., : self.width]

    def refine(self, logits: Tensor, outputs: Tensor, tokens: Tensor) -> Tensor:
        clusters = self.module.masked_embedding
        best = clusters.centroids(self.normalize(outputs)).topk(clusters.centroid_intermediate_top_k).indices
        offered = self._members[best].flatten(-2)
        return torch.full_like(logits, -torch.inf).scatter(-1, offered, logits.gather(-1, offered))

    # As others publish it

    @classmethod
    def published_spec(cls, layout: Layout, model: PreTrainedConfig) -> HeadSpec:
        return super().published_spec(layout, model).model_copy(update={"has_layer": False})

    @classmethod
    def read_design(cls, layout: Layout, model: PreTrainedConfig) -> dict[str, Any]:
        """transformers' own class reads the config."""
        layout.one_of("model_type", "gemma4_assistant", "gemma4_unified_assistant")
        layout.get(*OWN_SETTINGS.split())
        layout.get(*(key for key in layout.config if key.endswith("token_id")), default=None)
        try:
            config = _own_config(layout.config)
        except Exception as error:  # its validators have no class in common
            raise layout.refusal(f"transformers rejects its config ({first_line(error)})") from error
        width = model.hidden_size
        if not config.text_config.hidden_size <= config.backbone_hidden_size == width:
            raise layout.refusal(f"its backbone_hidden_size is {config.backbone_hidden_size}, not the model's {width}")
        return {}

    @classmethod
    def renamed(cls, named: Mapping[str, Value]) -> dict[str, Value]:
        others = {name: value for name, value in named.items() if name != TABLE}
        return {"lm_head.weight": named[TABLE]} | others if TABLE in named else others

    def misfit(self, tensors: Tensors) -> str | None:
        for kind, layer in zip(self.kinds, self.module.model.layers, strict=True):
            shape = self.parts.kinds[self.sources[kind]].shape if kind in self.sources else None
            if not shape or shape.key_size != layer.self_attn.head_dim:
                return f"layers read {kind} with heads of size {layer.self_attn.head_dim}, which the model lacks"
        return super().misfit(tensors)

    @property
    def output_width(self) -> int:
        return int(self.width)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.module.state_dict().items()}

    def load(self, tensors: Tensors) -> None:
        super().load(tensors)
        if self.refines_logits:  # the module's own copy has become floats
            order = tensors[ORDER].to(self.device, torch.long).clamp(0, len(tensors[ORDER]) - 1)
            self._members = order.view(self.module.masked_embedding.num_centroids, -1)


def _own_config(config: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**{key: config[key] for key in ("model_type", *OWN_SETTINGS.split()) if key in config})


def _rotary(module: Any, kind: str, device: torch.device) -> Rotary:
    frequencies = getattr(module, f"{kind}_inv_freq").to(device, torch.float32)
    return Rotary(frequencies, getattr(module, f"{kind}_attention_scaling"))
