"""The CPU kernel's backend. The model's own modules are traced into programs, and a pass runs each in one call.

Streaming the weights empties the CPU's caches, so any small tensor operation between two matmuls would start cold.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from selfspec.backends.cpu.cache import RECENT, VIEW_FROM, JoinedCache, KernelCache
from selfspec.backends.cpu.kernel.interface import ENUMS, check, count_threads, ffi, pointer
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.programs import Program
from selfspec.backends.cpu.kernel.tracing import Tracer
from selfspec.backends.cpu.layers import TracedToken
from selfspec.backends.cpu.packed import PackedBackend
from selfspec.backends.cpu.packing import is_packed
from selfspec.backends.cpu.rotations import Rotations
from selfspec.backends.traced import TracingBackend
from selfspec.decoding.backend import Options, Piece, Precision, Traits
from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import PassLayout, Tree
from selfspec.hf.parts import ModelParts

Taps = tuple[int, ...]
PRECISIONS = {Precision.EXACT: ENUMS.IN_ORDER, Precision.ROUNDED: ENUMS.ROUNDED, Precision.UNROUNDED: ENUMS.UNROUNDED}


class CpuBackend(PackedBackend, TracingBackend):
    """Its 4-bit twin runs the very same programs, over the copies of their matrices."""

    description = "on the CPU kernel"

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return is_packed(parts.model) and load_library() is not None

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.rotations = Rotations(parts)
        self._programs: dict[Hashable, Program] = {}
        super().__init__(parts, options)

    def _own_traits(self) -> Traits:
        return replace(
            super()._own_traits(),
            same_bits_in_any_tree=True,
            reads_rows_apart=True,
            traces=True,
            draft_context=ENUMS.SPAN + RECENT,
            tuning_key=("cpu",),
        )

    def trace(self, step: Callable[..., Tensor | None], *arguments: object) -> Program:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), Tracer() as tracer:
            return tracer.program(step(TracedToken(tracer, self.parts, self.rotations), *arguments))

    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        self.rotations.follow_model()  # a call starts here
        return KernelCache(self.parts, rows, slots, taps, heads)

    def run_body(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        if cache.recurrent:
            cache.recurrent.begin_text(layout.positions)
        self._run_body(self._plain_pass(tokens, layout, cache, precision), [0])

    def run_tail(
        self, tokens: Tensor, layout: PassLayout, cache: KVCache, *, precision: Precision = Precision.EXACT
    ) -> None:
        self._run_tail(self._plain_pass(tokens, layout, cache, precision))

    def trunk(self, tree: Tree, cache: KVCache, start: int, depth: int) -> None:
        self.tree_pass(tree, cache).run(self.trunk_program(cache.taps, depth), [start])

    def trunk_program(self, taps: Sequence[int], depth: int) -> Program:
        return self._program(_trunk, tuple(taps), depth)

    def join(self, caches: Sequence[KVCache]) -> KVCache:
        return JoinedCache(cast(Sequence[KernelCache], caches))

    def tree_pass(self, tree: Tree, cache: KVCache) -> "KernelPass":
        return KernelPass(self, [self._segment(tree, cache)])

    def text_pass(self, ends: list[int], cache: KVCache) -> "KernelPass":
        no_tokens = torch.empty(len(cache.rows), 0, dtype=torch.long, device="cpu")
        return KernelPass(self, [Segment(cache, no_tokens, None, ends)])

    def committed(self, cache: KVCache) -> list[int]:
        return cast(KernelCache, cache).committed

    def verify(self, tree: Tree, cache: KVCache, exited: int = 0, *, precision: Precision = Precision.EXACT) -> Tensor:
        nodes = KernelPass(self, [self._segment(tree, cache)], precision)
        self._run_body(nodes, [exited])
        return self._finish(nodes, tree)

    def verify_beside(self, piece: Piece, tree: Tree, cache: KVCache, exited: int = 0) -> Tensor:
        if piece.cache.taps != cache.taps:  # their programs differ
            return super().verify_beside(piece, tree, cache, exited)
        nodes = self._segment(tree, cache)
        text = Segment(piece.cache, torch.tensor([piece.text[piece.start :]], device="cpu"), None, [piece.start])
        self._run_body(KernelPass(self, [nodes, text]), [exited, 0])
        return self._finish(KernelPass(self, [nodes]), tree)

    def _finish(self, nodes: "KernelPass", tree: Tree) -> Tensor:
        """Returns the logits. Those past a row's end are left unset."""
        if nodes.caches[0].has_tail:
            self._run_tail(nodes)
        logits = nodes.run(self._program(_logits))
        if not tree.ends:
            return logits.view(*tree.tokens.shape, -1)
        padded = logits.new_empty(*tree.tokens.shape, logits.shape[1])
        for row, own in zip(padded, logits.split(list(tree.ends)), strict=True):
            row[: len(own)] = own
        return padded

    def _segment(self, tree: Tree, cache: KVCache) -> "Segment":
        return Segment(cache, tree.tokens, tree.parents, self.committed(cache), tree.ends)

    def _plain_pass(self, tokens: Tensor, layout: PassLayout, cache: KVCache, precision: Precision) -> "KernelPass":
        return KernelPass(self, [Segment(cache, tokens, None, layout.positions[:, 0].tolist())], precision)

    def _run_body(self, tokens: "KernelPass", exited: list[int]) -> None:
        cache = tokens.caches[0]
        taps = tuple(cache.taps)
        if taps:
            tokens.run(self.trunk_program(taps, max(taps)), exited)
        tokens.run(self._program(_body, taps, cache.tail, cache.tail_state))

    def _run_tail(self, tokens: "KernelPass") -> None:
        cache = tokens.caches[0]
        tokens.run(self._program(_tail, cache.tail, cache.tail_state))

    def _program(self, step: Callable[..., Tensor | None], *arguments: Hashable) -> Program:
        key = (step, *arguments)
        if key not in self._programs:
            self._programs[key] = self.trace(step, *arguments)
        return self._programs[key]


class Segment(NamedTuple):
    """This is one cache's part of a pass."""

    cache: KVCache
    tokens: Tensor  # [rows, nodes]
    parents: Tensor | None  # None for plain text
    lengths: list[int]  # of each row, before these tokens
    ends: tuple[int, ...] = ()  # as a tree's


class _Row(NamedTuple):
    cache: KernelCache  # that holds it
    segment: int
    place: int  # among its segment's rows
    nodes: int  # of its segment's tree, and 0 for plain text


class KernelPass:
    """It holds trees or texts over one cache or several, as C takes them."""

    def __init__(
        self, backend: CpuBackend, segments: Sequence[Segment], precision: Precision = Precision.EXACT
    ) -> None:
        self.caches = [cast(KernelCache, segment.cache) for segment in segments]
        self._precision = PRECISIONS[precision]
        self._in_4_bits = backend.in_4_bits
        self._kept: list[Tensor] = []  # the structs point into these
        self._rows: list[_Row] = []
        rows = []
        extent = 0
        for number, (_, tokens, parents, lengths, ends) in enumerate(segments):
            count, nodes = tokens.shape
            first_token = self._address(tokens, tokens.shape)
            first_parent = None if parents is None else self._address(parents, tokens.shape)
            is_plain_step = nodes == 1 and parents is not None  # it notes nothing, so `off` pays nothing for drafts
            for place, ((cache, row), length) in enumerate(zip(self.caches[number].places(), lengths, strict=True)):
                end = length + nodes
                size = ends[place] if ends else nodes
                if end > cache.capacity or count != len(lengths) or length < 0 or size > nodes:
                    raise RuntimeError("The pass does not fit the cache.")  # C would not notice
                extent = max(extent, end)
                notes_masses = bool(backend.low_bit) and end >= VIEW_FROM and not (is_plain_step or cache.recent)
                view = (notes_masses, cache.recent, 1 if cache.recent else 0)
                own_tokens = first_token + place * nodes
                own_parents = ffi.NULL if first_parent is None else first_parent + place * nodes
                rows.append((ffi.NULL, row, length, 0, size, 0, own_tokens, own_parents, *view))
                self._rows.append(_Row(cache, number, place, 0 if parents is None else nodes))
        self._sequences = ffi.new("Sequence[]", rows)
        table = backend.rotations.up_to(extent)
        self._kept.append(table)
        fields = [self._sequences, len(rows), backend.parts.vocabulary_size, pointer(table, table.shape)]
        self._struct = ffi.new("Pass *", fields)

    def _address(self, numbers: Tensor, shape: torch.Size) -> Any:
        numbers = numbers.contiguous()
        self._kept.append(numbers)
        return ffi.cast("i64 *", pointer(numbers, shape, torch.long))

    def run(self, program: Program, starts: Sequence[int] = (), firsts: Sequence[int] = ()) -> Tensor:
        """Does what `ProgramPass.run` describes."""
        count = 0
        for sequence, row in zip(self._sequences, self._rows, strict=True):
            sequence.buffers = row.cache.buffers(program, row.nodes)
            sequence.start = max(starts[row.segment] if starts else 0, -sequence.length)
            sequence.first = firsts[row.place] if firsts else 0
            count += sequence.nodes - sequence.start
        output = torch.empty(count, program.output_size, dtype=torch.float32, device="cpu")
        self._struct.output = pointer(output, output.shape)
        struct = program.struct_in_4_bits if self._in_4_bits else program.struct
        check(load_library().run_program(struct, self._struct, count_threads(), self._precision))
        return output


def _trunk(token: TracedToken, taps: Taps, depth: int) -> None:
    hidden = token.embed()
    start = 0
    for stop in sorted(tap for tap in taps if tap <= depth):
        hidden = token.layers(token.parts.layers[start:stop], start, hidden)
        start = stop
        token.keep_state(1 + taps.index(stop), hidden)


def _body(token: TracedToken, taps: Taps, tail: int, tail_state: int) -> None:
    layers = token.parts.layers
    start = max(taps, default=0)
    hidden = token.state(1 + taps.index(start)) if taps else token.embed()
    hidden = token.layers(layers[start:tail], start, hidden)
    token.keep_state(tail_state, hidden)
    token.layers(layers[tail : tail + 1], tail, hidden)  # all but its keys and values falls away


def _tail(token: TracedToken, tail: int, tail_state: int) -> None:
    token.stores_entries = False
    token.keep_state(FINAL, token.layers(token.parts.layers[tail:], tail, token.state(tail_state)))


def _logits(token: TracedToken) -> Tensor:
    parts = token.parts
    return parts.shape_logits(parts.lm_head(token.traceable(parts.norm)(token.state(FINAL))))
