"""A head that was trained elsewhere has seen far more text than a run will. So a run only tunes it, with LoRA.

The adapter stores the whole head under its file's own names, with the LoRA merged in, and so needs no other files.
"""

from typing import ClassVar

import torch

from selfspec.heads.base import Head, HeadSpec, Tensors, Total
from selfspec.heads.learning.batches import Sample
from selfspec.heads.learning.optimizer import Learned
from selfspec.heads.learning.recipe import Recipe
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import linear_names

DEFAULT_RANK = 64
LORA_STEP = 2.0  # less than an exit head's, since this one starts near its goal
# In a checkpoint, these follow a weight's name.
LORA_A = ".lora_A"
LORA_B = ".lora_B"


class PretrainedHead(Head):
    is_pretrained = True
    settings: ClassVar[tuple[str, ...]] = ("rank",)

    @classmethod
    def specs_to_train(cls, recipe: Recipe, parts: ModelParts, initial: list[HeadSpec]) -> list[HeadSpec]:
        return [spec.model_copy(update={"rank": recipe.rank or spec.rank or DEFAULT_RANK}) for spec in initial]

    def add_lora(self, initial: Tensors, keys: dict[str, str]) -> dict[str, Learned]:
        """The module holds the stored tensors. `keys` gives the stored name of each of its weights that may learn."""
        from peft import LoraConfig, get_peft_model

        self.start = {key: tensor.clone() for key, tensor in initial.items()}
        module = self.module.eval()
        for weight in module.parameters():  # a CPU's norms refuse narrower weights than their input
            weight.data = weight.data.to(self.training_dtype if weight.ndim > 1 else torch.float32)
        targets = {name: keys[f"{name}.weight"] for name in linear_names(module) if f"{name}.weight" in keys}
        get_peft_model(module, LoraConfig(r=self.spec.rank, lora_alpha=self.spec.rank, target_modules=list(targets)))
        self.whiteners = dict[str, torch.Tensor]()
        self.factors = dict[str, Learned]()
        for name, key in targets.items():
            a = module.get_parameter(f"{name}.lora_A.default.weight")
            b = module.get_parameter(f"{name}.lora_B.default.weight")
            if a.shape[1] <= 2 * self.parts.config.hidden_size:  # wider inputs would cost too much
                self.whiteners[name] = torch.eye(a.shape[1], device=self.device)
            # Steps are relative to the frozen weights' size, so that one learning rate suits every model.
            size = float(initial[key].float().norm()) / self.spec.rank**0.5
            self.factors[key + LORA_A] = Learned(a, LORA_STEP, self.whiteners.get(name))
            self.factors[key + LORA_B] = Learned(b, LORA_STEP * size)
        return self.factors

    def fit(self, samples: list[Sample], total: Total, is_new: bool) -> None:
        self.fit_whiteners(self.whiteners, samples, total)

    def checkpoint_weights(self) -> Tensors:
        return {name: factor.weight for name, factor in self.factors.items()}

    def checkpoint_constants(self) -> Tensors:
        return self.start | {f"{name}.whitener": whitener for name, whitener in self.whiteners.items()}

    @classmethod
    def from_checkpoint(cls, tensors: Tensors) -> Tensors:
        """Merges LoRA."""
        merged = {key: tensor for key, tensor in tensors.items() if not key.endswith((LORA_A, LORA_B))}
        for key in [key for key in merged if key + LORA_A in tensors]:
            change = (tensors[key + LORA_B] @ tensors[key + LORA_A]).detach().cpu()
            merged[key] = (merged[key].float() + change).to(merged[key].dtype)
        return merged

    def stored_tensors(self) -> Tensors:
        return self.from_checkpoint(self.start | self.checkpoint_weights())
