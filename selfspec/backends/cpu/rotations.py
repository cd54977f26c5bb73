"""The cosines and sines of rotary attention, from the model's own module, so that rope scaling comes for free."""

import torch
from torch import Tensor

from selfspec.models.parts import ModelParts


class Rotations:
    """One table, [position, size]. Each kind of layer has its own columns: cosines, then sines."""

    def __init__(self, parts: ModelParts) -> None:
        self.parts, self._layers = parts, list({kind.name: index for index, kind in enumerate(parts.kinds)}.items())
        self._table, self._frequencies = torch.empty(0, dtype=torch.float32), [torch.empty(0)]
        sizes = [block.shape[1] for block in self._blocks(1)]
        self.size = sum(sizes)
        self._columns = {name: (sum(sizes[:n]), sizes[n]) for n, (name, _) in enumerate(self._layers)}

    def columns(self, index: int) -> tuple[int, int]:
        """Where those of a cache layer start, and how many they are."""
        return self._columns[self.parts.kind(index).name]

    def follow_model(self) -> None:
        """The user may have scaled the frequencies in place."""
        now = list(self.parts.rotary.buffers())
        if len(now) != len(self._frequencies) or not all(map(torch.equal, now, self._frequencies)):
            self._blocks(1)  # a rope that changes with the length may have been left at a long text's frequencies
            self._table, self._frequencies = self._table[:0], [part.clone() for part in self.parts.rotary.buffers()]

    def up_to(self, positions: int) -> Tensor:
        if len(self._table) < positions:
            self._table = torch.cat(self._blocks(2 * positions), 1)
        return self._table

    def _blocks(self, count: int) -> list[Tensor]:
        positions = torch.arange(count, device="cpu")[None]
        pairs = (self.parts.layer_arguments(self._table, positions, n)["position_embeddings"] for _, n in self._layers)
        return [torch.cat([part[0].chunk(2, 1)[0] for part in pair], 1) for pair in pairs]
