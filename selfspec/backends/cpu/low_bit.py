"""The weights of the low-bit backend: a 4-bit copy of each matrix, and the part of the LM head that it reads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfspec.backends.cpu.kernel.matrices import KernelMatrix
from selfspec.backends.cpu.linears import lm_head_matrix
from selfspec.backends.cpu.packing import packed_matrices, packing_obstacle
from selfspec.backends.cpu.readout import likeliest_in_kernel
from selfspec.backends.cpu.rounding import GetTokenizer, Rounding
from selfspec.backends.readout import COMMON, SPECIAL
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts

DRAFT_BITS = 4.5  # of a weight of the copy
MOST_BITS = 17  # of a weight of the model and the copy together, by default
MISS_MEMORY = 128  # tokens over which the share of unforeseen ones is averaged
LEAST_MISSES = 0.04  # that share in English
MISS_COST = 2.0  # the share of a draft step that must be saved to make up for each share of tokens missed


def check_copies(model: PreTrainedModel) -> None:
    """Refuses `low_bit_draft=True` for a model that cannot have a 4-bit copy, and says why."""
    matrices = _kernel_matrices(model)
    cause = None if matrices else packing_obstacle(model)
    if cause:
        raise SelfSpecError(
            f"low_bit_draft=True needs the CPU kernel, which cannot run this model, as {cause}, "
            "or leave low_bit_draft out."
        )
    if not _would_gain(matrices):
        raise SelfSpecError(
            "low_bit_draft=True needs weights of 8 bits or more that are packed for the CPU kernel, "
            "and this model's are not. Leave it out."
        )


def make_copies(model: PreTrainedModel, wanted: bool | None, get_tokenizer: GetTokenizer | None) -> bool:
    """Gives each packed matrix its 4-bit copy, if that is wanted or costs next to no memory.

    A copy is made only once, so it outlasts a change of LoRA.
    """
    if wanted:
        check_copies(model)
    matrices = _kernel_matrices(model)
    if wanted is None:
        wanted = _would_gain(matrices) and _is_cheap(matrices)
    if not wanted:
        return False
    rounding = Rounding()
    copies = {matrix: rounding.copy(matrix) for matrix in matrices if not matrix.draft}
    rounding.finish(model, get_tokenizer if len(copies) == len(set(matrices)) else None)
    for matrix, copy in copies.items():
        matrix.draft = copy
    return True


def _kernel_matrices(model: PreTrainedModel) -> list[KernelMatrix]:
    return [matrix for matrix in packed_matrices(model) if isinstance(matrix, KernelMatrix)]


def _would_gain(matrices: list[KernelMatrix]) -> bool:
    return any(matrix.bits > 8 for matrix in matrices) and all(matrix.bits > DRAFT_BITS for matrix in matrices)


def _is_cheap(matrices: list[KernelMatrix]) -> bool:
    bits = sum((matrix.bits + DRAFT_BITS) * matrix.shape.numel() for matrix in matrices)
    return bits <= MOST_BITS * sum(matrix.shape.numel() for matrix in matrices)


class ShortVocabulary:
    """One call's drafts read only a part of a large LM head: the common and the special tokens, and the text's own.

    It is used only while it foresees nearly every token, so a script whose tokens have high ids gets the whole head.
    """

    def __init__(self, parts: ModelParts, weights: int) -> None:
        """`weights` is how many a step of the whole model reads."""
        self._tokens = torch.arange(parts.vocabulary_size, device="cpu")
        lm_head = lm_head_matrix(parts)
        self._copy = lm_head.draft if lm_head else None
        size = self._copy.shape[0] if self._copy else 1
        self._width: int = self._copy.panels.width if self._copy else 1
        self._count = -(-size // self._width)
        self._share = lm_head.shape.numel() / weights if lm_head else 0.0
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
            panel = token // self._width
            missed = 0.0 if panel in self._chosen else 1.0
            self._misses += (missed - self._misses) / MISS_MEMORY
            self._chosen.add(panel)
        self._followed = len(tokens)
        saved = self._share * (1 - len(self._chosen) / self._count)
        self.pays = saved > MISS_COST * max(self._misses, LEAST_MISSES)
        if not self.pays:
            return 1.0
        if len(self.panels) != len(self._chosen):
            self.panels = torch.tensor(sorted(self._chosen), device="cpu")
        return 1 - saved

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """Within it, the low-bit backend gives the logit -inf to the tokens that are left out."""
        if not (self._copy and self.pays):
            yield
            return
        self._copy.choose_panels(self.panels)
        try:
            yield
        finally:
            self._copy.choose_panels(None)

    def likeliest(self, logits: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
        """Returns the `count` largest probabilities after each node, [nodes, count], and their tokens."""
        size = logits.shape[1]
        return likeliest_in_kernel(logits, self._tokens[:size], min(count, size), sharpness)
