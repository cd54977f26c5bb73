"""Tries exits, shapes and methods, and sets what the cost curve predicts beside what the clock says."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from selfspec.benchmarking.cases import Case
from selfspec.benchmarking.contestants import Contestant
from selfspec.benchmarking.race import Result, pace, race
from selfspec.decoding.methods import NAMES, Method
from selfspec.decoding.tuning import Tuning
from selfspec.drafting.costs import Costs, best_plan, tree_plan, typical_costs
from selfspec.drafting.likely import Plan
from selfspec.model import SelfSpecModel
from selfspec.timing import Timed, time_generation


@dataclass(frozen=True)
class Setup:
    name: str
    tuning: Tuning
    arguments: dict[str, Any]

    def contestant(self, model: SelfSpecModel) -> Contestant:
        def run(ids: Tensor, new_tokens: int, **sampling: Any) -> Timed:
            model._engine.apply(self.tuning)
            return time_generation(model.generate, ids, new_tokens, **sampling, **self.arguments)

        return Contestant(self.name, run, self.arguments["speculation"])


@dataclass(frozen=True)
class Finding:
    name: str
    acceptance_rate: float
    tokens_per_round: float
    predicted: float
    measured: float


def list_setups(model: SelfSpecModel, tuning: Tuning, sampling: bool) -> list[Setup]:
    """Plain decoding comes first. The classic methods differ from a tree only when sampling."""
    engine = model._engine
    setups = [Setup("off", tuning, {"speculation": "off"})]
    if engine.adapter is None:
        return [*setups, Setup("auto, copies only", tuning, {"speculation": "auto"})]
    for exit in engine.adapter.exits:
        here = tuning.model_copy(update={"exit_layer": exit.layer})
        best = best_plan(tuning.costs, exit)
        plans = dict.fromkeys([best, _scaled(best, 0.5), _scaled(best, 2)])
        if not engine.fixed_shapes:
            setups.append(Setup(f"auto, exit {exit.layer}", here, {"speculation": "auto"}))
        for plan in plans if exit.layer == tuning.exit_layer else [best]:
            name = f"exit {exit.layer}, size {plan.size}, length {plan.levels}"
            if engine.fixed_shapes:
                setups.append(Setup(f"auto, {name}", here.model_copy(update={"plan": plan}), {"speculation": "auto"}))
            else:
                shape = {"draft_size": plan.size, "draft_length": plan.levels, "draft_width": plan.width}
                setups.append(Setup(f"tree, {name}", here, {"speculation": "tree", **shape}))
    classic = [name for name in NAMES if Method(name).is_sampled and sampling]
    return setups + [Setup(name, tuning, {"speculation": name}) for name in classic]


def _scaled(plan: Plan, factor: float) -> Plan:
    size = max(1, min(63, round((plan.size + 1) * factor) - 1))
    return tree_plan(size, max(1, min(size, plan.levels + (1 if factor > 1 else -1))))


def try_setups(
    model: SelfSpecModel,
    setups: Sequence[Setup],
    cases: Sequence[Case],
    new_tokens: int,
    sampling: dict[str, Any],
    seed: int,
    track: Callable[[Sequence[Case]], Iterable[Case]],
) -> tuple[Costs, list[Finding]]:
    """Costs are measured between the prompts, so that they see the same machine as the set-ups do."""
    samples = []

    def measuring(cases: Sequence[Case]) -> Iterator[Case]:
        for case in track(cases):
            samples.append(model._engine.measure(repeats=1).costs)
            yield case

    results = race([setup.contestant(model) for setup in setups], cases, new_tokens, sampling, seed, measuring)
    costs = typical_costs([*samples, model._engine.measure(repeats=1).costs])
    return costs, _findings(setups, results, costs)


def _findings(setups: Sequence[Setup], results: Sequence[Result], costs: Costs) -> list[Finding]:
    """The prediction prices the rounds that were run: their nodes and draft levels, on the cost curve."""
    plain = 1 / pace(results[0].runs)
    contexts = [
        case.ids.numel() + len(run.tokens) / 2 for case, run in zip(results[0].cases, results[0].runs, strict=True)
    ]
    context = sum(contexts) / len(contexts)
    found = []
    for setup, result in zip(setups, results, strict=True):
        stats = result.stats
        assert stats is not None
        rounds = stats.rounds - len(result.runs)  # reading the prompt is no part of decoding
        tokens = (stats.new_tokens - len(result.runs)) / rounds
        step = costs.verify(1, context=context)
        seconds = costs.verify(1 + stats.drafted / rounds, context=context)
        seconds += stats.draft_levels / rounds * costs.level(setup.tuning.exit_layer)
        commit = max(plain - step, 0)  # processors and sampling, which every token pays
        predicted = (step + commit) / (seconds / tokens + commit)
        found.append(
            Finding(setup.name, stats.acceptance_rate, stats.tokens_per_round, predicted, pace(result.runs) * plain)
        )
    return found
