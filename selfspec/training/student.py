"""One exit head while it learns: its start, its unrolled forward pass and its loss."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from selfspec.adapter.config import Exit
from selfspec.adapter.head import ExitHead, check_tensors, lora_settings, unit
from selfspec.runtime.machine import has_fast_bfloat16
from selfspec.runtime.native import NativeRunner, additive_mask
from selfspec.runtime.weights import copy_norm, head_like
from selfspec.training.batches import Batch
from selfspec.training.optimizer import Learned, Muon
from selfspec.training.recipe import Recipe
from selfspec.training.teacher import Sample

# `fuse` writes this many times larger than the last layer's output. The twin normalises its input, so its
# frozen branches then start as a small correction instead of undoing the ridge regression.
HEADROOM = 8.0
LORA_STEP = 5.0  # LoRA learns this many times faster than `fuse`, which starts near its goal
RIDGE = 0.03
DEPTH_DECAY = 0.7  # a deeper draft token counts only if those before it were right


class Student:
    def __init__(self, runner: NativeRunner, exit: Exit, state: int, initial: dict[str, Tensor] | None) -> None:
        self.anatomy, self.exit, self.state = runner.anatomy, exit, state
        self.is_new = initial is None
        self.device = head_like(runner).device
        self.dtype = torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        self.head = ExitHead(runner)
        for weight in self.head.parameters():  # a CPU's LayerNorm refuses narrower weights than its input
            weight.data = weight.data.to(self.dtype if weight.ndim > 1 else torch.float32)
        self.head.fuse.float()
        self.norm = copy_norm(runner).float()
        if initial:
            check_tensors(self.head, exit, initial)
        self.peft = get_peft_model(self.head, LoraConfig(**lora_settings(exit.rank, self.head.lora_targets)))
        if initial:
            set_peft_model_state_dict(self.peft, initial)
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
            return Learned(weight, LORA_STEP)
        frozen = self.head.get_parameter(name.partition(".lora_B")[0] + ".base_layer.weight")
        return Learned(weight, LORA_STEP * float(frozen.float().norm()) / self.exit.rank**0.5)

    def step(self, gradients: list[Tensor], rate: float) -> None:
        for matrix in self.optimizer.matrices:
            if matrix.weight is self.fuse:
                matrix.scale = float(self.scale)
        self.optimizer.step(gradients, rate)

    def snapshot(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint must hold."""
        momenta = {f"{name}.momentum": m for name, m in zip(self.weights, self.optimizer.momenta, strict=True)}
        return self.weights | momenta | {"whitener": self.whitener, "scale": self.scale}

    def trained_tensors(self) -> dict[str, Tensor]:
        tensors = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        return {name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    @torch.no_grad()
    def begin(self, samples: list[Sample], total: Callable[[Tensor], Tensor]) -> None:
        """Whitens the inputs, and starts a new head's `fuse` as a ridge regression on the last layer's output."""
        width = self.fuse.shape[0]
        moments, sums = self.fuse.new_zeros(3 * width, 2 * width), self.fuse.new_zeros(2)
        for sample in samples:
            states = sample.states.to(self.device).float()
            both = torch.cat([states[self.state], _shift(states[0]), states[0]], -1)[sample.learned]
            moments.addmm_(both.T, both[:, : 2 * width])
            sums += sums.new_tensor([1, sample.scale]) * len(both)
        count, scale = total(sums)
        inputs, targets = (
            (total(moments) / count).to("cpu" if self.fuse.is_mps else self.device).double().split(2 * width)
        )
        variances, directions = torch.linalg.eigh(inputs)
        damping = RIDGE + 2 * width / float(count)  # few tokens say little about the weak directions
        whitener = directions * (variances.clamp(min=0) + damping).rsqrt() @ directions.T
        self.whitener.copy_(whitener.float())
        self.scale.copy_(HEADROOM * scale / count)
        if self.is_new:
            self.fuse.copy_((targets @ whitener @ whitener).float()).mul_(self.scale)

    def unrolled(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        """The normed output at each learned position, as the 1st, 2nd, ... token of a draft."""
        exits, before = batch.states[self.state], batch.states[0]
        positions = torch.arange(exits.shape[1], device=self.device)
        arguments = self.anatomy.layer_arguments(exits, positions[None], len(self.anatomy.layers) - 1)
        arguments[self.anatomy.cache_keyword] = _GrowingCache()
        for step in range(steps):
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                fused = self.head.fuse(torch.cat([exits, _shift(before) * batch.has_history], -1)).float()
                mask = additive_mask(unrolled_sight(positions, step, self.anatomy.windows[-1])[None], exits)
                before = unit(self.head.twin(fused, attention_mask=mask, **arguments).float())
            yield self.norm(before.flatten(0, 1)[batch.learned])

    def logits(self, normed: Tensor, lm_rows: Tensor) -> Tensor:
        return self.anatomy.shape_logits(F.linear(normed.to(self.dtype), lm_rows.to(self.dtype)).float())

    def loss(self, batch: Batch, lm_rows: Tensor, columns: Tensor, recipe: Recipe) -> Tensor:
        """`columns` gives the row of `lm_rows` for each of the teacher's top tokens, or -1."""
        target = batch.top_logits.masked_fill(columns < 0, -torch.inf).softmax(-1)
        final = self.norm(batch.states[0].flatten(0, 1)[batch.learned])
        total = final.new_zeros(())
        for step, normed in enumerate(self.unrolled(batch, recipe.unroll)):
            logits = self.logits(normed, lm_rows)
            surprise = -(target * logits.log_softmax(-1).gather(1, columns.clamp(min=0))).sum(-1).mean()
            drift = F.mse_loss(normed, final) / (final - final.mean(0)).square().mean().clamp(min=1e-3)
            total = total + DEPTH_DECAY**step * (surprise + recipe.state_weight * drift)
        return total


def unrolled_sight(positions: Tensor, step: int, window: int | None) -> Tensor:
    """A token `step` places into a draft sees true entries up to its root, then one entry of each later step."""
    behind = positions[:, None] - positions
    blocks = [behind >= step] + [behind == step - earlier for earlier in range(1, step + 1)]
    return torch.cat([block if window is None else block & (behind < window) for block in blocks], 1)


def _shift(states: Tensor) -> Tensor:
    """Each position gets the state of the one before it."""
    return F.pad(states[..., :-1, :], (0, 0, 1, 0))


class _GrowingCache:
    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.append(keys)
        self.values.append(values)
        return torch.cat(self.keys, 2), torch.cat(self.values, 2)
