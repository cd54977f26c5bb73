"""Times one call of any `generate`, through its streamer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from selfspec.decoding.text import Source, Stats


@dataclass(frozen=True)
class Timed:
    tokens: list[int]  # the new ones, of the first row
    first_token_seconds: float
    decoding_seconds: float  # from the first streamed piece to the last
    decoded: int  # tokens after the first piece
    stats: Stats | None = None


class Streamer(Protocol):
    """It is transformers' streamer, and is also told where each token came from."""

    def put(self, tokens: Tensor) -> None: ...

    def note_source(self, source: Source) -> None: ...

    def end(self) -> None: ...


class Stopwatch:
    """This streamer notes when pieces arrive. It passes them on, if there is another."""

    def __init__(self, inner: Streamer | None = None) -> None:
        self.inner = inner
        self.start = time.perf_counter()
        self.pieces: list[tuple[float, int]] = []

    def put(self, tokens: Tensor) -> None:
        self.pieces.append((time.perf_counter(), tokens.numel()))
        if self.inner:
            self.inner.put(tokens)

    def note_source(self, source: Source) -> None:
        if self.inner:
            self.inner.note_source(source)

    def end(self) -> None:
        if self.inner:
            self.inner.end()

    def result(self, tokens: list[int], stats: Stats | None = None) -> Timed:
        answer = self.pieces[1:]  # after the prompt
        first, _ = answer[0]
        last, _ = answer[-1]
        decoded = sum(count for _, count in answer[1:])
        return Timed(tokens, first - self.start, last - first, decoded, stats)


def time_generation(generate: Callable[..., Any], ids: Tensor, max_new_tokens: int, **arguments: Any) -> Timed:
    watch = Stopwatch()
    arguments = {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True} | arguments
    output = generate(input_ids=ids, max_new_tokens=max_new_tokens, streamer=watch, **arguments)
    return watch.result(output.sequences[0, ids.shape[1] :].tolist(), getattr(output, "stats", None))
