"""The CPU kernel's backend. The model's own modules are traced into programs, and a pass runs each in one call.

Streaming the weights empties the CPU's caches, so any small tensor operation between two matmuls would start cold.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from selfspec.backends.cpu.cache import RECENT, VIEW_FROM, KernelCache, kernel_cache
from selfspec.backends.cpu.kernel.interface import ENUMS, check, ffi, pointer
from selfspec.backends.cpu.kernel.library import call_settings, load_library
from selfspec.backends.cpu.kernel.programs import Program
from selfspec.backends.cpu.kernel.tracing import Tracer
from selfspec.backends.cpu.layers import TracedToken
from selfspec.backends.cpu.packed import PackedBackend, matmuls_of
from selfspec.backends.cpu.packing import is_packed
from selfspec.backends.cpu.rotations import Rotations
from selfspec.decoding.backend import Options, Precision
from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import PassLayout, Tree
from selfspec.hf.parts import ModelParts

Taps = tuple[int, ...]


class CpuBackend(PackedBackend):
    description = "on the CPU kernel"

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return is_packed(parts.model) and load_library() is not None

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.rotations = Rotations(parts)
        super().__init__(parts, options)
        self.traits = replace(
            self.traits,
            same_bits_in_any_tree=True,
            traces=True,
            draft_context=ENUMS.SPAN + RECENT,
            tuning_key=("FusedRunner", False),
        )
        self._programs: dict[Hashable, Program] = {}

    def trace(self, step: Callable[..., Tensor | None], *arguments: object) -> Program:
        """The program that does `step(token, *arguments)` for each token, and gives out its result."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), Tracer() as tracer:
            return tracer.program(step(TracedToken(tracer, self.parts, self.rotations), *arguments))

    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        self.rotations.follow_model()  # a call starts here
        return kernel_cache(self.parts, rows, slots, taps, heads)

    def run(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> Tensor:
        if cache.recurrent:
            cache.recurrent.begin_text(layout.positions)
        text = KernelPass(self, [(cache, tokens, None, layout.positions[:, 0].tolist())])
        with matmuls_of(precision):
            self._run_layers(text, [0])
        return cache.read_state(FINAL, layout.slots)

    def trunk(self, tree: Tree, cache: KVCache, start: int, depth: int) -> None:
        KernelPass.over(self, [(tree, cache)]).run(self.trunk_program(cache.taps, depth), [start])

    def trunk_program(self, taps: Sequence[int], depth: int) -> Program:
        return self._program(_trunk, tuple(taps), depth)

    def verify(self, tree: Tree, cache: KVCache, exited: int = 0, *, precision: Precision = Precision.EXACT) -> Tensor:
        with matmuls_of(precision):
            return self.verify_each([(tree, cache, exited)])[0]

    def verify_each(self, rounds: Sequence[tuple[Tree, KVCache, int]]) -> list[Tensor]:
        if len({tuple(cache.taps) for _, cache, _ in rounds}) != 1:  # their programs differ
            return super().verify_each(rounds)
        trees = KernelPass.over(self, [(tree, cache) for tree, cache, _ in rounds])
        self._run_layers(trees, [exited for *_, exited in rounds])
        logits = trees.run(self._program(_logits))
        parts = logits.split([tree.tokens.numel() for tree, *_ in rounds]) if len(rounds) > 1 else [logits]
        return [part.view(*tree.tokens.shape, -1) for part, (tree, *_) in zip(parts, rounds, strict=True)]

    def _run_layers(self, tokens: "KernelPass", exited: list[int]) -> None:
        if taps := tuple(tokens.caches[0].taps):
            tokens.run(self.trunk_program(taps, max(taps)), exited)
        tokens.run(self._program(_rest, taps))

    def _program(self, step: Callable[..., Tensor | None], *arguments: Hashable) -> Program:
        if (key := (step, *arguments)) not in self._programs:
            self._programs[key] = self.trace(step, *arguments)
        return self._programs[key]


class KernelPass:
    """Trees or texts over one cache or several, as C takes them. Each has its tokens, parents and rows' lengths."""

    def __init__(self, backend: CpuBackend, parts: Sequence[tuple[KVCache, Tensor, Tensor | None, list[int]]]) -> None:
        self.caches = [cast(KernelCache, cache) for cache, *_ in parts]
        self._is_text = parts[0][2] is None
        self._kept = []
        rows = []
        extent = 0
        for cache, (_, tokens, parents, lengths) in zip(self.caches, parts, strict=True):
            (count, nodes) = tokens.shape
            longest = max(lengths)
            if longest + nodes > cache.capacity or count != len(cache.rows) or min(lengths) < 0:
                raise RuntimeError("The pass does not fit the cache.")  # C would not notice
            self._kept.append(arrays := [part.contiguous() for part in (tokens, parents) if part is not None])
            starts = [ffi.cast("i64 *", pointer(array, (count, nodes), torch.long)) for array in arrays]
            # A plain step notes nothing, so that `off` pays nothing for drafts.
            notes = bool(backend.low_bit) and longest + nodes >= VIEW_FROM and nodes > 1 and not cache.recent
            view = (notes, cache.recent, bool(cache.recent))
            extent = max(extent, longest + nodes)
            for row, length in enumerate(lengths):
                own = (*(start + row * nodes for start in starts), ffi.NULL)[:2]
                rows.append((ffi.NULL, row, length, 0, nodes, 0, *own, *view))
        self._sequences = ffi.new("Sequence[]", rows)
        table = backend.rotations.up_to(extent)
        self._kept.append([table])
        fields = [self._sequences, len(rows), backend.parts.vocabulary_size, pointer(table, table.shape)]
        self._struct = ffi.new("Pass *", fields)

    @classmethod
    def over(cls, backend: CpuBackend, trees: Sequence[tuple[Tree, KVCache]]) -> "KernelPass":
        parts = [(cache, tree.tokens, tree.parents, cast(KernelCache, cache).committed) for tree, cache in trees]
        return cls(backend, parts)

    def run(self, program: Program, starts: Sequence[int] = (), firsts: Sequence[int] = ()) -> Tensor:
        """Over each cache's nodes from its start on. A row sees no slot below its first. Gives [tokens, size]."""
        place = count = 0
        for cache, start in zip(self.caches, starts or [0] * len(self.caches), strict=True):
            buffers = cache.buffers(program, 0 if self._is_text else self._sequences[place].nodes)
            for row in self._sequences[place : (place := place + len(cache.rows))]:
                row.buffers = buffers
                row.start = max(start, -row.length)
                row.first = firsts[row.row] if firsts else 0
                count = count + row.nodes - row.start
        output = torch.empty(count, program.output_size, dtype=torch.float32, device="cpu")
        self._struct.output = pointer(output, output.shape)
        (threads, precision) = call_settings()
        precision = precision if self._is_text or precision == ENUMS.UNROUNDED else ENUMS.IN_ORDER
        check(load_library().run_program(program.struct, self._struct, threads, precision))
        return output


def _trunk(token: TracedToken, taps: Taps, depth: int) -> None:
    hidden = token.embed()
    start = 0
    for stop in sorted(tap for tap in taps if tap <= depth):
        hidden = token.layers(token.parts.layers[start:stop], start, hidden)
        start = stop
        token.keep_state(1 + taps.index(stop), hidden)


def _rest(token: TracedToken, taps: Taps) -> None:
    start = max(taps, default=0)
    hidden = token.state(1 + taps.index(start)) if taps else token.embed()
    token.keep_state(FINAL, token.layers(token.parts.layers[start:], start, hidden))


def _logits(token: TracedToken) -> Tensor:
    parts = token.parts
    return parts.shape_logits(parts.lm_head(token.traceable(parts.norm)(token.state(FINAL))))
