"""The multi-token prediction (MTP) head that some checkpoints hold, and that transformers leaves out when it loads.

y = norm(layer(fuse([norm(embedding of a token) ; norm(normed last-layer state of the one before)])))

`y` goes into the model's LM head, and stands in for the normed last-layer state where a token is not verified yet.
"""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from selfspec.distill.batches import Batch
from selfspec.distill.recipe import Recipe
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadPass, HeadSpec, Tensors
from selfspec.models.packing import is_packed
from selfspec.models.parts import ModelParts
from selfspec.models.weights import copy_norm, head_like, plain_linear

# How a stored tensor's name starts, and what that stands for. The first that fits counts.
QWEN_NAMES = {
    "mtp.fc.": "fuse.",
    "mtp.pre_fc_norm_embedding.": "embedding_norm.",
    "mtp.pre_fc_norm_hidden.": "state_norm.",
    "mtp.norm.": "norm.",
    "mtp.layers.0.": "layers.0.",
}
DEEPSEEK_NAMES = {  # under the number of the layer after the model's last; GLM uses them too
    "eh_proj.": "fuse.",
    "enorm.": "embedding_norm.",
    "hnorm.": "state_norm.",
    "shared_head.norm.": "norm.",
    "shared_head.": "",
    "embed_tokens.": "",
    "": "layers.0.",
}
# Assumed, not measured: llama.cpp's tests expect 2.78 tokens a round from three drafts of Qwen3.5-4B's head.
RATES = [0.75, 0.1, 0.04, 0.02]


class MtpModule(nn.Module):
    def __init__(self, parts: ModelParts, tensors: Tensors) -> None:
        super().__init__()
        like, width = head_like(parts), parts.config.hidden_size
        tensors = {_our_name(key, parts.depth): tensor for key, tensor in tensors.items()}
        tensors = _without_fp8(tensors, getattr(parts.model.config, "quantization_config", None))

        def take(name: str, *shape: int) -> Tensor:
            if (tensor := tensors.pop(f"{name}.weight", None)) is None or tensor.shape != shape:
                raise SelfSpecError(f"its {name} is missing, or has another shape than {shape}")
            return tensor.to(like, copy=True)

        def norm(name: str) -> nn.Module:
            module = copy_norm(parts)
            module.weight = nn.Parameter(take(name, width), requires_grad=False)
            return module

        self.fuse = plain_linear(take("fuse", width, 2 * width))
        self.embedding_norm, self.state_norm, self.norm = map(norm, ("embedding_norm", "state_norm", "norm"))
        self.layer = _load_layer(parts, tensors).to(like.device)

    def forward(self, embeddings: Tensor, before: Tensor, run_layer: Callable[[Tensor], Tensor]) -> Tensor:
        joined = torch.cat([self.embedding_norm(embeddings), self.state_norm(before)], -1)
        return self.norm(run_layer(self.fuse(joined)))


class MtpHead(Head):
    """It comes with a model, trained already."""

    kind, title, sees_first_token = "mtp", "MTP head", False
    module: MtpModule

    # Drafting

    def load(self, tensors: Tensors) -> None:
        self.module = MtpModule(self.parts, tensors)
        self.pack()

    def attach(self, parts: ModelParts, place: int, prefix_only: bool) -> None:
        super().attach(parts, place, prefix_only)
        if not is_packed(self.parts.model):  # the user may have moved or cast the model since
            self.module.to((like := head_like(self.parts)).device)
            if self.module.norm.weight.dtype != like.dtype:
                self.module.to(like.dtype)

    @property
    def draft_layer(self) -> nn.Module:
        return self.module.layer

    def draft(self, tokens: HeadPass) -> Tensor:
        before = tokens.parent_state()
        before = self.model_norm(before) if tokens.parents_are_verified else before
        return self.module(tokens.state(0), before, tokens.run_layer)

    def normalize(self, output: Tensor) -> Tensor:
        return output

    # Training

    @classmethod
    def check_recipe(cls, recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> None:
        raise SelfSpecError("An MTP head comes with its model, and cannot be trained. Choose another --head.")

    def unroll(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        raise NotImplementedError

    # The stored form

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        raise ValueError("an MTP head lies among its model's files, and never in an adapter")

    @classmethod
    def shipped_with(cls, folder: Path, depth: int) -> tuple[HeadSpec, Tensors] | None:
        """Under their stored names. A config is no guide: it still tells of a head that was dropped."""
        tensors: Tensors = {}
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys() if _our_name(key, depth)}  # noqa: SIM118
        if not any(_our_name(key, depth) == "fuse.weight" for key in tensors):
            return None  # they are only a layer that the config leaves out
        return HeadSpec(kind=cls.kind, greedy_rates=RATES, sampled_rates=RATES), tensors


def _our_name(key: str, depth: int) -> str:
    """Empty for a tensor that the head has no use for."""
    prefix = f"model.layers.{depth}."
    names = DEEPSEEK_NAMES if key.startswith(prefix) else QWEN_NAMES
    start = next(filter((key := key.removeprefix(prefix)).startswith, names), None)
    return "" if start is None or not names[start] else names[start] + key.removeprefix(start)


def _without_fp8(tensors: Tensors, quantization: Any) -> Tensors:
    """FP8 checkpoints hold a scale for each block of weights."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
        scales, weight = tensors.pop(name), tensors[key := name.replace("weight_scale_inv", "weight")]
        for axis, size in enumerate(getattr(quantization, "weight_block_size", None) or (128, 128)):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        tensors[key] = (weight.float() * scales).bfloat16()
    return tensors


def _load_layer(parts: ModelParts, tensors: Tensors) -> nn.Module:
    """As the only layer of a model, so that transformers converts the stored weights, and stacks the experts."""
    config, index = copy.deepcopy(parts.config), parts.keyed[-1]
    for name, value in list(vars(config).items()):
        if name.endswith("layer_types") and value and len(value) == parts.depth:
            setattr(config, name, [value[index]])
    vars(config).pop("quantization_config", None)
    config.update({"num_hidden_layers": 1, "vocab_size": 1, "pad_token_id": None, "first_k_dense_replace": 0})
    config.update(dict.fromkeys(("bos_token_id", "eos_token_id")))
    ends = {"embed_tokens.weight": torch.zeros(1, config.hidden_size), "norm.weight": torch.zeros(config.hidden_size)}
    settings = {"config": config, "dtype": parts.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = type(parts.decoder).from_pretrained(None, state_dict=tensors | ends, **settings)
    if faults := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
        raise SelfSpecError(f"its {min(faults)} is missing, quantised or misshapen")
    return model.layers[0]
