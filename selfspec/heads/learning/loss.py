"""The distillation loss teaches a head to guess what the model will say.

The teacher is the frozen model, and a `Batch` holds what it computed on its own text. The student is the head. In an
exit head, the loss trains the matrix `fuse`, and LoRA on the borrowed attention's queries and on the draft layer.
For the n-th token of a draft, counted from 0:

    DEPTH_DECAY ** n * (cross-entropy to the teacher's distribution + state_weight * distance to its last state)

A published head has never learned to give the model's state, so it is spared the distance.
Two smaller terms, from `attention_loss.py`, keep a draft layer's own attention useful.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.heads.learning.attention_loss import AttentionLoss
from selfspec.heads.learning.batches import Batch
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.learning.student import Student

DEPTH_DECAY = 0.7  # a deeper draft token counts only if those before it were right


def distillation_loss(
    student: Student, batch: Batch, lm_rows: Tensor, row_of: Tensor, recipe: Recipe, guidance: float
) -> Tensor:
    """Returns the loss of one batch, over the first `recipe.unroll` tokens of a draft.

    The student chooses only among the tokens of `lm_rows`, which are some rows of the model's LM head. `row_of` gives
    each token's row there, or -1. `guidance` weighs the lesson in copying.
    """
    teacher_rows = row_of[batch.top_tokens]  # [positions, the teacher's likeliest tokens]
    teacher_probs = batch.top_logits.masked_fill(teacher_rows < 0, -torch.inf).softmax(-1)
    teacher_probs = teacher_probs.nan_to_num(0)  # a published head's vocabulary may have none of them
    teacher_states = student.norm(batch.at_learned(batch.states[0]))  # [positions, width]

    loss = teacher_states.new_zeros(())
    for depth, (states, places) in enumerate(student.guesses(batch, recipe.unroll)):
        log_probs = student.logits(states, lm_rows).log_softmax(-1)
        log_probs = log_probs.gather(1, teacher_rows[places].clamp(min=0))
        cross_entropy = -(teacher_probs[places] * log_probs).sum(-1).mean()
        distance = 0 if student.head.is_published else _relative_error(states, teacher_states)
        loss = loss + DEPTH_DECAY**depth * (cross_entropy + recipe.state_weight * distance)

    attention = student.head.attention_loss
    if attention and attention.seen:
        loss = loss + attention.saturation()
        if guidance:
            loss = loss + guidance * _copying_loss(student, attention, batch, lm_rows, row_of)
        attention.seen.clear()
    return loss


def _relative_error(states: Tensor, targets: Tensor) -> Tensor:
    """Returns the squared error as a share of the targets' variance, so that one weight suits every model."""
    variance = (targets - targets.mean(0)).square().mean()
    return F.mse_loss(states, targets) / variance.clamp(min=1e-3)


def _copying_loss(student: Student, attention: AttentionLoss, batch: Batch, lm_rows: Tensor, row_of: Tensor) -> Tensor:
    def surprise(branch: Tensor, tokens: Tensor) -> Tensor:
        """A branch moves the logits only as far as it is long beside the state that it adds to."""
        share = branch.norm(dim=-1, keepdim=True) / (attention.scale * branch.shape[-1] ** 0.5)
        logits = student.logits(student.norm(branch) * share, lm_rows)
        return F.cross_entropy(logits, row_of[tokens])

    return attention.copying(batch.text, surprise)
