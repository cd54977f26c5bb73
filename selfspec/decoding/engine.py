"""What lasts from one call of `generate` to the next: the runner, the heads, their costs and their rounds."""

import threading
from collections import defaultdict
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import check_architecture
from selfspec.decoding.compiled import CompiledRound
from selfspec.decoding.fused_round import fuse_round
from selfspec.decoding.graphed import GraphedRound
from selfspec.decoding.matching import Picker
from selfspec.decoding.methods import Method
from selfspec.decoding.round import Round
from selfspec.decoding.static import StaticRound, bucket
from selfspec.decoding.tuning import Tuning, load_tuning, measure_costs, measure_matching, tuning_keys
from selfspec.drafting.costs import Costs, best_plan, predict_speedup, tree_plan
from selfspec.drafting.head_drafter import HeadDrafter, Heads
from selfspec.drafting.likely import Plan
from selfspec.drafting.list_pool import ListPool
from selfspec.drafting.prices import Corrections
from selfspec.drafting.sequoia import fastest_tree, star, tree_depth
from selfspec.errors import SelfSpecError
from selfspec.runtime.changes import Snapshot
from selfspec.runtime.fused import FusedRunner
from selfspec.runtime.locks import Lock
from selfspec.runtime.native import NativeRunner
from selfspec.runtime.packing import is_packed
from selfspec.runtime.passes import Passes
from selfspec.runtime.probe import choose_runner
from selfspec.runtime.recording import open_recorder

CPU_LIMITS = Plan(levels=6, width=1, size=15, copied=15)


class Engine:
    def __init__(self, runner: NativeRunner, adapter: Adapter | None, compile: bool | None = None) -> None:
        """`compile` as in `from_pretrained`: None replays graphs on CUDA, True compiles them first, False is eager."""
        self.adapter, self.compile, self.compiled = adapter, compile, bool(compile)
        self.rounds_prompts = False  # whether the CPU kernel may read them in 16 bits
        self.lock = Lock()  # calls share the draft vocabulary, the graphs' buffers and offload hooks
        self._compile_failure = threading.Event()
        self.key = ""
        self._fit(runner)

    def follow_model(self) -> None:
        """Starts afresh if the user has changed the base since the last call."""
        if self._snapshot.is_stale():
            model = self.runner.anatomy.model
            if self.adapter:
                check_architecture(self.adapter.config.base, model.config)
            self._rounds.clear()
            self._fit(choose_runner(model, triton=self.compile is None))

    @torch.inference_mode(False)  # later calls may be outside it
    def _fit(self, runner: NativeRunner) -> None:
        model = runner.anatomy.model
        self.runner, self.vocabulary_size = runner, runner.vocabulary_size
        self.heads = Heads(runner, self.adapter) if self.adapter else None
        # An accelerator stalls whenever the host reads it, so its rounds never stop early.
        self.fixed_shapes = self.compiled or runner.device.type != "cpu"
        self.recorder = None if self.compile is False else open_recorder(model, runner.device)
        self._owns_model = is_packed(model)
        self._rounds: dict[tuple[tuple[int, ...], bool, bool], Round] = {}
        self._matching_costs: dict[Hashable, tuple[float, float]] = {}
        key, shared = tuning_keys(
            runner, self.adapter, "graphs" if self.recorder and not self.compiled else self.compiled
        )
        exits = list(self.adapter.heads) if self.adapter else []
        stored = load_tuning(key, exits) or (load_tuning(shared, exits) if shared != key else None)
        self.apply(self.tuning if key == self.key else stored or self.measure())
        always_calls_layers = not (self.fixed_shapes or self._owns_model)
        self.key, self._snapshot = key, Snapshot(model, runner.anatomy.layers if always_calls_layers else None)

    def measure(self, repeats: int = 2) -> Tuning:
        """Times this machine, and picks the exit that it favours."""
        exits = self.adapter.exits if self.adapter else []
        with self.autograd_off():
            costs = measure_costs(self._trial_round([exit.layer for exit in exits[:1]]), repeats)
        speedups = [predict_speedup(costs, exit, best_plan(costs, exit)) for exit in exits]
        # The adapter's own choice stands unless another is clearly better here.
        better = [
            (speedup, exit.layer)
            for speedup, exit in zip(speedups, exits, strict=True)
            if speedup > 1.03 * speedups[0]
        ]
        return Tuning(costs=costs, exit_layer=max(better)[1] if better else exits[0].layer if exits else 0)

    def apply(self, tuning: Tuning) -> None:
        self.tuning, self.costs, self.exit_layer = tuning, tuning.costs, tuning.exit_layer
        self.exit = (
            next(exit for exit in self.adapter.exits if exit.layer == self.exit_layer) if self.adapter else None
        )
        # Only the kernel gives a token the same bits in any tree. Elsewhere the clock could tip a near-tie.
        follows_clock = isinstance(self.runner, FusedRunner) and not self.fixed_shapes
        self.corrections: defaultdict[int, Corrections] | None = defaultdict(Corrections) if follows_clock else None

    def costs_with(self, picker: Picker | None) -> Costs:
        """Adds what matching takes on an accelerator, which is timed when a kind of sampling is first used."""
        if picker is None or self.runner.device.type == "cpu":
            return self.costs
        if picker.kind not in self._matching_costs:
            self._matching_costs[picker.kind] = measure_matching(self._trial_round([]), picker)
        return self.costs.plus(*self._matching_costs[picker.kind])

    def autograd_off(self) -> AbstractContextManager[None]:
        """Inference mode is quicker, but would taint any buffer that a user's model creates on the way."""
        return torch.inference_mode() if self._owns_model else torch.no_grad()

    def round_for(self, method: Method) -> Round:
        exits = [self.exit_layer] if self.adapter and method.name != "off" else []
        if method.name not in ("auto", "off") and not self.adapter:
            raise SelfSpecError(
                f"speculation={method.name!r} drafts with an exit head, and this model has none. "
                "Make one with `selfspec train`, or use speculation='auto', which can draft by copying."
            )
        if method.name == "specinfer" and self.adapter:
            exits += [exit.layer for exit in self.adapter.exits if exit.layer != self.exit_layer]
            exits = exits[: method.width]
        prefix_only = method.name == "spectr-gbv"
        if (key := (tuple(exits), prefix_only, method.is_sampled)) not in self._rounds:
            round = self._eager_round(exits, prefix_only)
            # A sampled tree changes shape from round to round.
            self._rounds[key] = round if method.is_sampled else self._with_fewer_launches(round, self.compiled)
        return self._rounds[key]

    def _trial_round(self, exits: list[int]) -> Round:
        """For timing many shapes, which would take minutes to compile."""
        return self._with_fewer_launches(self._eager_round(exits), compiled=False)

    def _with_fewer_launches(self, eager: Round, compiled: bool) -> Round:
        # MPS has no graphs to replay, but keeps a plan for every shape that it has seen.
        if not (compiled or self.recorder or self.runner.device.type == "mps"):
            return eager
        static = CompiledRound(eager, self._compile_failure) if compiled else StaticRound(eager)
        return GraphedRound(static, self.recorder) if self.recorder else static

    def _eager_round(self, exits: list[int], prefix_only: bool = False) -> Round:
        drafter = HeadDrafter(self.heads, exits, prefix_only) if self.heads and exits else None
        passes = Passes(self.runner, exits)
        return Round(passes, drafter) if self.fixed_shapes else fuse_round(Round(passes, drafter, ListPool))

    def shape_for(
        self, method: Method, costs: Costs, batch: int, context: int, sampling: bool
    ) -> tuple[Plan, tuple[int, ...]]:
        """The bounds of the method's rounds, and the parents of its tree if it draws a static one."""
        if method.name == "off":
            return Plan(), ()
        if method.name == "auto":
            return self._auto_limits(method, costs, batch, bucket(context)), ()
        if method.name == "sequoia":
            shape = self._sequoia_shape(method, batch, sampling)
            return Plan(tree_depth(shape), 1, len(shape) - 1), shape
        assert method.size and method.length
        plan = tree_plan(method.size, method.length, method.width)
        return plan, star(plan.levels, plan.width) if method.name == "block" and plan.width > 1 else ()

    def _auto_limits(self, method: Method, costs: Costs, batch: int, context: int) -> Plan:
        limits = CPU_LIMITS if self.exit else replace(CPU_LIMITS, levels=0)
        if self.fixed_shapes and self.exit:
            tuned = self.tuning.plan if batch == 1 else None
            limits = tuned or best_plan(costs, self.exit, batch, context, method.size or 63, method.length or 6)
            limits = replace(limits, copied=min(limits.size, 8))
        elif self.fixed_shapes:
            step = costs.verify(1, batch, context)
            cheap = [size for size in (3, 7) if costs.verify(size + 1, batch, context) < 1.3 * step]
            limits = Plan(size=max(cheap, default=1), copied=7)
        size = min(limits.size, method.size or limits.size)
        length = min(size, method.length or size)
        return Plan(
            min(limits.levels, length), min(limits.width, method.width or size), size, min(limits.copied, length)
        )

    def _sequoia_shape(self, method: Method, batch: int, sampling: bool) -> tuple[int, ...]:
        assert self.exit is not None
        rates = (self.exit.sampled_rates if sampling else self.exit.greedy_rates)[: method.width]

        def cost(size: int, depth: int) -> float:
            if method.size and size < method.size:  # a size that was asked for is kept if any tree can have it
                return 1e9 / size
            return self.costs.round(tree_plan(size, depth), self.exit_layer, batch)

        return fastest_tree(rates, cost, method.size or (31 if self.fixed_shapes else 15), method.length or 6)
