"""What lasts from one call of `generate` to the next: the backend, the heads, and their costs on this machine."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter
from selfspec.adapter.hub import find_bundled
from selfspec.backends.choosing import choose_backend
from selfspec.decoding.backend import Backend, Options
from selfspec.decoding.decoder import Acceptor, Drafter
from selfspec.decoding.text import Noise, Text
from selfspec.drafting.base import Setup
from selfspec.drafting.costs import Tuning
from selfspec.drafting.ngram import Answers
from selfspec.drafting.planner import Corrections
from selfspec.errors import SelfSpecError, first_line
from selfspec.heads.drafting import HeadLoader, HeadSet
from selfspec.heads.kinds import find_shipped_head
from selfspec.hf.changes import Snapshot
from selfspec.loading.fine_tunes import needs_peft
from selfspec.runtime.memory import Memory
from selfspec.runtime.methods import Choice
from selfspec.runtime.room import CacheSize, NoMemoryError, is_out_of_memory
from selfspec.runtime.tuning import (
    find_tuning,
    keep_costs,
    measure_matching,
    measure_tuning,
    tuning_keys,
)
from selfspec.utils.locks import Lock
from selfspec.utils.machine import fit_threads, free_memory

logger = logging.getLogger(__name__)


SPARED = 0.5  # of the memory that was free at the start, which idle backends must leave free
SMALL_CACHE = 16_000_000  # bytes; for a smaller one it is not worth asking how much memory is free


@dataclass
class TunedBackend:
    """How the model runs under one choice of its peft adapters."""

    backend: Backend
    loader: HeadLoader | None
    key: str  # of its tuning
    tuning: Tuning
    corrections: defaultdict[int, Corrections] = field(default_factory=lambda: defaultdict(Corrections))
    matching_costs: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    cache_sizes: dict[tuple[int, ...], CacheSize] = field(default_factory=dict)  # by the taps


class Runtime:
    def __init__(
        self,
        backend: Backend,
        adapter: Adapter | None,
        options: Options,
        tuned: Any = None,
        remember: bool | None = False,
        shipped: HeadSet | None = None,
        get_tokenizer: Callable[[], Any] | None = None,
    ) -> None:
        """`tuned` is the PeftModel around the backend's model, and `shipped` the head among the model's own files."""
        self.heads = adapter.head_set if adapter else shipped
        self.adapter = adapter
        self.options = options
        self.tuned = tuned
        self.remember = remember
        self.lock = Lock()  # calls share the draft vocabulary, the graphs' scratch memory and offload hooks
        self.watch_prefill: Callable[[int, int], None] | None = None  # is told the tokens done, and those in all
        self._get_tokenizer = get_tokenizer
        self._own = (self.adapter, self.heads)
        self._noticed: set[str] = set()
        self._tunings: dict[str, Tuning] = {}
        self._backends: dict[Hashable, TunedBackend]  # by model, adapters and heads, least recently used first
        self._active: TunedBackend
        self._snapshots: dict[Any, Snapshot]  # by the model
        self._spared: float
        self._start(backend)

    @classmethod
    def open(
        cls,
        model: Any,
        adapter: Adapter | None,
        options: Options,
        tuned: Any = None,
        remember: bool | None = False,
        place: dict[str, Any] | None = None,
        get_tokenizer: Callable[[], Any] | None = None,
    ) -> "Runtime":
        """With no adapter given, a bundled one serves if it was made for this model or its base, or else the
        head that the model ships with. `place` has the arguments with which its files were found.
        """
        fit_threads()
        with _as_a_backend_runs(tuned):
            backend = choose_backend(model, options)
            adapter = adapter or find_bundled(backend.parts)
            shipped = None if adapter else find_shipped_head(backend.parts, place or {})
            return cls(backend, adapter, options, tuned, remember, shipped, get_tokenizer)

    @property
    def backend(self) -> Backend:
        return self._active.backend

    @property
    def loader(self) -> HeadLoader | None:
        return self._active.loader

    @property
    def key(self) -> str:
        return self._active.key

    @property
    def tuning(self) -> Tuning:
        return self._active.tuning

    def draft_with(self, adapter: Adapter | None) -> None:
        """From the next call on, with this adapter's head. None is the head that the model was loaded with."""
        self.adapter, self.heads = (adapter, adapter.head_set) if adapter else self._own

    def follow_model(self) -> None:
        """Starts afresh if the user has changed the model since the last call. A switch of adapters loses nothing."""
        self._follow(self.backend.parts.model)

    def switch_model(self, model: Any, tuned: Any) -> None:
        """To one that shares the first one's weights, under the PeftModel `tuned` or none. A switch loses nothing."""
        with _as_a_backend_runs(tuned):
            self._follow(model)
        self.tuned = tuned

    def drop_model(self, model: Any) -> None:
        """Lets go of one that was switched to, and is not the present one."""
        self._snapshots.pop(model, None)
        self._backends = {key: kept for key, kept in self._backends.items() if kept.backend.parts.model is not model}
        self.forget()

    def _follow(self, model: Any) -> None:
        if model not in self._snapshots:
            self._add(self._tune(choose_backend(model, self.options)))
        elif self._snapshots[model].is_stale():
            if self.adapter:
                check_architecture(self.adapter.config.base, model.config)
            self._start(choose_backend(model, self.options))
        elif self.memory.is_stale():
            self.forget()
        adapters = (model, self._snapshots[model].active_adapters())
        active = (adapters, id(self.adapter))  # which an entry's loader keeps alive
        if self._backends.get(active) is not self._active:
            self._make_room(active)
            kept = self._backends.pop(active, None)
            self._active = self._backends[active] = kept or self._tune(choose_backend(model, self.options))
        self.memory.switch(adapters)

    def forget(self) -> None:
        with self.lock:
            self.memory = Memory(self.backend.parts, self.remember, self.notice, self._get_tokenizer)

    def cache_size(self, taps: Sequence[int]) -> CacheSize:
        sizes = self._active.cache_sizes
        if tuple(taps) not in sizes:
            sizes[tuple(taps)] = CacheSize.measure(self.backend, taps)
        return sizes[tuple(taps)]

    def require_room(self, lengths: list[int], taps: Sequence[int]) -> None:
        """For a cache with such rows. A system grants more pages than it has, and kills the process that uses them."""
        device = self.backend.parts.device
        if device.type != "cpu" or (size := self.cache_size(taps).of(lengths)) < SMALL_CACHE:
            return
        free = free_memory(device)
        if size > free + self.memory.prefixes.size:
            raise NoMemoryError.because(f"its cache takes {size / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free")
        if size > free:
            self._drop_caches()

    @contextmanager
    def surviving_exhaustion(self) -> Iterator[None]:
        """Turns any allocator's failure into a NoMemoryError, and frees what it can for the next call."""
        try:
            yield
        except Exception as error:
            if isinstance(error, NoMemoryError) or not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # or whoever holds the error would hold the cache
            self._drop_caches()
            raise NoMemoryError.because(first_line(error)) from error

    def _drop_caches(self) -> None:
        """Those that no call is using."""
        self.memory.prefixes.clear()
        for state in self._backends.values():
            state.backend.idle_caches.clear()

    def _make_room(self, active: Hashable) -> None:
        for adapters, state in self._backends.items():
            if free_memory(state.backend.parts.device) >= self._spared:
                return
            if adapters != active:
                state.backend.release()
                state.loader = HeadLoader(state.backend, state.loader.heads) if state.loader else None

    def _start(self, backend: Backend) -> None:
        first = self._tune(backend)
        self._backends = {}
        self._snapshots = {}
        self._add(first)
        self.forget()
        self._spared = SPARED * free_memory(backend.parts.device)

    def _add(self, state: TunedBackend) -> None:
        parts = state.backend.parts
        self._active = state
        snapshot = Snapshot(parts.model, parts.layers if state.backend.traits.calls_every_module else None)
        self._snapshots[parts.model] = snapshot
        self._backends[(parts.model, snapshot.active_adapters()), id(self.adapter)] = state

    def _tune(self, backend: Backend) -> TunedBackend:
        if self.adapter:
            self.adapter.check(backend.parts)
        if notice := backend.notice:
            self.notice(notice)
        keys = tuning_keys(backend, self.heads)
        loader = HeadLoader(backend, self.heads) if self.heads else None
        if (key := keys[0]) not in self._tunings:
            stored = find_tuning(keys, [spec.layer for spec in self.heads.specs] if self.heads else [])
            self._tunings[key] = stored or keep_costs(key, measure_tuning(backend, loader))
        return TunedBackend(backend, loader, key, self._tunings[key])

    def measure(self, repeats: int = 2) -> Tuning:
        return measure_tuning(self.backend, self.loader, repeats)

    def apply(self, tuning: Tuning) -> None:
        self._active.tuning = self._tunings[self.key] = tuning
        self._active.corrections.clear()

    def check(self, choice: Choice) -> None:
        if choice.method.needs_head and not self.heads:
            raise SelfSpecError(
                f"speculation={choice.name!r} drafts with a head, and this model has none. "
                "Make one with `selfspec train`, or use speculation='auto', which can draft by n-gram lookup."
            )

    @property
    def default_taps(self) -> list[int]:
        """Of the head that `auto` drafts with."""
        return self.loader.load([self.tuning.exit_layer]).taps if self.loader else []

    def prepare(self, choice: Choice, text: Text, answers: Answers | None = None) -> tuple[Drafter, Acceptor]:
        """N-gram lookup drafts from the text, and from `answers`."""
        request = text.request
        noise = text.noise
        state = self._active
        acceptor = choice.method.acceptor(text, self.backend)
        tuning = self.tuning
        if request.generator:  # which nothing else draws from, so any call may draw ahead
            sizes = (len(text.rows), self.backend.parts.vocabulary_size)
            text.noise = noise or Noise(*sizes, request.input_ids.device, text.device, request.generator)
        if acceptor.notice:
            self.notice(acceptor.notice)
        if (picker := acceptor.picker) and text.device.type != "cpu":  # timed when a kind of sampling is first used
            if picker.kind not in state.matching_costs:
                state.matching_costs[picker.kind] = measure_matching(self.backend, picker)
            tuning = tuning.model_copy(update={"costs": tuning.costs.plus(*state.matching_costs[picker.kind])})
        corrections = state.corrections if self.backend.traits.same_bits_in_any_tree else None
        setup = Setup(self.backend, self.loader, tuning, corrections, text, choice.shape, answers)
        return choice.method.drafter(setup), acceptor

    def notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            logger.warning(message)


def _as_a_backend_runs(tuned: Any) -> AbstractContextManager[Any]:
    """Without a method that only peft's own `generate` applies."""
    return tuned.disable_adapter() if tuned and needs_peft(tuned) else nullcontext()
