"""Times the parts of a round on this machine, as they really run: replayed, where rounds are."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from selfspec.acceptors.picking import Picker, match
from selfspec.adapter.files import Adapter
from selfspec.drafters.builder import Roots
from selfspec.drafters.candidates import DraftInputs
from selfspec.drafters.likely import draft_likely
from selfspec.drafters.list_pool import ListPool
from selfspec.drafters.tensor_pool import TensorPool
from selfspec.engine.protocols import Backend, Heads
from selfspec.engine.tree import Tree
from selfspec.planning.costs import Costs
from selfspec.planning.plan import Plan
from selfspec.system.machine import synchronize

SHORT = 8  # tokens of context
# A long context, and the tokens that read it: enough for attention to stand out against a pass.
CPU_TRIAL, GPU_TRIAL = (384, 4), (2000, 32)
SLOW_PASS = 0.06  # seconds; a slower model is measured at fewer sizes, so that loading stays quick
COMMIT = 1.5e-4  # seconds to accept and record a round, which is not timed here
STEADY = 1.1  # a best time counts as undisturbed if another is within this factor of it
MOST_TURNS, PATIENCE = 5, 2.0  # for getting steady times; the second in seconds
LOW_BIT_SIZES = [1, 2, 4, 8]
DRAFTED = Plan(levels=3, size=3, copied=3)


def best_times(turn: Callable[[], list[float]], repeats: int) -> list[float]:
    """The best of each time that `turn` takes. A busy machine gets more turns, as its costs plan every later round."""
    turns = [turn() for _ in range(repeats)]
    while True:
        columns = [sorted(column) for column in zip(*turns, strict=True)]
        steady = len(turns) > 1 and all(column[1] < STEADY * column[0] for column in columns)
        if steady or len(turns) >= MOST_TURNS or sum(map(sum, turns)) > PATIENCE:
            return [column[0] for column in columns]
        turns.append(turn())


def measure_costs(backend: Backend, adapter: Adapter | None, repeats: int) -> Costs:
    long, few = CPU_TRIAL if backend.parts.device.type == "cpu" else GPU_TRIAL
    long = min(long, backend.parts.position_limit or long)
    heads = backend.load_heads(adapter, [adapter.config.default_exit]) if adapter else None
    exits = heads.taps if heads else []
    with backend.lend_cache(1, long + 48, exits, trial=True) as cache, backend.autograd_off():
        return _measure(backend, heads, cache, long, few, repeats)


def _measure(backend: Backend, heads: Heads | None, cache: Any, long: int, few: int, repeats: int) -> Costs:
    """Real rounds on an empty cache, in turns. A trial is a chain of so many tokens, or 0 for the head's draft."""
    device, pool = backend.parts.device, ListPool if backend.traits.free_host_reads else TensorPool

    def run(tokens: int, context: int = SHORT, verify: bool = True) -> float:
        ones = torch.ones(1, tokens or DRAFTED.copied, dtype=torch.long, device=device)
        varied = ones.cumsum(1) * 397 % backend.parts.vocabulary_size  # equal tokens would all choose the same experts
        tree, done, inputs = Tree.of_chain(varied), 0, DraftInputs(ones, ones.float() / 2)
        cache.reserve([context], tokens or DRAFTED.size + 1)

        def work() -> None:
            nonlocal tree, done
            if not tokens:
                tree, done = cache.launch(draft_likely, heads, Roots(ones[:, :1], 1), DRAFTED, inputs, pool, reach=4)
            if verify:
                backend.verify(tree, cache, done)

        return _seconds(work, device)

    slow = min(run(1), run(1)) > SLOW_PASS
    if device.type != "cpu":
        sizes = [1, 8, 64] if slow else [1, 4, 8, 16, 32, 64]
    else:
        sizes = [1, 4, 6, 8, 12] if slow else [1, 2, 3, 4, 5, 6, 7, 8, 12, 16]
    short = dict.fromkeys([*sizes, few, *([4, 0] if heads else [])])
    trials = [*((tokens, SHORT) for tokens in short), (1, long), (few, long)]

    def turn() -> list[float]:
        times = [run(*trial) for trial in trials]
        if backend.low_bit:
            with backend.low_bit.in_use():
                times += map(run, LOW_BIT_SIZES)
        return [seconds + COMMIT for seconds in times]

    if cache.keeps_shapes:
        turn()  # records the graphs
    best = best_times(turn, repeats - slow) if repeats > 1 else turn()
    times, low_passes = dict(zip(trials, best, strict=False)), _rising(best[len(trials) :])

    passes = _rising([times[size, SHORT] for size in sizes])
    reading = max(times[1, long] - passes[0], 0) / long
    attending = max((times[few, long] - times[few, SHORT]) / long - reading, 0) / (few - 1)
    layer = passes[0] / (backend.parts.depth + 1)
    head = 0.0
    if heads:
        # The difference of two passes is noisy, so the draft's own time is a floor for it.
        alone = min(run(0, verify=False) for _ in range(3))
        level = min(max((times[0, SHORT] - times[4, SHORT]) / 3, alone / 4), alone / 2)
        head = max(level - heads.exits[0].layer * layer, level / 4)
    shared: dict[str, Any] = {"reading": reading, "attending": attending, "head": head}
    if low_passes:
        low_layer = layer * low_passes[0] / passes[0]
        shared["low_bit"] = Costs(tokens=LOW_BIT_SIZES, passes=low_passes, layer=low_layer, **shared)
    return Costs(tokens=sizes, passes=passes, layer=layer, **shared)


def _rising(passes: list[float]) -> list[float]:
    """A larger pass is never cheaper, so a smaller one that seems dearer was disturbed."""
    return list(itertools.accumulate(reversed(passes), min))[::-1]


def measure_matching(backend: Backend, picker: Picker) -> tuple[float, float]:
    """The seconds that matching on the device takes for the root, and for each further node."""
    device, vocabulary, (_, many) = backend.parts.device, backend.parts.vocabulary_size, GPU_TRIAL

    def best_time(cache: Any, nodes: int) -> float:
        tree = Tree.of_chain(torch.zeros(1, nodes, dtype=torch.long, device=device))
        logits = torch.arange(nodes * vocabulary, device=device).float().sin().view(1, nodes, -1)  # keeps the seed
        inputs = (tree, logits, picker, logits.exp() if picker.sampling else None, logits[:, 0] > 0, nodes - 1)
        return min(_seconds(lambda: cache.replay(match, *inputs), device) for _ in range(4))

    with backend.lend_cache(1, many, trial=True) as cache:
        one = best_time(cache, 1)
        return one, max(best_time(cache, many) - one, 0) / (many - 1)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start
