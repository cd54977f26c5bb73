"""A student is a head while it learns, with its optimiser. It is the same for every kind of head."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.backends.cpu.training import round_experts
from selfspec.heads.base import Guess, Head, Tensors, Total
from selfspec.heads.learning.batches import Batch, Sample
from selfspec.heads.learning.optimizer import Muon
from selfspec.hf.weights import copy_norm


class Student:
    def __init__(self, head: Head, initial: Tensors | None) -> None:
        self.head = head
        self.parts = head.parts
        self.spec = head.spec
        self.is_new = initial is None
        if initial:
            initial = head.completed(initial)
            head.check(initial)
        self.norm = copy_norm(head.parts).float()
        head.model_norm = self.norm
        learned = head.start_training(initial)
        round_experts(head.module)
        self.weights = {name: matrix.weight for name, matrix in learned.items()}
        self.optimizer = Muon(list(learned.values()), head.training_dtype, head.regimen.momentum)
        kept = self.weights.values() if head.is_pretrained else ()
        self._other_weights = [weight.detach().clone() for weight in kept]

    @torch.no_grad()
    def swap_with_start(self) -> None:
        """Takes a pretrained head back to where this run began, or forward again."""
        for weight, other in zip(self.weights.values(), self._other_weights, strict=True):
            weight.data, other.data = other.data, weight.data

    @torch.no_grad()
    def begin(self, samples: list[Sample], total: Total) -> None:
        self.head.fit(samples, total, self.is_new)

    def guesses(self, batch: Batch, steps: int) -> Iterator[Guess]:
        """Yields its guesses as the 1st, 2nd, ... token of a draft."""
        if self.head.attention_loss:
            self.head.attention_loss.seen.clear()
        return self.head.guesses(batch, steps)

    def can_draft(self, marks: Tensor) -> Tensor:
        """Takes a mask over the model's vocabulary, and clears the tokens that the head's own LM head lacks."""
        if self.head.lm_rows is None:
            return marks
        return marks & torch.zeros_like(marks).index_fill_(0, self.head.lm_rows[0].to(marks.device), True)

    def logits(self, normed: Tensor, lm_rows: Tensor) -> Tensor:
        dtype = self.head.training_dtype
        logits = F.linear(normed.to(dtype), lm_rows.to(dtype)).float()
        return logits if self.head.lm_rows else self.parts.shape_logits(logits)

    def step(self, gradients: list[Tensor], rate: float) -> None:
        self.optimizer.step(gradients, rate)

    def snapshot(self) -> Tensors:
        """Returns the live tensors that every step changes."""
        momenta = {f"{name}.momentum": m for name, m in zip(self.weights, self.optimizer.momenta, strict=True)}
        return self.head.checkpoint_weights() | momenta
