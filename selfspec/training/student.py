"""A head while it learns. Each kind brings its own start and its unrolled forward pass; the loss is the same."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.adapter.config import Exit
from selfspec.models.parts import ModelParts
from selfspec.models.weights import copy_norm, head_like
from selfspec.system.machine import has_fast_bfloat16
from selfspec.training.attention_loss import AttentionLoss
from selfspec.training.batches import Batch, collate
from selfspec.training.optimizer import Muon, whiten
from selfspec.training.recipe import Recipe
from selfspec.training.teacher import Sample

WHITENING_TOKENS = 8192
DEPTH_DECAY = 0.7  # a deeper draft token counts only if those before it were right

Total = Callable[[Tensor], Tensor]  # sums over the processes


class Student(ABC):
    weights: dict[str, Tensor]  # that it learns
    optimizer: Muon
    attention_loss: AttentionLoss
    scale: Tensor  # the usual size of the state that attention adds to

    def __init__(self, parts: ModelParts, exit: Exit, state: int, initial: dict[str, Tensor] | None) -> None:
        """`state` is where the head's own states start among a sample's."""
        self.parts, self.exit, self.state = parts, exit, state
        self.is_new = initial is None
        self.device = head_like(parts).device
        self.dtype = torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        self.norm = copy_norm(parts).float()
        self.head = exit.new_head(parts)
        if initial:
            self.head.check(exit.rank, initial)

    @abstractmethod
    def begin(self, samples: list[Sample], total: Total) -> None:
        """Fits the head to the first texts."""

    @abstractmethod
    def unrolled(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        """The normed output at each learned position, as the 1st, 2nd, ... token of a draft."""

    @abstractmethod
    def constants(self) -> dict[str, Tensor]:
        """The live tensors that `begin` sets for the whole run."""

    @abstractmethod
    def trained_tensors(self) -> dict[str, Tensor]:
        """As an adapter stores them."""

    def step(self, gradients: list[Tensor], rate: float) -> None:
        self.optimizer.step(gradients, rate)

    def snapshot(self) -> dict[str, Tensor]:
        """The live tensors that every step changes."""
        momenta = {f"{name}.momentum": m for name, m in zip(self.weights, self.optimizer.momenta, strict=True)}
        return self.weights | momenta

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

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def fit_whiteners(self, whiteners: dict[str, Tensor], samples: list[Sample], total: Total) -> None:
        """A few directions dominate a linear layer's inputs, and would hide those that tell one token from another."""
        squares = {self.head.get_submodule(name): torch.zeros_like(w) for name, w in whiteners.items()}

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
        for kept, square in zip(whiteners.values(), map(total, squares.values()), strict=True):
            whitener = whiten(precise(square / square.diag().mean().clamp(min=1e-20)), tokens)
            kept.copy_((whitener / whitener.diag().mean()).float())


def unrolled_mask(positions: Tensor, step: int, window: int | None) -> Tensor:
    """A token `step` places into a draft sees true entries up to its root, then one entry of each later step."""
    behind = positions[:, None] - positions
    blocks = [behind >= step] + [behind == step - earlier for earlier in range(1, step + 1)]
    return torch.cat([block if window is None else block & (behind < window) for block in blocks], 1)


def precise(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def shift(states: Tensor) -> Tensor:
    """Each position gets the state of the one before it."""
    return F.pad(states[..., :-1, :], (0, 0, 1, 0))
