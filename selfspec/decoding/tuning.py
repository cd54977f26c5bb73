"""Measures what rounds cost on this machine, and keeps what `selfspec tune` found."""

import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

import torch
from pydantic import ValidationError, model_validator

from selfspec.adapter.config import Record
from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import architecture
from selfspec.decoding.matching import Picker
from selfspec.decoding.methods import MAX_DRAFT_SIZE
from selfspec.decoding.round import Round
from selfspec.drafting.costs import Costs
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Plan
from selfspec.drafting.offers import Hints
from selfspec.drafting.tree import Tree
from selfspec.errors import SelfSpecError
from selfspec.runtime.atomic import write_files
from selfspec.runtime.machine import cache_folder, describe, digest, synchronize
from selfspec.runtime.native import NativeRunner
from selfspec.runtime.packing import Packed, is_packed

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHORT = 8  # tokens of context
# A long context, and the tokens that read it: enough for attention to stand out against a pass.
CPU_TRIAL, GPU_TRIAL = (384, 4), (2000, 32)
SLOW_PASS = 0.06  # seconds; a slower model is measured at fewer sizes, so that loading stays quick
COMMIT = 1.5e-4  # seconds to accept and record a round, which is not timed here
STEADY = 1.1  # a best time counts as undisturbed if another is within this factor of it
MOST_TURNS, PATIENCE = 5, 2.0  # for getting steady times; the second in seconds


class Tuning(Record):
    format_version: int = FORMAT_VERSION
    costs: Costs
    exit_layer: int  # 0 without a head
    plan: Plan | None = None  # the fastest fixed shape at batch 1, where one was measured

    @model_validator(mode="after")
    def _is_sound(self) -> "Tuning":
        if self.plan and not 1 <= min(self.plan.width, self.plan.size) <= max(astuple(self.plan)) <= MAX_DRAFT_SIZE:
            raise ValueError("the plan is out of range")
        return self


def tuning_keys(runner: NativeRunner, adapter: Adapter | None, launch: bool | str) -> tuple[str, str]:
    """The second is blind to the packed weights' width. Earlier releases stored their tunings under it."""
    model = runner.anatomy.model
    weights = (runner.dtype, is_packed(model), str(getattr(model.config, "quantization_config", None)))
    placement = (describe(runner.device), str(getattr(model, "hf_device_map", None)), type(runner).__name__, launch)
    heads = adapter and [(exit.layer, exit.rank, exit.agreement) for exit in adapter.config.exits]
    shared = digest(architecture(model.config), weights, placement, heads, adapter and adapter.config.vocabulary)
    widths = sorted({part.matrix.itemsize for part in model.modules() if isinstance(part, Packed)})
    return digest(shared, widths) if widths else shared, shared


def tuning_path(key: str) -> Path:
    return cache_folder() / f"tuning-{key}.json"


def save_tuning(key: str, tuning: Tuning) -> Path:
    try:
        path = tuning_path(key)
    except OSError as error:
        raise SelfSpecError(f"The tuning cannot be stored: {error}. Set SELFSPEC_CACHE to a folder.") from error
    write_files(path.parent, {path.name: tuning.model_dump_json(indent=2).encode()})
    return path


def load_tuning(key: str, exits: list[int]) -> Tuning | None:
    try:
        if not (path := tuning_path(key)).exists():
            return None
    except OSError:  # a machine may have no cache folder
        return None
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
        if tuning.format_version == FORMAT_VERSION and tuning.exit_layer in (exits or [0]):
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
    long, few = CPU_TRIAL if runner.device.type == "cpu" else GPU_TRIAL
    long = min(long, runner.anatomy.position_limit or long)
    store = round.new_store(1, long + 48)

    def run(plan: Plan, context: int = SHORT, verify: bool = True) -> float:
        ones = torch.ones(1, max(plan.copied, 1), dtype=torch.long, device=runner.device)
        extent = round.begin(store, context + plan.size + 1)
        roots = Roots(ones[:, :1], ones[:, :1] * context, extent, redo=min(plan.levels, 1))
        hints = Hints(ones, ones.float() / 2) if plan.copied else Hints()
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
    drafted = Plan(levels=3, size=3, copied=3)
    trials = [(chain(size), SHORT) for size in (*sizes, 4, few)] + [(chain(1), long), (chain(few), long)]
    trials = list(dict.fromkeys([*trials, (drafted, SHORT)] if round.drafter else trials))

    def turn() -> list[float]:
        return [run(*trial) + COMMIT for trial in trials]

    if round.keeps_shapes:
        turn()  # records the graphs
    times = dict(zip(trials, best_times(turn, repeats - slow) if repeats > 1 else turn(), strict=True))

    # A larger pass is never cheaper, so a smaller one that seems dearer was disturbed.
    passes = list(itertools.accumulate((times[chain(size), SHORT] for size in reversed(sizes)), min))[::-1]
    reading = max(times[chain(1), long] - passes[0], 0) / long
    attending = max((times[chain(few), long] - times[chain(few), SHORT]) / long - reading, 0) / (few - 1)
    layer = passes[0] / (runner.depth + 1)
    head = 0.0
    if round.drafter:
        # The difference of two passes is noisy, so the draft's own time is a floor for it.
        alone = min(run(drafted, verify=False) for _ in range(3))
        level = min(max((times[drafted, SHORT] - times[chain(4), SHORT]) / 3, alone / 4), alone / 2)
        head = max(level - round.passes.exits[0] * layer, level / 4)
    return Costs(tokens=sizes, passes=passes, reading=reading, attending=attending, head=head, layer=layer)


def measure_matching(round: Round, picker: Picker) -> tuple[float, float]:
    """The seconds that matching on the device takes for the root, and for each further node."""
    device, vocabulary, (_, many) = round.runner.device, round.runner.vocabulary_size, GPU_TRIAL

    def best_time(nodes: int) -> float:
        tree = Tree.of_chain(torch.zeros(1, nodes, dtype=torch.long, device=device))
        logits = (
            torch.arange(nodes * vocabulary, device=device).float().sin().view(1, nodes, -1)
        )  # leaves the seed alone
        noise, seen = logits.exp() if picker.sampling else None, logits[:, 0] > 0
        times = []
        for _ in range(4):
            synchronize(device)
            start = time.perf_counter()
            round.match(tree, logits, picker, noise, seen, nodes - 1)
            synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times)

    one = best_time(1)
    return one, max(best_time(many) - one, 0) / (many - 1)
