"""Races a new head against what its user would have without it, until the ratio is known well enough."""

import contextlib
import functools
import math
import operator
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from selfspec.adapter.config import Speed
from selfspec.hf.parts import stop_tokens
from selfspec.runtime.call import GenerateCall
from selfspec.runtime.methods import choose
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.timing import Timed, time_generation

LEAST_PROMPTS = 8
NEW_TOKENS = 80
PLAIN_PROMPTS = 2  # plain steps all take about the same time
PLAIN_TOKENS = 16
WARM_UP_TOKENS = 8
MARGIN = 0.05  # of the gain
ERRORS = 2.0  # standard errors, within which about 19 of 20 trials lie
LEAST_GAIN = 1.03


@dataclass(frozen=True)
class Pace:
    tokens_per_second: float
    tokens_per_round: float

    @classmethod
    def of(cls, runs: list[Timed]) -> "Pace":
        stats = [run.stats for run in runs if run.stats]
        return cls(
            sum(run.decoded for run in runs) / sum(run.decoding_seconds for run in runs),
            sum(part.new_tokens for part in stats) / sum(part.rounds for part in stats),
        )


@dataclass(frozen=True)
class Comparison:
    """All ran on the same prompts. Other drafts need no head, so only the step from `without` is the head's own."""

    head: Pace
    without: Pace
    off: Pace
    rival: str | None  # the head that the model has without this one
    margin: float  # of the gain, as a share of it

    @property
    def gain(self) -> float:
        return self.head.tokens_per_second / self.without.tokens_per_second

    @property
    def helps(self) -> bool:
        return self.gain >= max(LEAST_GAIN, 1 + self.margin)

    def as_speed(self, hardware: str) -> Speed:
        return Speed(
            tokens_per_round=round(self.head.tokens_per_round, 2),
            over_plain=round(self.head.tokens_per_second / self.off.tokens_per_second, 2),
            over_no_head=None if self.rival else round(self.gain, 2),
            hardware=hardware,
        )


def compare(runtime: Runtime, without: Runtime, prompts: list[Tensor]) -> Comparison | None:
    """Each prompt goes to both, starting with the other each time, so that drift hits them alike.

    It returns None if the model ends every answer at once.
    """
    parts = runtime.backend.parts
    ours, theirs, plain = (
        functools.partial(GenerateCall(which).generate, choose(name))
        for which, name in ((runtime, "auto"), (without, "auto"), (runtime, "off"))
    )
    runs: dict[Callable[..., Any], list[Timed]] = {ours: [], theirs: [], plain: []}
    with _plain_settings(parts.model):
        for generate in runs:
            generate(input_ids=prompts[0][None, :WARM_UP_TOKENS].to(parts.device), max_new_tokens=WARM_UP_TOKENS)
        for number, prompt in enumerate(prompts):
            lengths = dict.fromkeys((ours, theirs) if number % 2 else (theirs, ours), NEW_TOKENS)
            if len(runs[plain]) < PLAIN_PROMPTS:
                lengths[plain] = PLAIN_TOKENS
            ids = prompt[None].to(parts.device)
            room = (parts.position_limit or 1 << 30) - len(prompt)
            timed = {way: time_generation(way, ids, min(length, room)) for way, length in lengths.items()}
            if all(run.decoded and run.decoding_seconds for run in timed.values()):
                for way, run in timed.items():
                    runs[way].append(run)
            if len(runs[ours]) >= LEAST_PROMPTS and _margin(runs[ours], runs[theirs]) <= MARGIN:
                break
    if not runs[ours]:
        return None
    paces = (Pace.of(runs[ours]), Pace.of(runs[theirs]), Pace.of(runs[plain]))
    return Comparison(*paces, _rival(without), _margin(runs[ours], runs[theirs]))


def _rival(without: Runtime) -> str | None:
    if not without.heads:
        return None
    if without.heads.kind.is_published:
        return "published head"
    return "bundled head" if without.adapter else "model's own head"


def _margin(ours: list[Timed], theirs: list[Timed]) -> float:
    """Returns how far the ratio of the two speeds may be off, going by how much it varies between the prompts."""
    if len(ours) < 2:
        return 1.0  # one prompt shows nothing of that
    differences = map(operator.sub, _shares(ours), _shares(theirs))
    return ERRORS * statistics.stdev(differences) * math.sqrt(len(ours))


def _shares(runs: list[Timed]) -> list[float]:
    total = sum(run.decoding_seconds for run in runs)
    return [run.decoding_seconds / total for run in runs]


@contextlib.contextmanager
def _plain_settings(model: PreTrainedModel) -> Iterator[None]:
    """The model's own may ask for beams, stop strings or anything else that this is not about."""
    own = model.generation_config
    model.generation_config = GenerationConfig(eos_token_id=sorted(stop_tokens(model)) or None, pad_token_id=0)
    try:
        yield
    finally:
        model.generation_config = own
