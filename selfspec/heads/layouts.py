"""Reads the config of a head that others have published. A setting that nothing here reads is refused by name.

A misread head would still give the right text, only slower, so no one would notice.
"""

from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from selfspec.errors import SelfSpecError

NESTED = ("transformer_layer_config", "dflash_config")  # their settings count as the config's own
STATIC_ROPES = ("default", "linear", "llama3", "yarn")
# These describe the file, its training or its model, and change nothing in a draft.
IDLE = """
    architectures auto_map model_type dtype torch_dtype transformers_version tie_word_embeddings vocab_size
    draft_vocab_size initializer_range attention_dropout pretraining_tp max_window_layers use_bfloat16 num_anchors
    speculators_config speculators_model_type speculators_version embed_requires_grad num_target_layers
"""
REQUIRED: Any = object()


class Layout:
    """It notes which settings have been read."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self.config = config
        self.architecture = str(next(iter(config.get("architectures") or ()), None))
        self.is_speculators = "transformer_layer_config" in config
        self._settings = dict(config)
        self._read = {*IDLE.split(), *vars(PreTrainedConfig()), *vars(GenerationConfig())}
        for key in NESTED:
            self._settings |= self.nested(key)

    def get(self, *keys: str, default: Any = REQUIRED) -> Any:
        """Returns the first of these settings that is there. Layouts differ in their names for one thing."""
        self._read.update(keys)
        found = next((self._settings[key] for key in keys if self._settings.get(key) is not None), default)
        if found is REQUIRED:
            raise self.refusal(f"its config.json lacks {keys[0]}")
        return found

    def count(self, key: str, most: int) -> int:
        value = self.get(key)
        if value not in range(1, most + 1):
            raise self.refusal(f"its {key} is {value!r}, not a whole number from 1 to {most}")
        return int(value)

    def one_of(self, key: str, *known: Any) -> Any:
        """The first is the default."""
        value = self.get(key, default=known[0])
        if value not in known:
            raise self.refusal(f"its {key} is {value!r}, and selfspec knows only {' and '.join(map(repr, known))}")
        return value

    def nested(self, key: str) -> dict[str, Any]:
        settings = self.get(key, default={})
        if not isinstance(settings, dict):
            raise self.refusal(f"its {key} is not a group of settings")
        return settings

    def include(self, key: str, but: str) -> Any:
        """From now on a group's settings count as the config's own, except for one, which is returned."""
        settings = dict(self.nested(key))
        apart = settings.pop(but, None)
        self._settings |= settings
        return apart

    def check_all_read(self) -> None:
        """A setting that is switched off needs no reader."""
        for key, value in self._settings.items():
            if value and key not in self._read and not key.startswith("_"):
                raise self.refusal(f"selfspec does not know its setting {key}")

    def refusal(self, cause: str) -> SelfSpecError:
        return SelfSpecError(
            f"The head {self.name} cannot be used, as {cause}. Choose another, or make one with `selfspec train`."
        )

    def layer_design(self, width: int) -> dict[str, Any]:
        """Returns the fields of a `LayerDesign` but its taps, for a model that is so wide."""
        for key in ("hidden_size", "target_hidden_size"):
            if self.get(key, default=width) != width:
                raise self.refusal(f"its {key} is {self.get(key)}, and the model's width is {width}")
        self.one_of("hidden_act", "silu")
        heads = self.count("num_attention_heads", 1024)
        return self._rope() | {
            "heads": heads,
            "key_value_heads": self.get("num_key_value_heads", default=heads),
            "head_size": self.get("head_dim", default=None) or width // heads,
            "intermediate_size": self.get("intermediate_size"),
            "context": self.get("max_position_embeddings", default=2048),
            "epsilon": self.get("rms_norm_eps", default=1e-6),
            "has_bias": self.get("attention_bias", default=False),
        }

    def windows(self, layers: int) -> list[int | None]:
        """Returns each layer's sliding window."""
        kinds = self.get("layer_types", default=["full_attention"] * layers)
        size = self.get("swa_window_size", "sliding_window", default=None)
        is_on = self.get("use_sliding_window", default=self.get("model_type", default=None) != "qwen3")
        if self.get("use_swa", default=False):
            return [size] * layers
        if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise self.refusal(f"its layer_types are {kinds}")
        return [size if is_on and kind == "sliding_attention" else None for kind in kinds]

    def _rope(self) -> dict[str, Any]:
        rope = self.nested("rope_scaling") | self.nested("rope_parameters")
        rope = dict(rope.get("sliding_attention", rope))  # as speculators takes it from a Gemma
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        if kind not in STATIC_ROPES:
            raise self.refusal(f"its rope_type is {kind!r}")
        theta = rope.pop("rope_theta", self.get("rope_theta", default=1e4))
        share = rope.pop("partial_rotary_factor", self.get("partial_rotary_factor", default=1.0))
        scaling = {} if kind == "default" else rope | {"rope_type": kind}
        return {"rope_theta": theta, "rotated_share": share, "rope_scaling": scaling}
