"""The end of a run: saves the adapter, scores its heads, and times them on this machine.

The adapter is saved first, and again after each step that adds figures to it.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from selfspec.adapter.files import Adapter
from selfspec.decoding.backend import Backend
from selfspec.drafting.costs import Costs, best_plan, predict_speedup
from selfspec.errors import first_line
from selfspec.heads.base import HeadSpec
from selfspec.heads.learning.batches import Sample
from selfspec.heads.learning.scores import score_head
from selfspec.heads.learning.student import Student
from selfspec.runtime.runtime import Runtime, own_heads
from selfspec.runtime.tuning import time_step
from selfspec.training.trainer import Trainer
from selfspec.training.trial import Comparison, compare
from selfspec.utils.machine import describe

LEAST_HELD_OUT = 1024  # tokens
MOST_HELD_OUT = 4096
HELD_OUT_ANSWER = 80  # tokens; short answers make for many prompts
FINISHING_STEPS = 2000  # plain steps of the model; scoring and the trial take about as long
LEAST_VOCABULARY = 4096
MOST_LOSS = 0.02  # of agreement at a draft's first token, which tuning may trade for the later ones


@dataclass(frozen=True)
class Forecast:
    layer: int
    agreement: float | None
    level_cost: float  # a draft level, in plain steps
    speedup: float  # without the low-bit draft, over plain decoding


@dataclass
class Outcome:
    adapter: Adapter
    forecasts: list[Forecast] = field(default_factory=list)
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)


def time_to_finish(backend: Backend) -> float:
    """Returns the seconds that a run should keep for `finish`."""
    return 5 + FINISHING_STEPS * time_step(backend)


def finish(
    trainer: Trainer,
    backend: Backend,
    adapter: Adapter,
    save: Callable[[Adapter], Adapter],
    place: dict[str, Any],
    published: Adapter | None = None,
) -> Outcome:
    """`place` has the arguments with which the model's files were found. The run began from `published`, if any."""
    outcome = Outcome(save(adapter))
    failed = "scored"
    try:
        held_out = _write_held_out(trainer)
        scored, start = _scored(trainer, outcome.adapter, held_out, outcome.notes)
        outcome.adapter = save(scored)
        rival = published and _with(replace(scored, heads=published.heads), exits=start)
        failed = "timed"
        adapter, outcome.forecasts, outcome.comparison = try_adapter(
            backend, outcome.adapter, trainer, held_out, place, rival
        )
        outcome.adapter = save(adapter)
    except Exception as error:  # nothing here is worth the training
        outcome.notes.append(f"The heads are saved, but could not be {failed} ({first_line(error)}).")
    outcome.notes += trainer.notes()
    return outcome


def try_adapter(
    backend: Backend,
    adapter: Adapter,
    trainer: Trainer,
    held_out: list[Sample],
    place: dict[str, Any],
    rival: Adapter | None,
) -> tuple[Adapter, list[Forecast], Comparison | None]:
    """Returns the adapter with the exit and the vocabulary that are fastest here, and with its measured speed.

    It races the `rival`, or else what the model has without any adapter.
    """
    runtime = Runtime(backend, adapter, backend.options)
    sized = _sized(trainer, adapter, held_out, runtime)
    if sized is not adapter:
        runtime = Runtime(backend, sized, backend.options)
    forecasts = [_forecast(runtime.tuning.costs, spec) for spec in sized.config.exits]
    other, shipped = (rival, None) if rival else own_heads(backend.parts, place)
    comparison = compare(runtime, Runtime(backend, other, backend.options, shipped=shipped), _prompts(held_out))
    speed = comparison and comparison.as_speed(describe(backend.parts.device))
    return _with(sized, default_exit=runtime.tuning.exit_layer, speed=speed), forecasts, comparison


def _with(adapter: Adapter, **changes: Any) -> Adapter:
    return replace(adapter, config=adapter.config.model_copy(update=changes))


def _scorer(trainer: Trainer, held_out: list[Sample], vocabulary: int) -> Callable[[Student], HeadSpec]:
    common = trainer.common_tokens(vocabulary)
    return functools.partial(score_head, samples=held_out, common=common, lm_head=trainer.lm_head)


def _scored(
    trainer: Trainer, adapter: Adapter, held_out: list[Sample], notes: list[str]
) -> tuple[Adapter, list[HeadSpec]]:
    """Also returns the scores that a pretrained head had at the start, which may be better than a short run's."""
    score = _scorer(trainer, held_out, trainer.vocabulary)
    exits = list(map(score, trainer.students))
    if not adapter.config.kind.is_pretrained:
        return _with(adapter, exits=exits), []
    (student,) = trainer.students
    student.swap_with_start()
    start = score(student)
    before = start.agreement or 0
    after = exits[0].agreement or 0
    notes.append(f"Held-out agreement was {before:.3f} before this run, and is {after:.3f} after it.")
    if after < before - MOST_LOSS:
        notes.append("So the head is saved as it was before. Try more tokens, or a lower learning_rate in a recipe.")
        exits = [start]
    else:
        student.swap_with_start()
    adapter = replace(adapter, heads={student.spec.layer: student.head.stored_tensors()})
    return _with(adapter, exits=exits), [start]


def _sized(trainer: Trainer, adapter: Adapter, held_out: list[Sample], runtime: Runtime) -> Adapter:
    """Halves the draft vocabulary for as long as the cheaper levels gain more than the lost tokens cost."""
    if trainer.recipe.vocabulary or adapter.config.kind.export_formats or not runtime.backend.traits.pays_per_token:
        return adapter
    layer = runtime.tuning.exit_layer
    costs = runtime.tuning.costs.low_bit or runtime.tuning.costs
    other_rows = (
        sum(weight.numel() for weight in trainer.students[0].head.module.parameters()) / trainer.lm_head.shape[1]
    )

    def speedup(candidate: Adapter) -> float:
        share = (other_rows + candidate.config.vocabulary) / (other_rows + trainer.vocabulary)
        cheaper = costs.model_copy(update={"head": costs.head * share})
        return _forecast(cheaper, candidate.head_set.at(layer)).speedup

    while (size := adapter.config.vocabulary // 2) >= LEAST_VOCABULARY:
        smaller = _with(adapter, vocabulary=size, exits=list(map(_scorer(trainer, held_out, size), trainer.students)))
        if speedup(smaller) <= speedup(adapter):
            break
        adapter = smaller
    return adapter


def _forecast(costs: Costs, spec: HeadSpec) -> Forecast:
    speedup = predict_speedup(costs, spec, best_plan(costs, spec))
    return Forecast(spec.layer, spec.agreement, costs.level(spec.layer) / costs.verify(1), speedup)


def _write_held_out(trainer: Trainer) -> list[Sample]:
    tokens = min(MOST_HELD_OUT, max(LEAST_HELD_OUT, trainer.progress.tokens // 30))
    rows = max(1, min(trainer.progress.sizes.teacher_rows, tokens // (2 * HELD_OUT_ANSWER)))
    plans = itertools.islice(trainer.writer.held_out(HELD_OUT_ANSWER), tokens)
    return trainer.write(plans, tokens, rows, torch.Generator().manual_seed(0))


def _prompts(held_out: list[Sample]) -> list[Tensor]:
    """If the prompts are too few for the trial, it goes on from where the teacher's texts broke off."""
    prompts = [text.tokens[: text.prompt_length] for text in held_out if text.prompt_length < len(text.tokens)]
    return prompts + [text.tokens for text in held_out]
