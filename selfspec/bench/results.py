"""Runs variants in turns over the same prompts, and sums up: as plain data for tables and JSON, and as bar charts."""

import importlib.util
import io
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from selfspec.bench.prompts import Case
from selfspec.bench.variants import Variant
from selfspec.decoding.text import Stats
from selfspec.errors import SelfSpecError
from selfspec.runtime.timing import Timed
from selfspec.utils.files import write_files
from selfspec.utils.quoting import printable

WARM_UP_TOKENS = 12
FORMATS = (".png", ".svg", ".pdf")
STRONG = "#2563eb"
WEAK = "#b6bfcc"


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    cases: Sequence[Case]
    runs: list[Timed]

    @property
    def by_task(self) -> dict[str, float]:
        """Returns each task's decoding tokens a second."""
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
        """Returns the least and the greatest speed-up among the task's prompts."""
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


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    stock = fastest(results, "stock")
    off = fastest(results, "off")
    auto = fastest(results, "auto")
    reference = [result for result in results if result.group == "stock"][-1]
    variants = {
        result.name: {
            "tokens_per_second": result.tokens_per_second,
            "over_stock": result.tokens_per_second / stock.tokens_per_second,
            "first_token_seconds": result.first_token_seconds,
            "tokens_per_round": result.stats and result.stats.tokens_per_round,
            "acceptance_rate": result.stats.acceptance_rate if result.stats and result.stats.drafted else None,
            "same_output": result.agreeing(reference),
            "by_task": result.by_task,
        }
        for result in results
    }
    tasks = {
        task: {
            "prompts": len(auto.runs_of(task)),
            "tokens_per_second": speed,
            "over_stock": speed / stock.by_task[task],
            "over_off": speed / pace(off.runs_of(task)),
            "over_off_range": auto.spread_over(off, task),
        }
        for task, speed in auto.by_task.items()
        if task in stock.by_task and task in off.by_task
    }
    groups = dict.fromkeys(result.group for result in results if result is not auto)
    return {
        "prompts": len(auto.runs),
        "stock": stock.name,
        "reference": reference.name,
        "contestants": variants,
        "auto_by_task": tasks,
        "auto_over": {group: auto.tokens_per_second / fastest(results, group).tokens_per_second for group in groups},
    }


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise SelfSpecError(f"Cannot plot to {path}. Use one of: {', '.join(FORMATS)}.")
    if not can_plot():
        raise SelfSpecError("A plot needs matplotlib: pip install matplotlib")


def plot_bars(
    path: Path,
    bars: Mapping[str, float],
    *,
    title: str,
    unit: str,
    line: tuple[str, float],
    marks: tuple[str, Sequence[float]] | None = None,
) -> None:
    """Bars of `auto` stand out. `line` is a labelled reference, and `marks` a labelled second value for each bar."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.5 + 0.34 * len(bars)), dpi=130, layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        list(bars), list(bars.values()), color=[STRONG if name.startswith("auto") else WEAK for name in bars]
    )
    axes.bar_label(drawn, fmt="%.3g", padding=8, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    axes.axvline(line[1], color="black", linestyle=":", label=line[0])
    if marks:
        axes.scatter(marks[1], range(len(bars)), marker="|", s=160, color="#ea580c", label=marks[0])
    axes.set_title(printable(title), loc="left", fontsize=10, parse_math=False)
    axes.set_xlabel(unit)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    write_files(path.parent, {path.name: image.getvalue()})
