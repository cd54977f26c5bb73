"""The model in 4 bits. It drafts over the model's own cache, and mostly agrees with it."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfspec.engine.vocabulary import likeliest_in_kernel
from selfspec.errors import SelfSpecError
from selfspec.kernel.arena import Arena
from selfspec.kernel.matrices import KernelMatrix, in_4_bits
from selfspec.models.packing import packed_matrices, packing_obstacle

DRAFT_BITS, MOST_BITS = 4.5, 17  # a weight: of the copy, and by default of the model and the copy together


def make_copies(model: PreTrainedModel, wanted: bool | None) -> bool:
    """Gives each packed matrix its 4-bit copy, if that is wanted or costs next to no memory."""
    matrices = [matrix for matrix in packed_matrices(model) if isinstance(matrix, KernelMatrix)]
    weights = sum(matrix.shape.numel() for matrix in matrices)
    has_use = any(matrix.bits > 8 for matrix in matrices) and all(matrix.bits > DRAFT_BITS for matrix in matrices)
    if wanted and not matrices and (cause := packing_obstacle(model)):
        raise SelfSpecError(
            f"low_bit_draft=True needs the CPU kernel, which cannot run this model, as {cause}, "
            "or leave low_bit_draft out."
        )
    if wanted and not has_use:
        raise SelfSpecError(
            "low_bit_draft=True needs weights of 8 bits or more that are packed for the CPU kernel, "
            "and this model's are not. Leave it out."
        )
    is_cheap = sum((matrix.bits + DRAFT_BITS) * matrix.shape.numel() for matrix in matrices) <= MOST_BITS * weights
    if not (has_use and (is_cheap if wanted is None else wanted)):
        return False
    arena = Arena()
    for matrix in matrices:
        matrix.make_draft(arena)
    return True


class LowBitModel:
    """A rougher and faster copy of the model, over the same cache."""

    def __init__(self, vocabulary_size: int) -> None:
        self._tokens = torch.arange(vocabulary_size, device="cpu")

    def in_use(self) -> AbstractContextManager[None]:
        """Within it, the backend and the heads run the copy."""
        return in_4_bits()

    def likeliest(self, logits: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
        """The `count` largest probabilities after each node, [nodes, count], and their tokens."""
        size = logits.shape[1]
        return likeliest_in_kernel(logits, self._tokens[:size], min(count, size), sharpness)
