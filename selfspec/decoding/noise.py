"""The randomness of sampling, drawn ahead so that the drafter can read it.

`torch.multinomial` takes argmax(p / noise), with one exponential vector a token. Drawing the same vectors in the
same order gives stock's sample from the same seed, whatever was drafted.
"""

from collections import deque

import torch
from torch import Tensor


class Noise:
    def __init__(self, rows: int, vocabulary: int, device: torch.device, model_device: torch.device) -> None:
        self.vocabulary, self.device, self.model_device = vocabulary, device, model_device
        self._generator = (
            torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        )
        self._ahead: list[deque[tuple[Tensor, Tensor]]] = [deque() for _ in range(rows)]

    def peek(self, rows: list[int], count: int) -> Tensor:
        """The next vectors of each row, [rows, count, vocabulary], on the model's device."""
        vectors = []
        for row in rows:
            self._fill(row, count)
            vectors += [self._ahead[row][step][1] for step in range(count)]
        return torch.stack(vectors).unflatten(0, (len(rows), count)).to(self.model_device)

    def pop(self, row: int) -> Tensor:
        self._fill(row, 1)
        return self._ahead[row].popleft()[1]

    def give_back(self) -> None:
        """Leaves torch's generator where stock would have. A batch has no such place: its rows draw in turns."""
        if len(self._ahead) == 1 and self._ahead[0]:
            self._generator.set_state(self._ahead[0][0][0])

    def _fill(self, row: int, count: int) -> None:
        while len(self._ahead[row]) < count:
            before = self._generator.get_state()
            self._ahead[row].append((before, torch.empty(self.vocabulary, device=self.device).exponential_()))
