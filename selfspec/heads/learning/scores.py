"""A trained head is scored on held-out text. The planner reads the scores to know how far to trust it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.heads.base import HeadSpec
from selfspec.heads.copying import COPY_ODDS, LONGEST_MATCH, NOTHING, look_back, mix
from selfspec.heads.learning.batches import Sample, collate
from selfspec.heads.learning.student import Student

RANKS = 8
CANDIDATES = 64  # of the head's tokens; the rest hold too little mass to move the figures
SHARPNESS = torch.logspace(-0.6, 0.6, 49)
COPY_WEIGHTS = torch.logspace(-1.2, 0.3, 11)
SCORES = {"agreement", "copy_weight", "sharpness", "sampling_sharpness", "greedy_rates", "sampled_rates"}  # of a spec


class Guesses(NamedTuple):
    """Each has a row for every token of an answer."""

    logits: Tensor  # the head's best
    tokens: Tensor  # that these stand for
    target: Tensor  # the model's probabilities for those
    right: Tensor  # the model's own token
    copied: Tensor  # the one that n-gram lookup offers
    matches: Tensor  # the length of its match


@torch.no_grad()
def score_head(student: Student, samples: list[Sample], common: Tensor, lm_head: Tensor) -> HeadSpec:
    """Returns the head's spec with its scores filled in. `common` marks the draft vocabulary's fixed tokens."""
    return scored(student.spec, [_look_at(student, sample, common, lm_head) for sample in samples])


def scored(spec: HeadSpec, parts: list[Guesses]) -> HeadSpec:
    logits, tokens, target, right, copied, matches = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    if not len(logits):
        return spec
    logits = logits.clamp(min=-1e4)
    tokens = tokens.where(logits > -1e4, NOTHING)
    drafts = (SHARPNESS[:, None, None] * logits).softmax(-1)

    def mixed(weight: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        probs, offered = mix(probs[..., :RANKS], tokens[:, :RANKS], copied, weight * torch.tensor(COPY_ODDS)[matches])
        return probs, (offered == right[:, None]).float()

    errors = torch.stack([torch.sub(*mixed(weight, drafts)).square().sum((1, 2)) for weight in COPY_WEIGHTS])
    weight, sharpness = divmod(int(errors.argmin()), len(SHARPNESS))
    probs, is_right = mixed(COPY_WEIGHTS[weight], drafts[sharpness])
    rates = is_right.gather(1, probs.argsort(descending=True)).mean(0).tolist()
    overlap = torch.minimum(drafts, target).sum((1, 2)).argmax()
    sampled = measure_rates(target, drafts[overlap], RANKS, torch.Generator().manual_seed(0))
    figures = {
        "agreement": round(float((tokens[:, 0] == right).float().mean()), 4),
        "copy_weight": round(float(COPY_WEIGHTS[weight]), 3),
        "sharpness": round(float(SHARPNESS[sharpness]), 3),
        "sampling_sharpness": round(float(SHARPNESS[overlap]), 3),
        "greedy_rates": [round(rate, 4) for rate in rates],
        "sampled_rates": [round(min(rate, 1.0), 4) for rate in sampled],
    }
    return HeadSpec.model_validate(spec.model_dump() | figures)


def _look_at(student: Student, sample: Sample, common: Tensor, lm_head: Tensor) -> Guesses:
    batch = collate([sample], student.head.device)
    places = batch.learned[batch.in_answer]
    vocabulary = student.can_draft(common.index_fill(0, batch.tokens, True)).nonzero()[:, 0]
    ((normed, _),) = student.guesses(batch, 1)
    # As in generation, a rare token is on offer only once it has occurred.
    occurred = (batch.tokens[:, None] == vocabulary).cumsum(0)[places] > 0
    logits = student.logits(normed[batch.in_answer], lm_head[vocabulary])
    top = logits.masked_fill(~(occurred | common[vocabulary]), -torch.inf).topk(min(CANDIDATES, len(vocabulary)))
    tokens = vocabulary[top.indices]
    teacher_tokens = batch.top_tokens[batch.in_answer]
    same = tokens[..., None] == teacher_tokens[:, None]
    target = (same * batch.top_logits[batch.in_answer].softmax(-1)[:, None]).sum(-1)
    return Guesses(top.values, tokens, target, teacher_tokens[:, 0], *copies(batch.text, places))


def copies(text: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what n-gram lookup offers after these places of a text, [1, length], and the lengths of its matches."""
    ends = F.pad(text, (LONGEST_MATCH - 1, 0), value=NOTHING).unfold(1, LONGEST_MATCH, 1)[:, places]
    copied, matches = look_back(text, ends, places[None] + 1)
    return copied[0], matches[0]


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
