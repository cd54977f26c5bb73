"""One exit head while it learns: its start, its unrolled forward pass and its loss."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn

from selfspec.adapter.config import Exit
from selfspec.heads import head_type
from selfspec.heads.exit import lora_settings, unit
from selfspec.models.attention import additive_mask
from selfspec.models.parts import ModelParts
from selfspec.models.weights import copy_norm, head_like
from selfspec.system.machine import has_fast_bfloat16
from selfspec.training.attention_loss import AttentionLoss
from selfspec.training.batches import Batch, collate
from selfspec.training.optimizer import Learned, Muon, whiten, whiten_into
from selfspec.training.recipe import Recipe
from selfspec.training.teacher import Sample

# `fuse` writes this many times larger than the last layer's output. The twin normalises its input, so its
# frozen branches then start as a small correction instead of undoing the ridge regression.
HEADROOM = 8.0
LORA_STEP = 5.0  # LoRA learns this many times faster than `fuse`, which starts near its goal
WHITENING_TOKENS = 8192
DEPTH_DECAY = 0.7  # a deeper draft token counts only if those before it were right


class Student:
    def __init__(self, parts: ModelParts, exit: Exit, state: int, initial: dict[str, Tensor] | None) -> None:
        self.parts, self.exit, self.state = parts, exit, state
        self.is_new = initial is None
        self.device = head_like(parts).device
        self.dtype = torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        self.head = head_type(exit.kind)(parts)
        for weight in self.head.parameters():  # a CPU's LayerNorm refuses narrower weights than its input
            weight.data = weight.data.to(self.dtype if weight.ndim > 1 else torch.float32)
        self.head.fuse.float()
        self.norm = copy_norm(parts).float()
        if initial:
            self.head.check(exit.rank, initial)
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
        self.optimizer.step(gradients, rate)

    def snapshot(self) -> dict[str, Tensor]:
        """The live tensors that every step changes."""
        momenta = {f"{name}.momentum": m for name, m in zip(self.weights, self.optimizer.momenta, strict=True)}
        return self.weights | momenta

    def constants(self) -> dict[str, Tensor]:
        """The live tensors that `begin` sets for the whole run."""
        whiteners = {f"{name}.whitener": whitener for name, whitener in self.lora_whiteners.items()}
        return whiteners | {"whitener": self.whitener, "scale": self.scale}

    def trained_tensors(self) -> dict[str, Tensor]:
        tensors = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        return {name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    @torch.no_grad()
    def begin(self, samples: list[Sample], total: Callable[[Tensor], Tensor]) -> None:
        """Fits the head to the first texts. `total` sums over the processes."""
        self._begin_fuse(samples, total)
        self._begin_lora(samples, total)

    def _begin_fuse(self, samples: list[Sample], total: Callable[[Tensor], Tensor]) -> None:
        """Whitens the inputs, and starts a new head's `fuse` as a ridge regression on the last layer's output."""
        width, inputs = self.fuse.shape
        moments, sums = self.fuse.new_zeros(inputs + width, inputs), self.fuse.new_zeros(2)
        for sample in samples:
            finals, exits = sample.states[[0, self.state]].to(self.device).float()
            both = torch.cat([exits, _shift(finals), _shift(exits), finals], -1)[sample.learned]
            moments.addmm_(both.T, both[:, :inputs])
            sums += sums.new_tensor([1, sample.scale]) * len(both)
        count, scale = total(sums)
        squares, targets = total(moments).div_(count).split(inputs)
        whiten_into(self.whitener, squares.cpu() if squares.is_mps else squares, float(count))
        self.scale.copy_(HEADROOM * scale / count)
        if self.is_new:
            self.fuse.copy_(targets @ self.whitener @ self.whitener.T).mul_(self.scale)

    def _begin_lora(self, samples: list[Sample], total: Callable[[Tensor], Tensor]) -> None:
        """A few directions dominate the twin's inputs, and would hide those that tell one token from another."""
        squares = {self.head.get_submodule(name): torch.zeros_like(w) for name, w in self.lora_whiteners.items()}

        def add(linear: nn.Module, inputs: tuple[Tensor]) -> None:
            rows = inputs[0].flatten(0, -2).float()
            squares[linear].addmm_(rows.T, rows)

        hooks, count = [linear.register_forward_pre_hook(add) for linear in squares], 0
        for sample in samples[:: 1 + sum(len(sample.tokens) for sample in samples) // WHITENING_TOKENS]:
            next(self.unrolled(collate([sample], self.device), 1))
            count += len(sample.tokens)
        for hook in hooks:
            hook.remove()
        tokens = float(total(torch.tensor(float(count))))
        for kept, square in zip(self.lora_whiteners.values(), map(total, squares.values()), strict=True):
            whitener = whiten(_precise(square / square.diag().mean().clamp(min=1e-20)), tokens)
            kept.copy_((whitener / whitener.diag().mean()).float())

    def unrolled(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        """The normed output at each learned position, as the 1st, 2nd, ... token of a draft."""
        exits, before = batch.states[self.state], batch.states[0]
        slots = torch.arange(exits.shape[1], device=self.device)
        arguments = self.parts.layer_arguments(exits, batch.positions, len(self.parts.layers) - 1)
        arguments[self.parts.cache_keyword] = _GrowingCache()
        self.attention_loss.seen.clear()

        def run_twin(fused: Tensor) -> Tensor:
            return self.head.twin(fused.float(), **arguments)

        for step in range(steps):
            mask = unrolled_mask(slots, step, self.parts.windows[-1])[None]
            arguments["attention_mask"] = additive_mask(mask, exits)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                before = unit(self.head(exits, _shift(before * batch.has_history), _shift(exits), run_twin).float())
            yield self.norm(before.flatten(0, 1)[batch.learned])

    def logits(self, normed: Tensor, lm_rows: Tensor) -> Tensor:
        return self.parts.shape_logits(F.linear(normed.to(self.dtype), lm_rows.to(self.dtype)).float())

    def loss(self, batch: Batch, lm_rows: Tensor, row_of: Tensor, recipe: Recipe, guidance: float) -> Tensor:
        """`row_of` gives each token's row of `lm_rows`, or -1. `guidance` weighs the lesson in copying."""
        columns = row_of[batch.top_tokens]
        target = batch.top_logits.masked_fill(columns < 0, -torch.inf).softmax(-1)
        final = self.norm(batch.states[0].flatten(0, 1)[batch.learned])
        total = final.new_zeros(())
        for step, normed in enumerate(self.unrolled(batch, recipe.unroll)):
            logits = self.logits(normed, lm_rows)
            surprise = -(target * logits.log_softmax(-1).gather(1, columns.clamp(min=0))).sum(-1).mean()
            drift = F.mse_loss(normed, final) / (final - final.mean(0)).square().mean().clamp(min=1e-3)
            total = total + DEPTH_DECAY**step * (surprise + recipe.state_weight * drift)

        def branch_surprise(branch: Tensor, tokens: Tensor) -> Tensor:
            """A branch moves the logits only as far as it is long beside the output of `fuse`."""
            share = branch.norm(dim=-1, keepdim=True) / (self.scale * branch.shape[-1] ** 0.5)
            return F.cross_entropy(self.logits(self.norm(branch) * share, lm_rows), row_of[tokens])

        if self.attention_loss.seen:
            total = total + self.attention_loss.saturation()
            if guidance:
                total = total + guidance * self.attention_loss.copying(batch.text, branch_surprise)
            self.attention_loss.seen.clear()
        return total


def unrolled_mask(positions: Tensor, step: int, window: int | None) -> Tensor:
    """A token `step` places into a draft sees true entries up to its root, then one entry of each later step."""
    behind = positions[:, None] - positions
    blocks = [behind >= step] + [behind == step - earlier for earlier in range(1, step + 1)]
    return torch.cat([block if window is None else block & (behind < window) for block in blocks], 1)


def _precise(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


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
