"""The teacher's samples are padded into batches here, over which a head can unroll a draft at every position."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from selfspec.heads.borrowing import Read, Rotations, read_up_to
from selfspec.hf.attention import additive_mask
from selfspec.hf.parts import ModelParts, layer_output

PADDING = -1
CHUNK_TOKENS = 4096  # enough for a matmul to reach its speed


@dataclass(frozen=True)
class Sample:
    """A sample is one text.

    Entry t of `top_tokens` and `top_logits` is the teacher's distribution after `learned[t]`.
    """

    tokens: Tensor  # [length]
    states: Tensor  # [1 + taps, length, width]: the last layer's output, then each tap's, at unit length
    sizes: Tensor  # [1 + taps, length]: the root mean square that each state had
    learned: Tensor  # positions
    top_tokens: Tensor
    top_logits: Tensor
    prompt_length: int  # the answer starts here
    # These two are of the attention that a head borrows.
    queries: Tensor | None = None  # [length, features]
    entries: dict[int, Tensor] = field(default_factory=dict)  # by layer: [length, heads, key and value]

    @property
    def scale(self) -> float:
        """This is the usual size of the last layer's output."""
        return float(self.sizes[0].median())


@dataclass(frozen=True)
class Batch:
    states: Tensor  # [1 + taps, rows, length, width]
    sizes: Tensor  # [1 + taps, rows, length]
    learned: Tensor  # indices into rows * length
    in_answer: Tensor  # for each learned position
    has_history: Tensor  # [rows, 1, 1]: false drops the head's second input
    text: Tensor  # [rows, length], filled up with PADDING
    positions: Tensor  # [rows, length]
    top_tokens: Tensor
    top_logits: Tensor
    entries: dict[int, Tensor]  # by layer: [rows, length, heads, key and value]

    @property
    def tokens(self) -> Tensor:
        return self.text[self.text != PADDING]

    def at_learned(self, everywhere: Tensor) -> Tensor:
        """Takes the learned positions from [rows, length, size]."""
        return everywhere.flatten(0, 1)[self.learned]

    def lender(self, parts: ModelParts, step: int, dtype: torch.dtype) -> tuple[Rotations, Read]:
        """Stands in for the model's cache, as the tokens `step` places into a draft see it."""
        slots = torch.arange(self.text.shape[1], device=self.text.device)[None]

        def read(layer: int, key_heads: Tensor, queries: Tensor) -> Tensor:
            entries = self.entries[layer].transpose(1, 2).to(dtype)
            keys, values = entries.tensor_split([queries.shape[-1]], -1)
            return read_up_to(slots - 1 - step, parts.window(layer), queries, keys, values)

        return lambda layer: parts.rotations(self.states.new_empty(0, dtype=dtype), slots, layer), read

    def stretched(self, longest: int, rng: random.Random) -> "Batch":
        """Each row skips some positions at one place, so that short texts teach attention over long distances."""
        rows, length = self.text.shape
        room = max(0, longest - length)
        skips = [(rng.randrange(length), int(rng.random() ** 2 * room)) for _ in range(rows)]
        places, sizes = self.positions.new_tensor(skips).split(1, dim=1)
        positions = torch.where(self.positions >= places, self.positions + sizes, self.positions)
        return replace(self, positions=positions)


def collate(samples: list[Sample], device: torch.device, has_history: list[bool] | None = None) -> Batch:
    states = pad_sequence([sample.states.transpose(0, 1) for sample in samples], batch_first=True)
    length = states.shape[1]

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts).to(device)

    def padded(parts: list[Tensor], value: int = 0) -> Tensor:
        return pad_sequence(parts, batch_first=True, padding_value=value).to(device)

    return Batch(
        states=states.to(device).permute(2, 0, 1, 3).float(),
        sizes=padded([sample.sizes.T for sample in samples]).permute(2, 0, 1),
        learned=joined([sample.learned + row * length for row, sample in enumerate(samples)]),
        in_answer=joined([sample.learned >= sample.prompt_length - 1 for sample in samples]),
        has_history=torch.tensor(has_history or [True] * len(samples), device=device)[:, None, None],
        text=padded([sample.tokens for sample in samples], PADDING),
        positions=torch.arange(length, device=device).expand(len(samples), -1),
        top_tokens=joined([sample.top_tokens for sample in samples]).long(),
        top_logits=joined([sample.top_logits for sample in samples]),
        entries={layer: padded([sample.entries[layer] for sample in samples]) for layer in samples[0].entries},
    )


def chunks(samples: list[Sample]) -> list[list[Sample]]:
    """Returns groups of a handy size, which are the same each time."""
    return group(samples, CHUNK_TOKENS, random.Random(0))


def group(samples: list[Sample], tokens: int, rng: random.Random) -> list[list[Sample]]:
    """Returns shuffled groups of about `tokens` padded tokens.

    Texts of like length go together, with a jitter for variety.
    """
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens) * rng.uniform(1, 1.1)):
        if groups and (len(groups[-1]) + 0.5) * len(groups[-1][0].tokens) <= tokens:
            groups[-1].append(sample)
        else:
            groups.append([sample])
    rng.shuffle(groups)
    return groups


def unit(states: Tensor) -> Tensor:
    """A head sees only a state's direction: its length varies a hundredfold between tokens."""
    return F.rms_norm(states, states.shape[-1:], eps=1e-6)


def shift(states: Tensor) -> Tensor:
    """Each position gets the state of the one before it."""
    return F.pad(states[..., :-1, :], (0, 0, 1, 0))


def unrolled_mask(positions: Tensor, step: int, window: int | None, sees_first: bool = True) -> Tensor:
    """A token `step` places into a draft sees true entries up to its root, then one entry of each later step."""
    behind = positions[:, None] - positions
    blocks = [behind >= step] + [behind == step - earlier for earlier in range(1, step + 1)]
    if not sees_first:
        blocks[0] &= (positions > 0) | (behind == 0)
    if window is not None:
        blocks = [block & (behind < window) for block in blocks]
    return torch.cat(blocks, 1)


class UnrolledLayer:
    """Runs a layer of the model's own kind over a batch. Its n-th call takes the tokens n places into a draft."""

    def __init__(
        self, parts: ModelParts, layer: nn.Module, like: Tensor, positions: Tensor, sees_first: bool = True
    ) -> None:
        self.layer = layer
        self.like = like
        self.window = parts.window(parts.depth)
        self.sees_first = sees_first
        rotations = parts.rotations(like, positions, parts.depth)
        self.arguments = parts.layer_arguments(positions, rotations) | {parts.cache_keyword: _GrowingCache()}
        self.step = 0

    def __call__(self, hidden: Tensor) -> Tensor:
        slots = torch.arange(hidden.shape[1], device=hidden.device)
        sees = unrolled_mask(slots, self.step, self.window, self.sees_first)
        self.step += 1
        mask = additive_mask(sees[None], self.like)
        return layer_output(self.layer(hidden.float(), attention_mask=mask, **self.arguments))


class _GrowingCache:
    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.append(keys)
        self.values.append(values)
        return torch.cat(self.keys, 2), torch.cat(self.values, 2)
