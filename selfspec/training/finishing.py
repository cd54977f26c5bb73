"""The end of a run: saves the adapter, scores its heads, and times them on this machine.

The adapter is saved first, and again after each step that adds figures to it.
"""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import GenerationConfig

from selfspec.adapter.config import Speed
from selfspec.adapter.files import Adapter
from selfspec.backends.choosing import choose_backend
from selfspec.backends.cpu.packing import is_packed
from selfspec.decoding.backend import Backend, Options
from selfspec.drafting.costs import best_plan, predict_speedup
from selfspec.errors import first_line
from selfspec.heads.base import HeadSpec
from selfspec.heads.learning.batches import Sample
from selfspec.heads.learning.scores import score_head
from selfspec.heads.learning.student import Student
from selfspec.hf.parts import stop_tokens
from selfspec.runtime.call import GenerateCall
from selfspec.runtime.methods import choose
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.timing import Timed, time_generation
from selfspec.training.trainer import Trainer
from selfspec.utils.machine import describe

HELD_OUT_TOKENS = 4096
PROMPTS = 6
NEW_TOKENS = 64
WARM_UP_TOKENS = 4
LEAST_GAIN = 1.05  # so short a trial cannot tell less from noise
MOST_LOSS = 0.02  # of agreement at a draft's first token, which tuning may trade for the later ones


@dataclass(frozen=True)
class Forecast:
    layer: int
    agreement: float | None
    level_cost: float  # a draft level, in plain steps
    speedup: float  # with the head alone, over plain decoding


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
    """All ran on the same prompts. Other drafts need no head, so only the step from `no_head` is the head's own."""

    head: Pace
    no_head: Pace
    off: Pace

    @property
    def gain(self) -> float:
        return self.head.tokens_per_second / self.no_head.tokens_per_second

    def as_speed(self, hardware: str) -> Speed:
        return Speed(
            tokens_per_round=round(self.head.tokens_per_round, 2),
            over_plain=round(self.head.tokens_per_second / self.off.tokens_per_second, 2),
            over_no_head=round(self.gain, 2),
            hardware=hardware,
        )


@dataclass
class Outcome:
    adapter: Adapter
    forecasts: list[Forecast] = field(default_factory=list)
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)


def finish(
    trainer: Trainer, adapter: Adapter, save: Callable[[Adapter], Adapter], end: float, reserve: float
) -> Outcome:
    """The run should be over by `end`, and has kept `reserve` seconds for this."""
    outcome = Outcome(save(adapter))
    try:
        held_out = _write_held_out(trainer, 0.35 * reserve)
        common = trainer.common_tokens(trainer.vocabulary)
        score = functools.partial(score_head, samples=held_out, common=common, lm_head=trainer.lm_head)
        exits = list(map(score, trainer.students))
        if adapter.config.kind.is_shipped:
            (student,) = trainer.students
            exits = [_keep_the_better(student, exits[0], score, outcome.notes)]
            adapter = replace(adapter, heads={student.spec.layer: student.head.stored_tensors()})
    except Exception as error:  # nothing here is worth the training
        outcome.notes.append(f"The heads are saved, but could not be scored ({first_line(error)}).")
    else:
        outcome.adapter = save(replace(adapter, config=adapter.config.model_copy(update={"exits": exits})))
        prompts = [text.tokens[: text.prompt_length] for text in held_out if text.prompt_length < len(text.tokens)]
        try:
            deadline = end - 0.25 * min(reserve, 30)
            adapter, outcome.forecasts, outcome.comparison = try_adapter(
                trainer.teacher.backend, outcome.adapter, prompts, deadline
            )
        except Exception as error:
            outcome.notes.append(f"The heads are saved, but could not be timed ({first_line(error)}).")
        else:
            outcome.adapter = save(adapter)
    outcome.notes += trainer.notes()
    return outcome


def _keep_the_better(
    student: Student, tuned: HeadSpec, score: Callable[[Student], HeadSpec], notes: list[str]
) -> HeadSpec:
    """A head that came with its model may be better than a short run can leave it."""
    student.swap_with_start()
    start = score(student)
    before = start.agreement or 0
    after = tuned.agreement or 0
    notes.append(f"Held-out agreement was {before:.3f} before this run, and is {after:.3f} after it.")
    if after < before - MOST_LOSS:
        notes.append("So the head is saved as it was before. Try more tokens, or a lower learning_rate in a recipe.")
        return start
    student.swap_with_start()
    return tuned


def _write_held_out(trainer: Trainer, seconds: float) -> list[Sample]:
    tokens = min(HELD_OUT_TOKENS, max(256, trainer.progress.tokens // 10))
    deadline = time.monotonic() + seconds
    rows = trainer.rows_for(tokens, seconds)
    plans = itertools.islice(trainer.writer.held_out(), tokens)
    return trainer.teacher.write(plans, tokens, rows, torch.Generator().manual_seed(0), deadline)


def try_adapter(
    backend: Backend, adapter: Adapter, prompts: list[Tensor], deadline: float
) -> tuple[Adapter, list[Forecast], Comparison | None]:
    """Returns the adapter with its best exit as the default, and with the measured speed."""
    model = backend.parts.model
    if is_packed(model):  # the teacher has no low-bit draft, which a load adds whether or not there is a head
        backend = choose_backend(model, Options(low_bit_draft=None))
    runtime = Runtime(backend, adapter, backend.options)
    costs = runtime.tuning.costs
    forecasts = [
        Forecast(
            spec.layer,
            spec.agreement,
            costs.level(spec.layer) / costs.verify(1),
            predict_speedup(costs, spec, best_plan(costs, spec)),
        )
        for spec in adapter.config.exits
    ]
    # The model's own settings may ask for beams, stop strings or anything else that this is not about.
    own = model.generation_config
    stops = sorted(stop_tokens(model))
    model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=0)
    try:
        comparison = _compare(runtime, prompts[:PROMPTS], deadline)
    finally:
        model.generation_config = own
    update = {
        "default_exit": runtime.tuning.exit_layer,
        "speed": comparison and comparison.as_speed(describe(backend.parts.device)),
    }
    return replace(adapter, config=adapter.config.model_copy(update=update)), forecasts, comparison


def _compare(runtime: Runtime, prompts: list[Tensor], deadline: float) -> Comparison | None:
    """Each prompt goes to all three, starting with another each time, so that drift hits them alike."""
    parts = runtime.backend.parts
    headless = Runtime(runtime.backend, None, runtime.options)
    ways = [
        functools.partial(GenerateCall(which).generate, choose(name))
        for which, name in ((runtime, "auto"), (headless, "auto"), (runtime, "off"))
    ]
    runs: list[list[Timed]] = [[] for _ in ways]
    for number, prompt in enumerate(prompts):
        ids = prompt[None].to(parts.device)
        room = (parts.position_limit or 1 << 30) - len(prompt)
        if number == 0:
            for generate in ways:
                generate(input_ids=ids[:, :WARM_UP_TOKENS], max_new_tokens=WARM_UP_TOKENS)
        affordable = (deadline - time.monotonic()) / runtime.tuning.costs.verify(1) / (len(ways) + 1)
        if affordable < NEW_TOKENS and any(run.decoded for run in runs[0]):
            break
        length = int(min(NEW_TOKENS, room, max(affordable, 16)))
        for turn in range(number, number + len(ways)):
            way = turn % len(ways)
            runs[way].append(time_generation(ways[way], ids, length))
    is_timed = all(any(run.decoded and run.decoding_seconds for run in some) for some in runs)
    return Comparison(*map(Pace.of, runs)) if is_timed else None
