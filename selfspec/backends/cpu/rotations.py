"""The cosines and sines of rotary attention, from the model's own module, so that rope scaling comes for free."""

import torch
from torch import Tensor

from selfspec.backends.traced import NotUnderstood
from selfspec.hf.parts import ModelParts


class Rotations:
    """They lie in one table, [position, size]. Each kind of layer has its own columns: cosines, then sines."""

    def __init__(self, parts: ModelParts) -> None:
        self.parts = parts
        self._layers = {kind.name: index for index, kind in enumerate(parts.kinds)}
        self._layers |= {parts.kind(index).name: index for index in parts.keyed}
        self._table = torch.empty(0, dtype=torch.float32, device="cpu")
        self._frequencies = [torch.empty(0)]
        self._sizes = {name: [part.shape[1] for part in pair] for name, pair in self._pairs(1).items()}
        self.size = sum(map(sum, self._sizes.values()))

    def split(self, row: Tensor) -> dict[str | None, tuple[Tensor, ...]]:
        """Cuts a row of the table into what each kind of layer takes."""
        pairs = zip(self._sizes.items(), row.split(list(map(sum, self._sizes.values())), -1), strict=True)
        return {name: pair.split(sizes, -1) for (name, sizes), pair in pairs}

    def follow_model(self) -> None:
        """The user may have scaled the frequencies in place."""
        now = list(self.parts.rotary.buffers()) if self.size else []
        if len(now) != len(self._frequencies) or not all(map(torch.equal, now, self._frequencies)):
            self._pairs(1)  # a rope that changes with the length may have been left at a long text's frequencies
            self._table = self._table[:0]
            self._frequencies = [part.clone() for part in self.parts.rotary.buffers()] if now else []

    def up_to(self, positions: int) -> Tensor:
        if self.size and len(self._table) < positions:
            self._table = torch.cat([part for pair in self._pairs(2 * positions).values() for part in pair], 1)
        return self._table

    def _pairs(self, count: int) -> dict[str | None, list[Tensor]]:
        positions = self.parts.clamp(torch.arange(count, device="cpu")[None])
        pairs = {}
        for name, index in self._layers.items():
            pair = self.parts.rotations(self._table, positions, index)
            if pair is None:
                continue
            if not isinstance(pair, tuple) or any(part.shape[:-1] != (1, count) for part in pair):
                raise NotUnderstood("gives other things than cosines and sines", self.parts.rotary)
            pairs[name] = [part[0] for part in pair]
        return pairs
