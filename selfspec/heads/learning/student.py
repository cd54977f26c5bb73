"""A head while it learns: its loss, its steps and its scores on held-out text. They are the same for every kind."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.heads.base import Head, HeadSpec, Tensors, Total
from selfspec.heads.learning.batches import Batch, Sample, collate
from selfspec.heads.learning.optimizer import Muon
from selfspec.heads.learning.recipe import Recipe
from selfspec.hf.weights import copy_norm

DEPTH_DECAY = 0.7  # a deeper draft token counts only if those before it were right
RANKS = 8
CANDIDATES = 64  # of the head's tokens; the rest hold too little mass to move the figures
SHARPNESS = torch.logspace(-0.6, 0.6, 49)


class Student:
    def __init__(self, head: Head, initial: Tensors | None) -> None:
        self.head = head
        self.parts = head.parts
        self.spec = head.spec
        self.is_new = initial is None
        if initial:
            head.check(initial)
        self.norm = head.model_norm = copy_norm(head.parts).float()
        learned = head.start_training(initial)
        self.weights = {name: matrix.weight for name, matrix in learned.items()}
        self.optimizer = Muon(list(learned.values()), head.training_dtype)
        self._other_weights = [weight.detach().clone() for weight in self.weights.values() if head.is_shipped]

    @torch.no_grad()
    def swap_with_start(self) -> None:
        """Takes a shipped head back to where this run began, or forward again."""
        for weight, other in zip(self.weights.values(), self._other_weights, strict=True):
            weight.data, other.data = other.data, weight.data

    @torch.no_grad()
    def begin(self, samples: list[Sample], total: Total) -> None:
        self.head.fit(samples, total, self.is_new)

    def unrolled(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        """The normed output at each learned position, as the 1st, 2nd, ... token of a draft."""
        if self.head.attention_loss:
            self.head.attention_loss.seen.clear()
        for output in self.head.unroll(batch, steps):
            yield self.head.normalize(output.flatten(0, 1)[batch.learned])

    def logits(self, normed: Tensor, lm_rows: Tensor) -> Tensor:
        dtype = self.head.training_dtype
        return self.parts.shape_logits(F.linear(normed.to(dtype), lm_rows.to(dtype)).float())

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
        if not ((attention := self.head.attention_loss) and attention.seen):
            return total

        def branch_surprise(branch: Tensor, tokens: Tensor) -> Tensor:
            """A branch moves the logits only as far as it is long beside the state that it adds to."""
            share = branch.norm(dim=-1, keepdim=True) / (attention.scale * branch.shape[-1] ** 0.5)
            return F.cross_entropy(self.logits(self.norm(branch) * share, lm_rows), row_of[tokens])

        total = total + attention.saturation()
        if guidance:
            total = total + guidance * attention.copying(batch.text, branch_surprise)
        attention.seen.clear()
        return total

    def step(self, gradients: list[Tensor], rate: float) -> None:
        self.optimizer.step(gradients, rate)

    def snapshot(self) -> Tensors:
        """The live tensors that every step changes."""
        momenta = {f"{name}.momentum": m for name, m in zip(self.weights, self.optimizer.momenta, strict=True)}
        return self.head.checkpoint_weights() | momenta


@torch.no_grad()
def score_head(student: Student, samples: list[Sample], common: Tensor, lm_head: Tensor) -> HeadSpec:
    """`common` marks the draft vocabulary's fixed tokens."""
    parts = []
    for sample in samples:
        batch = collate([sample], student.head.device)
        vocabulary = common.index_fill(0, batch.tokens, True).nonzero()[:, 0]
        (normed,) = student.unrolled(batch, 1)
        # As in generation, a rare token is on offer only once it has occurred.
        occurred = (batch.tokens[:, None] == vocabulary).cumsum(0)[batch.learned] > 0
        logits = student.logits(normed, lm_head[vocabulary])
        logits = logits.masked_fill(~(occurred | common[vocabulary]), -torch.inf)[batch.in_answer]
        top = logits.topk(min(CANDIDATES, len(vocabulary)))
        same = vocabulary[top.indices][..., None] == batch.top_tokens[batch.in_answer, None]
        target = (same * batch.top_logits[batch.in_answer].softmax(-1)[:, None]).sum(-1)
        parts.append((top.values.cpu(), same[..., 0].cpu(), target.cpu()))
    logits, is_right, target = (torch.cat(part) for part in zip(*parts, strict=True))
    if not len(logits):
        return student.spec
    logits = logits.clamp(min=-1e4)
    is_right &= logits > -1e4
    drafts = (SHARPNESS[:, None, None] * logits).softmax(-1)
    sharpness = SHARPNESS[(drafts - is_right.float()).square().sum((1, 2)).argmin()]
    overlap = torch.minimum(drafts, target).sum((1, 2)).argmax()
    rates = is_right.float().mean(0)[:RANKS].tolist()
    sampled = measure_rates(target, drafts[overlap], RANKS, torch.Generator().manual_seed(0))
    figures = {
        "agreement": round(rates[0], 4),
        "sharpness": round(float(sharpness), 3),
        "sampling_sharpness": round(float(SHARPNESS[overlap]), 3),
        "greedy_rates": [round(rate, 4) for rate in rates],
        "sampled_rates": [round(min(rate, 1.0), 4) for rate in sampled],
    }
    return HeadSpec.model_validate(student.spec.model_dump() | figures)


def measure_rates(targets: Tensor, drafts: Tensor, slots: int, generator: torch.Generator) -> list[float]:
    """Estimate the rates of the first `slots` children from [positions, tokens] rows of p and q.

    Rows of p may sum to under 1, where the rest lies on tokens that q never drafts. Draws after q is used up count
    as misses, since they are uniform over a whole vocabulary.
    """
    owed = targets.to(generator.device, torch.float32)
    q = drafts.to(generator.device, torch.float32)
    reached = owed.new_ones(len(owed), 1)
    tiny = torch.finfo(q.dtype).tiny
    rates = []
    for _ in range(slots):
        # The probability of acceptance is summed exactly. Only the token that was rejected is sampled.
        offered = reached * q
        taken = torch.minimum(owed, offered)
        accepted = taken.sum(1, keepdim=True)
        rates.append(accepted.mean().item())
        owed = owed - taken
        reached = (reached - accepted).clamp_(min=0)
        noise = torch.empty_like(q).exponential_(generator=generator).clamp_(min=tiny)
        q = q.scatter(1, ((offered - taken) / noise).argmax(1, keepdim=True), 0.0)
        q /= q.sum(1, keepdim=True).clamp_(min=tiny)
    return rates
