"""An EAGLE-3 head as SpecForge, AngelSlim and speculators publish it. It computes what ours does."""

from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from selfspec.heads import eagle3_export
from selfspec.heads.eagle3 import Eagle3Head
from selfspec.heads.eagle3_module import Eagle3Design, usual_taps
from selfspec.heads.layouts import Layout
from selfspec.heads.published import Fittable, Value

NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


class PublishedEagle3Head(Fittable, Eagle3Head):
    kind = "published-eagle3"
    export_formats: ClassVar = {"eagle3": "eagle3-head"}
    architectures = (
        *("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel"),
        "LlamaForCausalLM",  # in its authors' own files, which only their `draft_vocab_size` tells from a model
    )

    @classmethod
    def read_design(cls, layout: Layout, model: PreTrainedConfig) -> dict[str, Any]:
        """SpecForge and AngelSlim keep a Llama's config, and speculators nests one."""
        key = "eagle_aux_hidden_state_layer_ids"
        outputs = layout.include("eagle_config", but=key)  # SGLang's, which name a layer's output
        taps = layout.get(key, default=None) or [layer + 1 for layer in outputs or ()]
        layout.one_of("num_hidden_layers", 1)
        for switch in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
            layout.one_of(switch, True)
        design = layout.layer_design(model.hidden_size)
        design |= {norm: layout.get(norm, default=False) for norm in NORMS}
        (window,) = layout.windows(1)
        design |= {
            "taps": taps or usual_taps(model.num_hidden_layers),
            "context": window or design["context"],
            "norms_heads": layout.one_of("model_type", "llama", "qwen3") == "qwen3",
        }
        return Eagle3Design.model_validate(design).model_dump(mode="json")

    @classmethod
    def renamed(cls, named: Mapping[str, Value]) -> dict[str, Value]:
        return {name.replace("layers.0.", "midlayer."): value for name, value in named.items()}

    @classmethod
    def engine_commands(cls, format: str, family: str, model: str, export: str) -> str:
        return eagle3_export.engine_commands(format, family, model, export, converts=True)
