"""Groups samples into padded batches for the head."""

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from selfspec.training.teacher import Sample

PADDING = -1


@dataclass(frozen=True)
class Batch:
    states: Tensor  # [1 + exits, rows, length, width]
    sizes: Tensor  # [1 + exits, rows, length]
    learned: Tensor  # indices into rows * length
    in_answer: Tensor  # for each learned position
    has_history: Tensor  # [rows, 1, 1]: false drops the head's second input
    text: Tensor  # [rows, length], filled up with PADDING
    positions: Tensor  # [rows, length]
    top_tokens: Tensor
    top_logits: Tensor

    @property
    def tokens(self) -> Tensor:
        return self.text[self.text != PADDING]

    def stretched(self, longest: int, rng: random.Random) -> "Batch":
        """Each row skips some positions at one place, so that short texts teach attention over long distances."""
        rows, length = self.text.shape
        skips = [(rng.randrange(length), int(rng.random() ** 2 * max(0, longest - length))) for _ in range(rows)]
        places, sizes = self.positions.new_tensor(skips).split(1, dim=1)
        return replace(self, positions=self.positions + sizes * (self.positions >= places))


def collate(samples: list[Sample], device: torch.device, has_history: list[bool] | None = None) -> Batch:
    states = pad_sequence([sample.states.transpose(0, 1) for sample in samples], batch_first=True)
    length = states.shape[1]

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts).to(device)

    return Batch(
        states=states.to(device).permute(2, 0, 1, 3).float(),
        sizes=pad_sequence([sample.sizes.T for sample in samples], batch_first=True).to(device).permute(2, 0, 1),
        learned=joined([sample.learned + row * length for row, sample in enumerate(samples)]),
        in_answer=joined([sample.learned >= sample.prompt_length - 1 for sample in samples]),
        has_history=torch.tensor(has_history or [True] * len(samples), device=device)[:, None, None],
        text=pad_sequence([sample.tokens for sample in samples], batch_first=True, padding_value=PADDING).to(device),
        positions=torch.arange(length, device=device).expand(len(samples), -1),
        top_tokens=joined([sample.top_tokens for sample in samples]).long(),
        top_logits=joined([sample.top_logits for sample in samples]),
    )


def group(samples: list[Sample], tokens: int, rng: random.Random) -> list[list[Sample]]:
    """Shuffled groups of about `tokens` padded tokens. Texts of like length go together, with a jitter for variety."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens) * rng.uniform(1, 1.1)):
        if groups and (len(groups[-1]) + 0.5) * len(groups[-1][0].tokens) <= tokens:
            groups[-1].append(sample)
        else:
            groups.append([sample])
    rng.shuffle(groups)
    return groups
