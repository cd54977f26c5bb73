"""Times the parts of a round on this machine, as they really run, and stores the result.

What `selfspec tune` found is kept for good, and what a load has measured for a week.
"""

import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from selfspec.adapter.config import architecture
from selfspec.backends.cpu.packing import is_packed, packed_modules
from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.decoding.picking import Picker, match
from selfspec.decoding.tree import Tree
from selfspec.drafting.costs import TUNING_FORMAT, Costs, Plan, Tuning, best_exit
from selfspec.drafting.pools import DraftInputs, ListPool, TensorPool
from selfspec.drafting.tree import Roots, draft_likely
from selfspec.errors import SelfSpecError
from selfspec.heads.drafting import DraftHeads, HeadLoader, HeadSet
from selfspec.runtime.older_tunings import older_keys
from selfspec.utils.files import write_files
from selfspec.utils.logs import showing_time
from selfspec.utils.machine import best_time, cache_folder, describe, digest

logger = logging.getLogger(__name__)


SHORT = 8  # tokens of context
# A long context, and the tokens that read it: enough for attention to stand out against a pass.
CPU_TRIAL = (1024, 8)
GPU_TRIAL = (2000, 32)
SLOW_PASS = 0.06  # seconds; a slower model is measured at fewer sizes, so that loading stays quick
COMMIT = 1.5e-4  # seconds to accept and record a round, which is not timed here
STEADY = 1.1  # a best time counts as undisturbed if another is within this factor of it
MOST_TURNS = 5  # for getting steady times
PATIENCE = 2.0  # seconds, for the same
LOW_BIT_SIZES = [1, 2, 4, 6, 8]
DRAFTED = Plan(levels=3, size=3, copied=3)
ONE_LEVEL = Plan(levels=1, size=3, copied=3)
COSTS_LAST = 7 * 24 * 3600  # seconds; a load may have met a busy machine


def steady_times(turn: Callable[[], list[float]], repeats: int) -> list[float]:
    """Returns the best of each time that `turn` takes. A busy machine gets more turns, as they plan every round."""
    turns = [turn() for _ in range(repeats)]
    while True:
        columns = [sorted(column) for column in zip(*turns, strict=True)]
        steady = len(turns) > 1 and all(column[1] < STEADY * column[0] for column in columns)
        if steady or len(turns) >= MOST_TURNS or sum(map(sum, turns)) > PATIENCE:
            return [column[0] for column in columns]
        turns.append(turn())


def time_step(backend: Backend) -> float:
    """Returns the seconds of a plain step, roughly."""
    device = backend.parts.device
    cache = backend.new_cache(1, 2 * SHORT)
    cache.reserve([SHORT], 1)
    root = Tree.of_root(torch.ones(1, 1, dtype=torch.long, device=device))
    with backend.autograd_off():
        return best_time(lambda: backend.verify(root, cache), device, 3)


def measure_costs(backend: Backend, loader: HeadLoader | None, repeats: int) -> Costs:
    long, few = CPU_TRIAL if backend.traits.pays_per_token else GPU_TRIAL
    long = min(long, backend.parts.position_limit or long)
    heads = loader.load([loader.heads.default]) if loader else None
    taps = heads.taps if heads else ()
    cache = backend.cache_for_rounds(1, long + 48, taps, trial=True)
    with backend.autograd_off():
        return _measure(backend, heads, cache, long, few, repeats)


def _measure(backend: Backend, heads: DraftHeads | None, cache: KVCache, long: int, few: int, repeats: int) -> Costs:
    """Times real rounds on an empty cache. A trial is a chain of so many tokens, or 0 for the head's draft."""
    device = backend.parts.device
    pool = ListPool if backend.traits.free_host_reads else TensorPool

    def run(
        tokens: int, context: int = SHORT, verify: bool = True, verifier: Backend = backend, plan: Plan = DRAFTED
    ) -> float:
        ones = torch.ones(1, tokens or DRAFTED.copied, dtype=torch.long, device=device)
        varied = ones.cumsum(1) * 397 % backend.parts.vocabulary_size  # equal tokens would all choose the same experts
        tree = Tree.of_chain(varied)
        exited = 0
        inputs = DraftInputs(ones, ones.float() / 2)
        cache.reserve([context], tokens or DRAFTED.size + 1)

        def work() -> None:
            nonlocal tree, exited
            if heads and not tokens:
                roots = Roots(ones[:, :1], redo=int(heads.has_entries))
                tree, exited = cache.launch(draft_likely, heads, roots, plan, inputs, pool, reach=4)
            if verify:
                verifier.verify(tree, cache, exited)

        return best_time(work, device)

    slow = min(run(1), run(1)) > SLOW_PASS
    if device.type != "cpu":
        sizes = [1, 8, 64, 256] if slow else [1, 4, 8, 16, 32, 64, 128, 256]
    else:
        sizes = [1, 4, 6, 8, 12] if slow else [1, 2, 3, 4, 5, 6, 7, 8, 12, 16]
    short = dict.fromkeys([*sizes, few, *([4, 0] if heads else [])])
    trials = [*((tokens, SHORT) for tokens in short), (1, long), (few, long)]

    def turn() -> list[float]:
        times = [run(*trial) for trial in trials]
        if backend.low_bit:
            times += [run(size, verifier=backend.low_bit) for size in LOW_BIT_SIZES]
        return [seconds + COMMIT for seconds in times]

    if cache.keeps_shapes:
        turn()  # records the graphs
    least_turns = repeats - 1 if slow else repeats
    best = steady_times(turn, least_turns) if repeats > 1 else turn()
    times = dict(zip(trials, best, strict=False))
    low_passes = _rising(best[len(trials) :])

    passes = _rising([times[size, SHORT] for size in sizes])
    reading = max(times[1, long] - passes[0], 0) / long
    attending = max((times[few, long] - times[few, SHORT]) / long - reading, 0) / (few - 1)
    layer = passes[0] / (backend.parts.depth + 1)
    head = 0.0
    block = 0.0
    if heads and heads.taps.block:
        one, three = (min(run(0, verify=False, plan=plan) for _ in range(3)) for plan in (ONE_LEVEL, DRAFTED))
        head = max((three - one) / 2, three / 50)
        block = max(one - head, 0)
    elif heads:
        # The difference of two passes is noisy, so the draft's own time is a floor for it.
        alone = min(run(0, verify=False) for _ in range(3))
        level = min(max((times[0, SHORT] - times[4, SHORT]) / 3, alone / 4), alone / 2)
        head = max(level - heads.depth * layer, level / 4)
    shared: dict[str, Any] = {"reading": reading, "attending": attending, "head": head, "block": block}
    if low_passes:
        low_layer = layer * low_passes[0] / passes[0]
        shared["low_bit"] = Costs(tokens=LOW_BIT_SIZES, passes=low_passes, layer=low_layer, **shared)
    return Costs(tokens=sizes, passes=passes, layer=layer, **shared)


def _rising(passes: list[float]) -> list[float]:
    """A larger pass is never cheaper, so a smaller one that seems dearer was disturbed."""
    return list(itertools.accumulate(reversed(passes), min))[::-1]


def measure_matching(backend: Backend, picker: Picker) -> tuple[float, float]:
    """Returns the seconds that matching on the device takes for the root, and for each further node."""
    device = backend.parts.device
    vocabulary = backend.parts.vocabulary_size
    _, many = GPU_TRIAL

    def matching_time(cache: KVCache, nodes: int) -> float:
        tree = Tree.of_chain(torch.zeros(1, nodes, dtype=torch.long, device=device))
        logits = torch.arange(nodes * vocabulary, device=device).float().sin().view(1, nodes, -1)  # keeps the seed
        inputs = (tree, logits, picker, logits.exp() if picker.sampling else None, logits[:, 0] > 0, nodes - 1)
        return best_time(lambda: cache.replay(match, *inputs), device, 4)

    cache = backend.cache_for_rounds(1, many, trial=True)
    one = matching_time(cache, 1)
    return one, max(matching_time(cache, many) - one, 0) / (many - 1)


def measure_tuning(backend: Backend, loader: HeadLoader | None, repeats: int = 2) -> Tuning:
    """Times this machine, and picks the head that it favours."""
    costs = measure_costs(backend, loader, repeats)
    return Tuning(costs=costs, exit_layer=best_exit(costs, loader.heads.default_first).layer if loader else 0)


def tuning_key(backend: Backend, heads: HeadSet | None) -> str:
    """Returns a digest of all that the timings depend on."""
    parts = backend.parts
    model = parts.model
    bits = sorted({part.matrix.bits for part in packed_modules(model)})
    weights = (parts.dtype, is_packed(model), bits, str(getattr(model.config, "quantization_config", None)))
    placement = (describe(parts.device), str(getattr(model, "hf_device_map", None)), *backend.traits.tuning_key)
    specs = heads and [(spec.layer, spec.rank, spec.agreement) for spec in heads.specs]
    drafts = (specs, heads and heads.vocabulary, bool(backend.low_bit))
    published = [spec.design for spec in heads.specs] if heads and heads.kind.is_published else []
    return digest(architecture(model.config), weights, placement, drafts, *published)


def load_tuning(key: str, backend: Backend, loader: HeadLoader | None) -> Tuning:
    """Finds the tuning, or else measures one, which keeps the exit that an earlier version was tuned to."""
    exits = [spec.layer for spec in loader.heads.specs] if loader else []
    found = find_tuning(key, exits)
    if found:
        return found
    with showing_time("Timing this machine"):
        tuning = measure_tuning(backend, loader)
    older = _find_older(older_keys(backend, loader.heads), exits) if loader else None
    if older:
        tuning = tuning.model_copy(update={"exit_layer": older.exit_layer})
    with suppress(OSError, SelfSpecError):  # where it cannot be written, the next load measures too
        _write(_costs_path(key), tuning)
    return tuning


def tuning_path(key: str) -> Path:
    return cache_folder() / f"tuning-{key}.json"


def save_tuning(key: str, tuning: Tuning) -> Path:
    try:
        path = tuning_path(key)
    except OSError as error:
        raise SelfSpecError(f"The tuning cannot be stored: {error}. Set SELFSPEC_CACHE to a folder.") from error
    _write(path, tuning)
    return path


def find_tuning(key: str, exits: list[int]) -> Tuning | None:
    """Returns what `selfspec tune` stored, or else what a recent load measured."""
    with suppress(OSError):  # a machine may have no cache folder
        path = tuning_path(key)
        if tuning := _read(path, exits):
            return tuning
        if path.exists():
            logger.warning("%s cannot be used, so costs are measured afresh. Run `selfspec tune` to replace it.", path)
        path = _costs_path(key)
        now = time.time()
        installed = max(Path(file).stat().st_mtime for file in (__file__, torch.__file__))  # new code has new costs
        if max(installed, now - COSTS_LAST) < path.stat().st_mtime < now + COSTS_LAST:
            return _read(path, exits)
    return None


def _find_older(keys: list[str], exits: list[int]) -> Tuning | None:
    with suppress(OSError):  # a machine may have no cache folder
        for key in keys:
            if tuning := _read(tuning_path(key), exits):
                return tuning
    return None


def _costs_path(key: str) -> Path:
    return cache_folder() / f"costs-{key}.json"


def _write(path: Path, tuning: Tuning) -> None:
    write_files(path.parent, {path.name: tuning.model_dump_json(indent=2).encode()})


def _read(path: Path, exits: list[int]) -> Tuning | None:
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    return tuning if tuning.format_version == TUNING_FORMAT and tuning.exit_layer in (exits or [0]) else None
