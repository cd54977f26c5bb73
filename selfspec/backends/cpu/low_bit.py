"""The model in 4 bits. It drafts over the model's own cache, and mostly agrees with it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfspec.backends.cpu.kernel.arena import Arena
from selfspec.backends.cpu.kernel.matrices import KernelMatrix, in_4_bits
from selfspec.backends.cpu.packing import packed_matrices, packing_obstacle
from selfspec.backends.cpu.readout import likeliest_in_kernel
from selfspec.backends.readout import COMMON, SPECIAL
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import in_use

DRAFT_BITS, MOST_BITS = 4.5, 17  # a weight: of the copy, and by default of the model and the copy together
MISS_MEMORY = 128  # tokens over which the share of unforeseen ones is averaged
LEAST_MISSES = 0.04  # that share in English
MISS_COST = 2.0  # the share of a draft step that must be saved to make up for each share of tokens missed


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

    def __init__(self, parts: ModelParts) -> None:
        self._tokens = torch.arange(parts.vocabulary_size, device="cpu")
        lm_head = vars(in_use(parts.lm_head)).get("matrix")
        weights = sum(matrix.shape.numel() for matrix in packed_matrices(parts.model))
        self.lm_head: KernelMatrix | None = lm_head.draft if lm_head else None
        self.lm_head_share = lm_head.shape.numel() / weights if lm_head else 0.0

    @contextmanager
    def in_use(self, vocabulary: "ShortVocabulary | None" = None) -> Iterator[None]:
        """Within it, the backend and the heads run the copy. Tokens outside `vocabulary` get the logit -inf."""
        panels = vocabulary.panels if vocabulary and vocabulary.pays else None
        if self.lm_head:
            self.lm_head.choose_panels(panels)
        try:
            with in_4_bits():
                yield
        finally:
            if self.lm_head:
                self.lm_head.choose_panels(None)

    def likeliest(self, logits: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
        """The `count` largest probabilities after each node, [nodes, count], and their tokens."""
        size = logits.shape[1]
        return likeliest_in_kernel(logits, self._tokens[:size], min(count, size), sharpness)


class ShortVocabulary:
    """The part of a large LM head that one call's drafts read: the common and the special tokens, and the text's own.

    It is used only while it foresees nearly every token, so a script whose tokens have high ids gets the whole head.
    """

    def __init__(self, model: LowBitModel) -> None:
        size = model.lm_head.shape[0] if model.lm_head else 1
        self._width: int = model.lm_head.panels.width if model.lm_head else 1
        self._count = -(-size // self._width)
        self._share = model.lm_head_share
        self._chosen = {
            *range(min(COMMON, size) // self._width),
            *range(max(size - SPECIAL, 0) // self._width, self._count),
        }
        self._followed = 0
        self._misses = 0.0
        self.panels = torch.empty(0, dtype=torch.long, device="cpu")
        self.pays = False

    def follow(self, tokens: list[int]) -> float:
        """Takes in the text's new tokens. Returns the share of the model's weights that a draft step then reads."""
        for token in tokens[self._followed :]:
            is_new = (panel := token // self._width) not in self._chosen
            self._misses += (is_new - self._misses) / MISS_MEMORY
            self._chosen.add(panel)
        self._followed, saved = len(tokens), self._share * (1 - len(self._chosen) / self._count)
        self.pays = saved > MISS_COST * max(self._misses, LEAST_MISSES)
        if self.pays and len(self.panels) != len(self._chosen):
            self.panels = torch.tensor(sorted(self._chosen), device="cpu")
        return 1 - saved * self.pays
