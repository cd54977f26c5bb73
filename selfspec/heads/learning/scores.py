"""A trained head is scored on held-out text. The planner reads the scores to know how far to trust it."""

import torch
from torch import Tensor

from selfspec.heads.base import HeadSpec
from selfspec.heads.learning.batches import Sample, collate
from selfspec.heads.learning.student import Student

RANKS = 8
CANDIDATES = 64  # of the head's tokens; the rest hold too little mass to move the figures
SHARPNESS = torch.logspace(-0.6, 0.6, 49)


@torch.no_grad()
def score_head(student: Student, samples: list[Sample], common: Tensor, lm_head: Tensor) -> HeadSpec:
    """Returns the head's spec with its scores filled in. `common` marks the draft vocabulary's fixed tokens."""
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
    """Estimates the rates of the first `slots` children from [positions, tokens] rows of p and q.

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
