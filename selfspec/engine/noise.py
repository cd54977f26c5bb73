"""The randomness of sampling, drawn ahead so that the drafter can read it.

`torch.multinomial` takes argmax(p / noise), with one exponential vector a token. Drawing the same vectors in the
same order gives stock's sample from the same seed, whatever was drafted.
"""

from collections import deque
from functools import cache, partial

import torch
from torch import Tensor


class Noise:
    def __init__(self, rows: int, vocabulary: int, device: torch.device, model_device: torch.device) -> None:
        self.vocabulary, self.device, self.model_device = vocabulary, device, model_device
        self._get_state, self._set_state = torch.get_rng_state, torch.set_rng_state
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            self._get_state = partial(backend.get_rng_state, device)
            self._set_state = partial(backend.set_rng_state, device=device)
        self._ahead: list[deque[tuple[Tensor, Tensor]]] = [deque() for _ in range(rows)]
        self.skipped = 0  # vectors that `peek` looks past; a drafter's copy counts its guesses here

    def peek(self, rows: list[int], count: int) -> Tensor:
        """The next vectors of each row, [rows, count, vocabulary], on the model's device."""
        vectors = []
        for row in rows:
            self._fill(row, self.skipped + count)
            vectors += [self._ahead[row][self.skipped + step][1] for step in range(count)]
        return torch.cat(vectors).view(len(rows), count, -1).to(self.model_device)

    def pop(self, row: int) -> Tensor:
        self._fill(row, 1)
        return self._ahead[row].popleft()[1]

    def give_back(self) -> None:
        """Leaves torch's generator where stock would have. A batch has no such place: its rows draw in turns."""
        if len(self._ahead) == 1 and self._ahead[0]:
            self._set_state(self._ahead[0][0][0])

    def _fill(self, row: int, count: int) -> None:
        while len(self._ahead[row]) < count:
            before = self._get_state()
            self._ahead[row].append((before, exponential(self.vocabulary, self.device)))


def exponential(size: int, device: torch.device) -> Tensor:
    """What `exponential_` draws. On a CPU that takes one logarithm at a time, a tenth of a small model's step."""
    if device.type == "cpu" and _uniform_gives_the_same():
        return _from_uniform(size)
    return torch.empty(size, dtype=torch.float32, device=device).exponential_()


def _from_uniform(size: int, generator: torch.Generator | None = None) -> Tensor:
    return torch.rand(size, dtype=torch.float64, generator=generator, device="cpu").neg_().log1p_().neg_().float()


@cache
def _uniform_gives_the_same() -> bool:
    """How torch draws is no part of its interface, so compare the numbers and the generator's state."""
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    expected = torch.empty(4099, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    return torch.equal(_from_uniform(4099, ours), expected) and torch.equal(ours.get_state(), theirs.get_state())
