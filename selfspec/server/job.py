"""One request's generation, and the streamer that turns its tokens into pieces."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import MaxTimeCriteria

from selfspec.engine.text import Source
from selfspec.server.catalog import Served
from selfspec.server.decoding import Detokenizer, StopStrings
from selfspec.server.outbox import Outbox
from selfspec.server.readers import Reader


class HungUp(Exception):
    """Ends `generate` from within its streamer."""


@dataclass(eq=False)
class Job:
    served: Served
    prompt: list[int]
    arguments: dict[str, Any]  # of `generate`
    seed: int | None
    detokenizer: Detokenizer
    stops: StopStrings
    reader: Reader
    outbox: Outbox
    is_abandoned: bool = False
    tokens: list[int] = field(default_factory=list)
    drafted: int = 0  # of `tokens`
    # A stock criterion, tripped by hand. One of our own would cost a call its lookahead at the sampling noise on any
    # device, and its matching on a GPU.
    brake: MaxTimeCriteria = field(default_factory=lambda: MaxTimeCriteria(math.inf))
    _has_prompt: bool = False

    @property
    def is_cut(self) -> bool:
        return self.stops.found or self.reader.is_done

    @property
    def ran_out(self) -> bool:
        ended = self.is_cut or self.tokens[-1] in (self.arguments["eos_token_id"] or ())
        return not ended and len(self.tokens) == self.arguments["max_new_tokens"]

    def note_source(self, source: Source) -> None:
        self.drafted += source is not Source.MODEL and not self.is_cut

    def put(self, tokens: Tensor) -> None:
        if self.is_abandoned:
            raise HungUp
        if self._has_prompt:
            for token in tokens.flatten().tolist():
                self._add(token)
        self._has_prompt = True

    def end(self) -> None:
        """`generate` calls this after a failure too, so the worker calls `flush` instead."""

    def flush(self) -> None:
        rest = "" if self.is_cut else self.stops.add(self.detokenizer.rest()) + self.stops.rest()
        self.outbox.put(self.reader.add(rest) + self.reader.end())

    def _add(self, token: int) -> None:
        if self.is_cut:  # the brake takes hold one token late
            return
        self.tokens.append(token)
        self.outbox.put(self.reader.add(self.stops.add(self.detokenizer.add(token))))
        if self.is_cut:
            self.brake.max_time = -math.inf
