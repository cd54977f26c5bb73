"""The rows of the LM head that turn a draft's state into logits."""

import torch.nn.functional as F
from torch import Tensor

COMMON = 32768  # tokenizers give so many of their lowest ids to common tokens
SPECIAL = 1024  # and so many of their highest to special ones


class Readout:
    """It keeps the rows as a plain tensor, on any device. A backend's subclass may keep them in a faster layout."""

    can_narrow = False  # whether `narrow` saves any work

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def __call__(self, normed: Tensor) -> Tensor:
        return F.linear(normed, self._weights)

    def set_rows(self, slots: Tensor, rows: Tensor) -> None:
        self._weights[slots] = rows.to(self._weights.dtype)

    def storage_from(self, slot: int) -> list[Tensor]:
        """Returns views of all that it holds of the rows from this one on, and perhaps of a few before."""
        return [self._weights[slot:]]

    def narrow(self, slots: Tensor | None) -> None:
        """Says that only the logits of these sorted slots matter from now on. None stands for all of them."""

    def likeliest(self, logits: Tensor, ids: Tensor, count: int, sharpness: float) -> tuple[Tensor, Tensor]:
        """Returns the `count` largest probabilities after each node, and their tokens. `ids` has each slot's token."""
        probs, slots = (logits * sharpness).softmax(-1).topk(count)
        return probs, ids[slots]
