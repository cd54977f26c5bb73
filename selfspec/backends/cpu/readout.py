"""Keeps a draft's rows of the LM head in the kernel, where the model's own weights are."""

import math

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.arena import Arena
from selfspec.backends.cpu.kernel.interface import pointer
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.matrices import KernelMatrix, pack
from selfspec.backends.cpu.linears import lm_head_matrix
from selfspec.backends.cpu.packing import draft_bits, is_packed
from selfspec.backends.readout import Readout
from selfspec.hf.parts import ModelParts


class KernelReadout(Readout):
    can_narrow = True

    def __init__(self, matrix: KernelMatrix) -> None:
        self.matrix = matrix

    def __call__(self, normed: Tensor) -> Tensor:
        return self.matrix(normed)

    def set_rows(self, slots: Tensor, rows: Tensor) -> None:
        self.matrix.set_rows(slots, rows)

    def storage_from(self, slot: int) -> list[Tensor]:
        return self.matrix.storage_from(slot)

    def narrow(self, slots: Tensor | None) -> None:
        panels = None if slots is None else (slots // self.matrix.panels.width).unique_consecutive()
        self.matrix.choose_panels(panels)

    def likeliest(self, logits: Tensor, ids: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
        return likeliest_in_kernel(logits, ids, count, sharpness)


def packed_readout(parts: ModelParts, weights: Tensor, bits: int = 8) -> Readout | None:
    """Packs these rows in few bits, which can change only a draft. It returns None unless the kernel has the model."""
    bits = draft_bits(weights.numel(), bits)
    matrix = pack(weights.bfloat16(), None, Arena(), bits) if is_packed(parts.model) else None
    return KernelReadout(matrix) if isinstance(matrix, KernelMatrix) else None


def shared_readout(parts: ModelParts) -> Readout | None:
    """Reads the memory of the model's whole LM head, if that is packed. Narrowing it leaves the model alone."""
    matrix = lm_head_matrix(parts)
    return KernelReadout(KernelMatrix(matrix.panels)) if matrix else None


def likeliest_in_kernel(logits: Tensor, ids: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
    """Takes a softmax and a top-k in one call. `ids` has the token of each column."""
    *nodes, size = logits.shape
    probs = logits.new_empty(*nodes, count)
    tokens = ids.new_empty(*nodes, count)
    outputs = pointer(probs, probs.shape), pointer(tokens, probs.shape, torch.long)
    inputs = pointer(logits, logits.shape), pointer(ids, (size,), torch.long)
    load_library().likeliest(*outputs, *inputs, math.prod(nodes), size, count, sharpness)
    return probs, tokens
