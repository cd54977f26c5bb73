"""One exit head while it learns: its start and its unrolled forward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from selfspec.adapter.config import Exit
from selfspec.heads.exit import lora_settings, unit
from selfspec.models.attention import additive_mask
from selfspec.models.parts import ModelParts, layer_output
from selfspec.training.attention_loss import AttentionLoss
from selfspec.training.batches import Batch
from selfspec.training.optimizer import Learned, Muon, whiten_into
from selfspec.training.student import Student, Total, shift, unrolled_mask
from selfspec.training.teacher import Sample

# `fuse` writes this many times larger than the last layer's output. The twin normalises its input, so its
# frozen branches then start as a small correction instead of undoing the ridge regression.
HEADROOM = 8.0
LORA_STEP = 5.0  # LoRA learns this many times faster than `fuse`, which starts near its goal


class ExitStudent(Student):
    def __init__(self, parts: ModelParts, exit: Exit, state: int, initial: dict[str, Tensor] | None) -> None:
        super().__init__(parts, exit, state, initial)
        for weight in self.head.parameters():  # a CPU's LayerNorm refuses narrower weights than its input
            weight.data = weight.data.to(self.dtype if weight.ndim > 1 else torch.float32)
        self.head.fuse.float()
        self.attention_loss, width = AttentionLoss(self.head.twin), self.head.fuse.weight.shape[0]
        self.lora_whiteners = {  # wider inputs would cost too much
            name: torch.eye(width, device=self.device)
            for name in self.head.lora_targets
            if self.head.get_parameter(f"{name}.weight").shape[1] == width
        }
        self.peft = get_peft_model(self.head, LoraConfig(**lora_settings(exit.rank, self.head.lora_targets)))
        if initial:
            set_peft_model_state_dict(self.peft, initial)
        unused = self.head.get_parameter("fuse.original_module.weight")  # peft trains a copy
        unused.data = unused.new_empty(0)
        self.weights = {name: weight for name, weight in self.head.named_parameters() if weight.requires_grad}
        self.fuse = next(weight for name, weight in self.weights.items() if name.startswith("fuse."))
        self.whitener = self.fuse.new_zeros(self.fuse.shape[1], self.fuse.shape[1])
        self.scale = self.fuse.new_zeros(())
        self.optimizer = Muon([self._learned(name, weight) for name, weight in self.weights.items()], self.dtype)

    def _learned(self, name: str, weight: Tensor) -> Learned:
        """Steps are relative to the frozen weights' size, so that one learning rate suits every model."""
        if weight is self.fuse:
            return Learned(weight, 1.0, self.whitener)
        if ".lora_A" in name:
            return Learned(weight, LORA_STEP, self.lora_whiteners.get(name.partition(".lora_A")[0]))
        frozen = self.head.get_parameter(name.partition(".lora_B")[0] + ".base_layer.weight")
        return Learned(weight, LORA_STEP * float(frozen.float().norm()) / self.exit.rank**0.5)

    def step(self, gradients: list[Tensor], rate: float) -> None:
        for matrix in self.optimizer.matrices:
            if matrix.weight is self.fuse:
                matrix.scale = float(self.scale)
        super().step(gradients, rate)

    def constants(self) -> dict[str, Tensor]:
        whiteners = {f"{name}.whitener": whitener for name, whitener in self.lora_whiteners.items()}
        return whiteners | {"whitener": self.whitener, "scale": self.scale}

    def trained_tensors(self) -> dict[str, Tensor]:
        tensors = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        return {name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    @torch.no_grad()
    def begin(self, samples: list[Sample], total: Total) -> None:
        self._begin_fuse(samples, total)
        self.fit_whiteners(self.lora_whiteners, samples, total)

    def _begin_fuse(self, samples: list[Sample], total: Total) -> None:
        """Whitens the inputs, and starts a new head's `fuse` as a ridge regression on the last layer's output."""
        width, inputs = self.fuse.shape
        moments, sums = self.fuse.new_zeros(inputs + width, inputs), self.fuse.new_zeros(2)
        for sample in samples:
            finals, exits = sample.states[[0, self.state]].to(self.device).float()
            both = torch.cat([exits, shift(finals), shift(exits), finals], -1)[sample.learned]
            moments.addmm_(both.T, both[:, :inputs])
            sums += sums.new_tensor([1, sample.scale]) * len(both)
        count, scale = total(sums)
        squares, targets = total(moments).div_(count).split(inputs)
        whiten_into(self.whitener, squares.cpu() if squares.is_mps else squares, float(count))
        self.scale.copy_(HEADROOM * scale / count)
        if self.is_new:
            self.fuse.copy_(targets @ self.whitener @ self.whitener.T).mul_(self.scale)

    def unrolled(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        exits, before = batch.states[self.state], batch.states[0]
        slots = torch.arange(exits.shape[1], device=self.device)
        arguments = self.parts.layer_arguments(exits, batch.positions, self.parts.depth)
        arguments[self.parts.cache_keyword] = _GrowingCache()
        self.attention_loss.seen.clear()

        def run_twin(fused: Tensor) -> Tensor:
            return layer_output(self.head.twin(fused.float(), **arguments))

        for step in range(steps):
            mask = unrolled_mask(slots, step, self.parts.window(self.parts.depth))[None]
            arguments["attention_mask"] = additive_mask(mask, exits)
            with self.autocast():
                before = unit(self.head(exits, shift(before * batch.has_history), shift(exits), run_twin).float())
            yield self.norm(before.flatten(0, 1)[batch.learned])


class _GrowingCache:
    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.append(keys)
        self.values.append(values)
        return torch.cat(self.keys, 2), torch.cat(self.values, 2)
