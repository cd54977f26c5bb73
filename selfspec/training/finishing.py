"""Makes an adapter of the trained heads. It is saved first, and again after each step that adds figures to it."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from selfspec.adapter.files import Adapter
from selfspec.errors import first_line
from selfspec.training.evaluation import score_head
from selfspec.training.teacher import Sample
from selfspec.training.trainer import Trainer
from selfspec.training.trial import Comparison, Forecast, try_adapter

HELD_OUT_TOKENS = 4096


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
        held_out, common = _write_held_out(trainer, 0.35 * reserve), trainer.common_tokens(trainer.vocabulary)
        exits = [score_head(student, held_out, common, trainer.lm_head) for student in trainer.students]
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


def _write_held_out(trainer: Trainer, seconds: float) -> list[Sample]:
    tokens = min(HELD_OUT_TOKENS, max(256, trainer.progress.tokens // 10))
    deadline, rows = time.monotonic() + seconds, trainer.rows_for(tokens, seconds)
    plans = itertools.islice(trainer.writer.held_out(), tokens)
    return trainer.teacher.write(plans, tokens, rows, torch.Generator().manual_seed(0), deadline)
