"""Tries exits, shapes and methods, and sets what the cost curve predicts beside what the clock says."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from selfspec.bench.prompts import Case
from selfspec.bench.results import Result, pace, time_all
from selfspec.bench.variants import Variant, variant
from selfspec.decoding.matching import matching
from selfspec.drafting.costs import Costs, Plan, Tuning, best_plan, tree_plan, typical_costs
from selfspec.errors import SelfSpecError
from selfspec.heads.kinds import head_type
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.methods import METHODS
from selfspec.runtime.timing import Timed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    name: str
    tuning: Tuning
    arguments: dict[str, Any]
    can_be_stored: bool = False  # as the set-up of `auto`

    def variant(self, model: SelfSpecModel) -> Variant:
        timed = variant(self.name, model, **self.arguments)

        def run(ids: Tensor, new_tokens: int, **sampling: Any) -> Timed:
            runtime_of(model).apply(self.tuning)
            return timed.run(ids, new_tokens, **sampling)

        return Variant(self.name, run, self.arguments["speculation"])


@dataclass(frozen=True)
class Finding:
    name: str
    acceptance_rate: float
    tokens_per_round: float
    predicted: float
    measured: float


def list_setups(model: SelfSpecModel, tuning: Tuning, sampling: bool) -> list[Trial]:
    """Plain decoding comes first. The classic methods differ from a tree only when sampling."""
    runtime = runtime_of(model)
    fixed_shapes = not runtime.backend.traits.free_host_reads
    setups = [Trial("off", tuning, {"speculation": "off"})]
    if runtime.heads is None:
        return [*setups, Trial("auto, n-grams only", tuning, {"speculation": "auto"}, True)]
    for spec in runtime.heads.default_first:
        here = tuning.model_copy(update={"exit_layer": spec.layer})
        best = best_plan(tuning.costs, spec)
        head = f"exit {spec.layer}" if spec.layer else head_type(spec.kind).title
        plans = dict.fromkeys([best, _scaled(best, 0.5), _scaled(best, 2)])
        if not fixed_shapes:
            setups.append(Trial(f"auto, {head}", here, {"speculation": "auto"}, True))
        for plan in plans if spec.layer == tuning.exit_layer else [best]:
            name = f"{head}, size {plan.size}, length {plan.levels}"
            if fixed_shapes:
                setups.append(
                    Trial(f"auto, {name}", here.model_copy(update={"plan": plan}), {"speculation": "auto"}, True)
                )
            else:
                shape = {"draft_size": plan.size, "draft_length": plan.levels, "draft_width": plan.width}
                setups.append(Trial(f"tree, {name}", here, {"speculation": "tree", **shape}))
    classic = [name for name, method in METHODS.items() if method.acceptor is not matching and sampling]
    return setups + [Trial(name, tuning, {"speculation": name}) for name in classic if _runs(model, name)]


def _runs(model: SelfSpecModel, method: str) -> bool:
    """Not every method suits every head or model."""
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    try:
        variant(method, model, speculation=method).run(ids, 2, do_sample=True)
    except SelfSpecError:
        logger.warning("Leaving out %s, which does not run with this model and head.", method)
        return False
    return True


def _scaled(plan: Plan, factor: float) -> Plan:
    size = max(1, min(63, round((plan.size + 1) * factor) - 1))
    levels = plan.levels + 1 if factor > 1 else plan.levels - 1
    return tree_plan(size, max(1, min(size, levels)))


def try_setups(
    model: SelfSpecModel,
    setups: Sequence[Trial],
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
            samples.append(runtime_of(model).measure(repeats=1).costs)
            yield case

    results = time_all([setup.variant(model) for setup in setups], cases, new_tokens, sampling, seed, measuring)
    costs = typical_costs([*samples, runtime_of(model).measure(repeats=1).costs])
    return costs, _findings(setups, results, costs)


def _findings(setups: Sequence[Trial], results: Sequence[Result], costs: Costs) -> list[Finding]:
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
        rounds = stats.rounds - len(result.runs)  # the prefill is no part of decoding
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
