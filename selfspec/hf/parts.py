"""How a model's parts are called one by one, in every family."""

import functools
import inspect
import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.changes import has_hooks
from selfspec.hf.kinds import LayerKind, read_kinds
from selfspec.hf.rehearsal import PAST, Rehearsal
from selfspec.hf.rope import rope_threshold
from selfspec.hf.sample import FAILURES, PROMPT, STEPS, ForwardSample, own_forward, sample_text, take_sample
from selfspec.hf.scales import apply_scales
from selfspec.hf.skeleton import Skeleton
from selfspec.hf.skeleton import cache_keyword as cache_keyword
from selfspec.utils.compat import is_stateful

PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
HIDE_PLACEHOLDERS = ("gemma4", "gemma4_unified")  # wrappers that embed an image's token as padding, image or not
OTHER_THRESHOLDS = {
    "doge": "keep_window_size",  # it keeps its best keys, and breaks their ties by the length of the pass
    "phi4_multimodal": "original_max_position_embeddings",  # stock drops its cache there, whatever the rope
}


class ModelParts(Skeleton):
    """Takes a causal language model apart: embed, then the layers, then `norm`, then the LM head."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.position_table = getattr(self.decoder, "wpe", None)
        self.rotary: Any = getattr(self.decoder, "rotary_emb", None)
        self._rotary_by_type = bool(self.rotary and "layer_type" in inspect.signature(self.rotary.forward).parameters)
        marks = PLACEHOLDERS if model.config.model_type in HIDE_PLACEHOLDERS else ()
        self._placeholders = list(filter(None, (getattr(model.config, name, None) for name in marks)))
        self.has_layer_inputs = bool(getattr(self.decoder, "hidden_size_per_layer_input", 0))
        # From this column on, Llama 4 scales its queries by a count that includes padding.
        self.column_threshold = self.config.floor_scale if getattr(self.config, "attn_temperature_tuning", 0) else None

        self.cache_keyword = cache_keyword(self.layers[0])
        self._layer_takes = inspect.signature(type(self.layers[0]).forward).parameters
        self.depth = len(self.layers)
        self.vocabulary_size = int(self.config.vocab_size)

        self._positions_end = self._count_positions()
        self.rope_threshold = self._find_threshold()
        self.position_limit = self._positions_end or self.rope_threshold
        # Stock prefills a whole prompt unmasked, however long, if only its cache knows the window.
        self.prompt_limit: int | None = None
        self._learn_from_the_model()

    def _count_positions(self) -> int | None:
        """Returns the length of the model's table of positions, if it has one."""
        if self.position_table:
            return self.position_table.num_embeddings
        table = getattr(self.rotary, "embed_positions", None)  # GPT-J looks its rotations up
        return None if table is None else len(table)

    def _find_threshold(self) -> int | None:
        """Finds the length past which a token's result depends on the length of its pass, mostly by the rope."""
        try:
            lengths = [rope_threshold(self.rotary) if self.rotary else None]
        except FAILURES as failure:
            raise self.refusal(f"has a rope that cannot be called on its own ({first_line(failure)})") from failure
        if name := OTHER_THRESHOLDS.get(self.config.model_type):
            lengths.append(getattr(self.config, name))
        return min(filter(None, lengths), default=None)

    def _learn_from_the_model(self) -> None:
        """Its own forward shows what each layer stores and sees, and what is done around the layers."""
        self.sample = self.take_sample()
        self.sample_logits = self.sample.logits[:, :5][:, -1].float()  # checkpoints know their model by these
        self.kinds = read_kinds(self.config, self.layers, self.sample.cache)
        self.is_hybrid = any(kind.states for kind in self.kinds)
        if is_stateful(self.model) and not self.is_hybrid:
            raise self.refusal("has recurrent state that cannot be rolled back")
        self.keyed = [index for index, kind in enumerate(self.kinds) if kind.shape]  # layers with their own keys
        self.last_stateful = max(index for index, kind in enumerate(self.kinds) if kind.shape or kind.states)
        self.shapes = [kind.shape for kind in self.kinds if kind.shape]
        self.device = self.shapes[0].device
        self.dtype = self.shapes[-1].dtype
        end = min(PAST, getattr(self.config, "max_position_embeddings", None) or PAST)
        positions = self.clamp(torch.arange(end - 2, end, device=self.input_device)[None])
        rehearsal = Rehearsal(self, self.sample, positions)
        for index, kind in enumerate(self.kinds):
            if kind.keys_of is not None:
                rotations = self.rotations(rehearsal.embedded, positions, index)
                rehearsal.check_arguments(index, self.layer_arguments(positions, rotations))
        self._embedding_scales = rehearsal.embedding_scales
        self._logit_scales = rehearsal.logit_scales
        self.kinds, self.prompt_limit = rehearsal.read_windows(self.kinds)
        self.windows = [kind.window for kind in self.kinds]
        if self.prompt_limit and self.prompt_limit < len(self.sample.prompt):
            self.sample = self.take_sample()

    def take_sample(self, number: int = 0) -> ForwardSample:
        """Each `number` gives another text, which stays within the model's limits."""
        length = min(PROMPT, self.prompt_limit or PROMPT) + STEPS
        length = min(length, self.position_limit or length)
        return take_sample(self, sample_text(self.vocabulary_size, length, number))

    @functools.cached_property
    def minds_padding(self) -> bool:
        """Tells whether left padding gets into a hybrid's states in stock `generate`, as it does through a bias."""
        cache = DynamicCache(config=self.config)
        own_forward(self, self.sample.text[:3], cache, padding=2)
        kinds = read_kinds(self.config, self.layers, cache)
        return any(state[..., :-1].any() for kind in kinds for state in kind.conv_states.values())

    @functools.cached_property
    def limits_prompt_steps(self) -> bool:
        """Stock limits Mamba-2's time steps in a prompt alone, so an answer's states are not those of a prompt."""
        limits = (getattr(part, "time_step_limit", None) for part in self.layers.modules())
        return any(limit and (limit[0] > 0 or limit[1] < math.inf) for limit in limits)

    def check_position(self, position: int) -> None:
        """A table of positions simply ends. Stock fails at the same token, with an IndexError."""
        if self._positions_end and position >= self._positions_end:
            raise SelfSpecError(
                f"The text has outgrown the model's {self._positions_end} positions. "
                "Shorten the prompt or lower max_new_tokens."
            )

    @property
    def is_bypassed(self) -> bool:
        """Tells whether a user's hook lies on a module around the layers, which a round never calls."""
        return any(map(has_hooks, (self.model, self.model.base_model, self.model.get_decoder(), self.decoder)))

    def kind(self, index: int) -> LayerKind:
        """Describes a cache layer. Those after the model's own are copies of its last layer with keys."""
        return self.kinds[index if index < self.depth else self.keyed[-1]]

    def window(self, index: int) -> int | None:
        return self.kind(index).window

    def clamp(self, positions: Tensor) -> Tensor:
        """Drafts may run past the last position. They are never kept, so any valid position will do."""
        return positions if self.position_limit is None else positions.clamp(max=self.position_limit - 1)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = self.embedding(self._without_placeholders(tokens))
        if self.position_table:
            hidden = hidden + self.position_table(self.clamp(positions)).to(hidden.device)
        return apply_scales(self._embedding_scales, hidden)

    def _without_placeholders(self, tokens: Tensor) -> Tensor:
        for placeholder in self._placeholders:
            tokens = tokens.masked_fill(tokens == placeholder, self.config.pad_token_id)
        return tokens

    def layer_inputs(self, tokens: Tensor | None) -> Tensor | None:
        """Returns what Gemma 4 feeds each layer besides the last one's output, [rows, tokens, layer, size]."""
        if tokens is None or not self.has_layer_inputs:
            return None
        tokens = self._without_placeholders(tokens)
        decoder = self.decoder
        return decoder.project_per_layer_inputs(self.embedding(tokens), decoder.get_per_layer_inputs(tokens, None))

    def rotations(self, like: Tensor, positions: Tensor, index: int) -> Any:
        """Returns what turns the queries and keys of layer `index`, and of any of the same kind. It may be None."""
        kind = self.kind(index)
        positions = self.clamp(positions)
        if not self.rotary or kind.keys_of is None:
            return None
        if not self._rotary_by_type:
            return self.rotary(like, positions)
        return self.rotary(like, positions, kind.name) if kind.name in self.rotary.rope_type else None

    def layer_arguments(self, positions: Tensor, rotations: Any) -> dict[str, Any]:
        """Returns what a layer needs besides its input, mask and cache."""
        positions = self.clamp(positions)
        arguments: dict[str, Any] = {"position_ids": positions}
        if "attention_scaling" in self._layer_takes and rotations is None:  # Beam's layers that have no rope
            family = sys.modules[type(self.decoder).__module__]
            arguments["attention_scaling"] = family.compute_attention_scaling(positions)
        if self.rotary or self.is_hybrid:
            arguments["position_embeddings"] = rotations
        if "shared_kv_states" in self._layer_takes:
            arguments["shared_kv_states"] = {}
        return arguments

    def shape_logits(self, logits: Tensor) -> Tensor:
        """Scales and caps the LM head's output, in the families that do."""
        return apply_scales(self._logit_scales, logits)


def layer_output(output: Any) -> Tensor:
    """Some families' layers return more than their hidden states."""
    return output[0] if isinstance(output, tuple) else output


def stop_tokens(model: PreTrainedModel) -> set[int]:
    ids = model.generation_config.eos_token_id
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())


def check_tokens(tokens: Tensor, vocabulary_size: int) -> None:
    if tokens.numel() and not 0 <= int(tokens.min()) <= int(tokens.max()) < vocabulary_size:
        raise SelfSpecError(
            f"The prompt holds token ids outside 0..{vocabulary_size - 1}. Use the model's own tokenizer."
        )
