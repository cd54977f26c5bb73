"""Runs variants in turns over the same prompts, and sums up."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from selfspec.benchmarking.cases import Case
from selfspec.benchmarking.variants import Variant
from selfspec.engine.text import Stats
from selfspec.errors import SelfSpecError
from selfspec.timing import Timed

WARM_UP_TOKENS = 12


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    cases: Sequence[Case]
    runs: list[Timed]

    @property
    def by_task(self) -> dict[str, float]:
        """Decoding tokens a second."""
        tasks = dict.fromkeys(case.task for case, run in zip(self.cases, self.runs, strict=True) if run.decoded)
        return {task: pace(self.runs_of(task)) for task in tasks}

    @property
    def tokens_per_second(self) -> float:
        """Tasks count equally."""
        return statistics.mean(self.by_task.values())

    @property
    def first_token_seconds(self) -> float:
        return statistics.mean(run.first_token_seconds for run in self.runs)

    @property
    def stats(self) -> Stats | None:
        parts = [vars(run.stats).values() for run in self.runs if run.stats]
        return Stats(*map(sum, zip(*parts, strict=True))) if parts else None

    def runs_of(self, task: str) -> list[Timed]:
        return [run for case, run in zip(self.cases, self.runs, strict=True) if case.task == task and run.decoded]

    def agreeing(self, reference: "Result") -> int:
        return sum(ours.tokens == theirs.tokens for ours, theirs in zip(self.runs, reference.runs, strict=True))

    def spread_over(self, other: "Result", task: str) -> tuple[float, float]:
        """The least and the greatest speed-up among the task's prompts."""
        pairs = zip(self.cases, self.runs, other.runs, strict=True)
        ratios = [pace([a]) / pace([b]) for case, a, b in pairs if case.task == task and a.decoded and b.decoded]
        return min(ratios, default=0), max(ratios, default=0)


def pace(runs: Sequence[Timed]) -> float:
    return sum(run.decoded for run in runs) / sum(run.decoding_seconds for run in runs)


def time_all(
    variants: Sequence[Variant],
    cases: Sequence[Case],
    new_tokens: int,
    sampling: dict[str, Any],
    seed: int = 0,
    track: Callable[[Sequence[Case]], Iterable[Case]] = iter,
) -> list[Result]:
    """Each prompt goes to everyone before the next, starting with another each time, so that drift hits all alike."""
    for entrant in variants:
        entrant.run(min(cases, key=lambda case: case.ids.numel()).ids, min(new_tokens, WARM_UP_TOKENS), **sampling)
    results = [Result(entrant.name, entrant.group, cases, []) for entrant in variants]
    for number, case in enumerate(track(cases)):
        for turn in range(number, number + len(variants)):
            torch.manual_seed(seed + number)
            index = turn % len(variants)
            results[index].runs.append(variants[index].run(case.ids, new_tokens, **sampling))
    if not all(result.by_task for result in results):
        raise SelfSpecError(
            "Every answer ended at its first token, so there was no decoding to time. Use other prompts."
        )
    return results


def fastest(results: Sequence[Result], group: str) -> Result:
    return max((result for result in results if result.group == group), key=lambda result: result.tokens_per_second)
