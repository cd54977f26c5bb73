"""Scores a head on held-out answers, and calibrates it for drafting."""

import torch
from torch import Tensor

from selfspec.adapter.config import Exit
from selfspec.planning.sequoia import measure_rates
from selfspec.training.batches import collate
from selfspec.training.student import Student
from selfspec.training.teacher import Sample

RANKS = 8
CANDIDATES = 64  # of the head's tokens; the rest hold too little mass to move the figures
SHARPNESS = torch.logspace(-0.6, 0.6, 49)


@torch.no_grad()
def score_head(student: Student, samples: list[Sample], common: Tensor, lm_head: Tensor) -> Exit:
    """`common` marks the draft vocabulary's fixed tokens."""
    parts = []
    for sample in samples:
        batch = collate([sample], student.device)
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
        return student.exit
    logits = logits.clamp(min=-1e4)
    is_right &= logits > -1e4
    drafts = (SHARPNESS[:, None, None] * logits).softmax(-1)
    sharpness = SHARPNESS[(drafts - is_right.float()).square().sum((1, 2)).argmin()]
    overlap = torch.minimum(drafts, target).sum((1, 2)).argmax()
    rates = is_right.float().mean(0)[:RANKS].tolist()
    sampled = measure_rates(target, drafts[overlap], RANKS, torch.Generator().manual_seed(0))
    return Exit(
        kind=student.exit.kind,
        layer=student.exit.layer,
        rank=student.exit.rank,
        design=student.exit.design,
        agreement=round(rates[0], 4),
        sharpness=round(float(sharpness), 3),
        sampling_sharpness=round(float(SHARPNESS[overlap]), 3),
        greedy_rates=[round(rate, 4) for rate in rates],
        sampled_rates=[round(min(rate, 1.0), 4) for rate in sampled],
    )
