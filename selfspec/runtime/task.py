"""What a caller hands to the scheduler, and what it gets back."""

import math
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from selfspec.decoding.text import NEVER, Stats
from selfspec.errors import NotFiniteError
from selfspec.runtime.prefix_cache import Scope


class Cancelled(Exception):
    """The caller no longer wants the answer."""


class Stopped(Exception):
    """The scheduler was stopped before the answer was complete."""


class Logprob(NamedTuple):
    """It comes from the model's own logits, before any processor."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, the best first


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    """`logits`, [tokens, vocabulary], are those that predict each token."""
    logprobs = logits.log_softmax(-1)
    own = logprobs[range(len(tokens)), list(tokens)].tolist()
    best = logprobs.topk(min(alternatives, logprobs.shape[1]))
    if any(map(math.isnan, own)):  # softmax spreads a NaN or an overflow over the whole row
        raise NotFiniteError
    tops = (list(zip(*pair, strict=True)) for pair in zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return list(map(Logprob, tokens, own, tops))


@dataclass(eq=False, kw_only=True)
class Task:
    """It is one prompt to answer. A subclass follows it through the three hooks."""

    ids: list[int] = field(default_factory=list)  # the prompt's tokens
    arguments: dict[str, Any] = field(default_factory=dict)  # of `generate`; max_new_tokens may be 0
    seed: int | None = None
    variant: Hashable = None  # which of the model's fine-tunes answers; see `Scheduler.activate`
    scope: Scope | None = None  # whose texts it may reuse; by default what the model's `remember` says
    logprobs: int | None = None  # the alternatives to report beside each token; None reports no logprobs
    echo: bool = False  # whether to report the prompt's logprobs too
    prediction: Sequence[int] = ()  # what the caller expects of the answer, which becomes a draft

    tokens: list[int] = field(default_factory=list)
    token_logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # of every token but the first
    stats: Stats = field(default_factory=Stats)
    # Readings of `time.perf_counter`.
    submitted: float | None = None
    started: float | None = None
    first_token: float | None = None
    ended: float | None = None
    _ending: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.tokens)

    @property
    def room(self) -> int:
        """At most so many tokens may still come."""
        most = self.arguments.get("max_new_tokens")
        return NEVER if most is None else most - len(self.tokens)

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.echo and len(self.prompt_logprobs) < len(self.ids) - 1

    def on_start(self) -> None:
        """It has left the queue."""

    def on_token(self, token: int) -> bool:
        """The token is in `tokens` already, and so is its logprob. Returns whether the answer ends with it."""
        return False

    def on_end(self, error: BaseException | None) -> None:
        """It is called once for every task that was submitted, on the thread that ends it."""

    def add(self, token: int, logits: Tensor | None = None) -> bool:
        """Takes the next token, and the logits that it was picked from. Returns whether the answer ends with it."""
        if self.ended is not None:
            return True
        if self.logprobs is not None and logits is not None:
            self.token_logprobs += score(logits, [token], self.logprobs)
        self.first_token = self.first_token or time.perf_counter()
        self.tokens.append(token)
        return self.on_token(token)

    def end(self, error: BaseException | None = None) -> None:
        """Any thread may call it. Only the first call counts."""
        if self._ending.acquire(blocking=False):
            self.ended = time.perf_counter()
            self.on_end(error)


@dataclass(eq=False, kw_only=True)
class PolledTask(Task):
    """It keeps its error, for a caller that steps the scheduler itself and looks afterwards."""

    error: BaseException | None = None

    def on_end(self, error: BaseException | None) -> None:
        self.error = error
