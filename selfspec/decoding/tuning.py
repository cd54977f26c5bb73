"""Measures what rounds cost on this machine, and keeps what `selfspec tune` found."""

import itertools
import logging
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import ValidationError

from selfspec.adapter.config import Record
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import architecture
from selfspec.decoding.round import Round
from selfspec.drafting.costs import Costs
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Plan
from selfspec.drafting.offers import Hints
from selfspec.runtime.atomic import write_files
from selfspec.runtime.machine import cache_folder, describe, digest, synchronize
from selfspec.runtime.native import NativeRunner
from selfspec.runtime.packing import is_packed

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHORT, LONG = 8, 384  # tokens of context
SLOW_PASS = 0.06  # seconds; a slower model is measured at fewer sizes, so that loading stays quick
COMMIT = 1.5e-4  # seconds to accept and record a round, which is not timed here
STEADY = 1.1  # a best time counts as undisturbed if another is within this factor of it
MOST_TURNS, PATIENCE = 5, 2.0  # for getting steady times; the second in seconds


class Tuning(Record):
    format_version: int = FORMAT_VERSION
    costs: Costs
    exit_layer: int  # 0 without a head
    plan: Plan | None = None  # the fastest fixed shape at batch 1, where one was measured


def tuning_key(runner: NativeRunner, adapter: Adapter | None, compiled: bool) -> str:
    model = runner.anatomy.model
    weights = (runner.dtype, is_packed(model), str(getattr(model.config, "quantization_config", None)))
    placement = (describe(runner.device), str(getattr(model, "hf_device_map", None)), type(runner).__name__, compiled)
    heads = adapter and [(exit.layer, exit.rank, exit.agreement) for exit in adapter.config.exits]
    return digest(architecture(model.config), weights, placement, heads, adapter and adapter.config.vocabulary)


def tuning_path(key: str) -> Path:
    return cache_folder() / f"tuning-{key}.json"


def save_tuning(key: str, tuning: Tuning) -> Path:
    path = tuning_path(key)
    write_files(path.parent, {path.name: tuning.model_dump_json(indent=2).encode()})
    return path


def load_tuning(key: str) -> Tuning | None:
    path = tuning_path(key)
    if not path.exists():
        return None
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
        if tuning.format_version == FORMAT_VERSION:
            return tuning
    except (OSError, ValidationError):
        pass
    logger.warning("%s cannot be used, so costs are measured afresh. Run `selfspec tune` to replace it.", path)
    return None


def best_times(turn: Callable[[], list[float]], repeats: int) -> list[float]:
    """The best of each time that `turn` takes. A busy machine gets more turns, as its costs plan every later round."""
    turns = [turn() for _ in range(repeats)]
    while True:
        columns = [sorted(column) for column in zip(*turns, strict=True)]
        steady = len(turns) > 1 and all(column[1] < STEADY * column[0] for column in columns)
        if steady or len(turns) >= MOST_TURNS or sum(map(sum, turns)) > PATIENCE:
            return [column[0] for column in columns]
        turns.append(turn())


def measure_costs(round: Round, repeats: int) -> Costs:
    """Times real rounds on an empty cache, in turns."""
    runner = round.runner
    long = min(LONG, runner.anatomy.position_limit or LONG)
    store = round.new_store(1, long + 65)

    def run(plan: Plan, context: int = SHORT, verify: bool = True) -> float:
        ones = torch.ones(1, max(plan.copied, 1), dtype=torch.long, device=runner.device)
        roots = Roots(ones[:, :1], ones[:, :1] * context, context + plan.size + 1, redo=min(plan.levels, 1))
        hints = Hints(ones, ones * 0.5) if plan.copied else Hints()
        synchronize(runner.device)
        start = time.perf_counter()
        tree, exit_states = round.draft(store, roots, plan, hints)
        if verify:
            round.verify(store, roots, tree, exit_states)
        synchronize(runner.device)
        return time.perf_counter() - start

    def chain(tokens: int) -> Plan:
        return Plan(size=tokens - 1, copied=tokens - 1)

    slow = min(run(Plan()), run(Plan())) > SLOW_PASS
    if runner.device.type != "cpu":
        sizes = [1, 8, 64] if slow else [1, 4, 8, 16, 32, 64]
    else:
        sizes = [1, 4, 6, 8, 12] if slow else [1, 2, 3, 4, 5, 6, 7, 8, 12, 16]
    trials = [(chain(size), SHORT) for size in sizes] + [(chain(1), long), (chain(4), long), (chain(4), SHORT)]
    if round.drafter:
        trials.append((Plan(levels=3, size=3, copied=3), SHORT))

    def turn() -> list[float]:
        return [run(*trial) + COMMIT for trial in trials]

    times = best_times(turn, repeats - slow) if repeats > 1 else turn()

    # A larger pass is never cheaper, so a smaller one that seems dearer was disturbed.
    passes = list(itertools.accumulate(reversed(times[: len(sizes)]), min))[::-1]
    one_long, four_long, four, *drafted = times[len(sizes) :]
    reading = max(one_long - passes[0], 0) / long
    layer = passes[0] / (runner.depth + 1)
    head = 0.0
    if round.drafter:
        # The difference of two passes is noisy, so the draft's own time is a floor for it.
        alone = min(run(Plan(levels=3, size=3, copied=3), verify=False) for _ in range(3))
        level = min(max((drafted[0] - four) / 3, alone / 4), alone / 2)
        head = max(level - round.passes.exits[0] * layer, level / 4)
    attending = max((four_long - four) / long - reading, 0) / 3
    return Costs(tokens=sizes, passes=passes, reading=reading, attending=attending, head=head, layer=layer)
