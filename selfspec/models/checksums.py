"""Tells whether loading a fine-tune rewrote its base's weights, as PiSSA, KaSA or a saved embedding does."""

import torch
from torch import Tensor, nn


class Checksums:
    """Of the parameters that the model has now. Layers that peft adds later do not count."""

    def __init__(self, model: nn.Module) -> None:
        owned = ((part, *named) for part in model.modules() for named in part.named_parameters(recurse=False))
        self._places = [(part, name) for part, name, weight in owned if weight.numel()]  # packed experts' are empty
        self._sums = self._read()

    def have_changed(self) -> bool:
        return self._read() != self._sums

    def _read(self) -> list[int]:
        return [_checksum(getattr(part, name)) for part, name in self._places]


def _checksum(tensor: Tensor | None) -> int:
    if tensor is None or tensor.is_meta:
        return 0
    content = tensor.data.flatten().view(torch.uint8)
    is_aligned = len(content) % 8 == content.storage_offset() % 8 == 0
    return int((content.view(torch.int64) if is_aligned else content).sum())
