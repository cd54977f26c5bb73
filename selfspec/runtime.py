"""What lasts from one call of `generate` to the next: the backend, the adapter, and their costs on this machine."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import check_architecture
from selfspec.adapter.hub import find_bundled
from selfspec.adapter.native import find_native
from selfspec.backends.choosing import choose_backend
from selfspec.backends.modules import Options
from selfspec.drafters.setup import Setup
from selfspec.engine.protocols import Acceptor, Backend, Drafter
from selfspec.engine.text import Text
from selfspec.errors import SelfSpecError
from selfspec.measuring import measure_costs, measure_matching
from selfspec.memory.recall import Memory
from selfspec.methods import Choice
from selfspec.models.changes import Snapshot
from selfspec.models.fine_tunes import needs_peft
from selfspec.planning.cost_model import Corrections
from selfspec.planning.costs import best_exit
from selfspec.planning.tuning import Tuning, find_tuning, keep_costs, tuning_keys
from selfspec.system.cores import fit_threads
from selfspec.system.locks import Lock
from selfspec.system.machine import free_memory

logger = logging.getLogger(__name__)

SPARED = 0.5  # of the memory that was free at the start, which idle backends must leave free


@dataclass
class Fit:
    """How the model runs under one choice of its peft adapters."""

    backend: Backend
    key: str  # of its tuning
    tuning: Tuning
    corrections: defaultdict[int, Corrections] = field(default_factory=lambda: defaultdict(Corrections))
    matching_costs: dict[Hashable, tuple[float, float]] = field(default_factory=dict)


class Runtime:
    def __init__(
        self,
        backend: Backend,
        adapter: Adapter | None,
        options: Options,
        tuned: Any = None,
        remember: bool | None = False,
    ) -> None:
        """`tuned` is the PeftModel around the backend's model, if there is one."""
        self.adapter, self.options, self.tuned, self.remember = adapter, options, tuned, remember
        self.lock = Lock()  # calls share the draft vocabulary, the graphs' scratch memory and offload hooks
        self._noticed: set[str] = set()
        self._tunings: dict[str, Tuning] = {}
        self._fits: dict[Hashable, Fit]  # by the choice of adapters, least recently used first
        self._fit: Fit
        self._snapshot: Snapshot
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
    ) -> "Runtime":
        """With no adapter given, a bundled one serves if it was made for this model or its base, or else the
        checkpoint's own MTP head. `place` has the arguments with which its files were found.
        """
        fit_threads()
        with tuned.disable_adapter() if tuned and needs_peft(tuned) else nullcontext():
            backend = choose_backend(model, options)
            adapter = adapter or find_bundled(backend.parts) or find_native(backend.parts, place or {})
            return cls(backend, adapter, options, tuned, remember)

    @property
    def backend(self) -> Backend:
        return self._fit.backend

    @property
    def key(self) -> str:
        return self._fit.key

    @property
    def tuning(self) -> Tuning:
        return self._fit.tuning

    def follow_model(self) -> None:
        """Starts afresh if the user has changed the model since the last call. A switch of adapters loses nothing."""
        model = self.backend.parts.model
        if self._snapshot.is_stale():
            if self.adapter:
                check_architecture(self.adapter.config.base, model.config)
            self._start(choose_backend(model, self.options))
        elif self.memory.is_stale():
            self.forget()
        active = self._snapshot.active_adapters()
        if self._fits.get(active) is not self._fit:
            self._make_room(active)
            kept = self._fits.pop(active, None)
            self._fit = self._fits[active] = kept or self._fit_to(choose_backend(model, self.options))
        self.memory.switch(active)

    def forget(self) -> None:
        with self.lock:
            self.memory = Memory(self.backend.parts, self.remember, self.notice)

    def _make_room(self, active: Hashable) -> None:
        for adapters, fit in self._fits.items():
            if free_memory(fit.backend.parts.device) >= self._spared:
                return
            if adapters != active:
                fit.backend.release()

    def _start(self, backend: Backend) -> None:
        self._fit, parts = self._fit_to(backend), backend.parts
        self.forget()
        self._spared = SPARED * free_memory(parts.device)
        snapshot = Snapshot(parts.model, parts.layers if backend.traits.calls_every_module else None)
        self._fits, self._snapshot = {snapshot.active_adapters(): self._fit}, snapshot

    def _fit_to(self, backend: Backend) -> Fit:
        exits = self.adapter.exits if self.adapter else []
        for exit in exits:
            assert self.adapter is not None
            if not self.adapter.native:
                exit.new_head(backend.parts).check(exit.rank, self.adapter.heads[exit.layer])
        if notice := backend.notice:
            self.notice(notice)
        keys = tuning_keys(backend, self.adapter)
        if (key := keys[0]) not in self._tunings:
            stored = find_tuning(keys, [exit.layer for exit in exits])
            self._tunings[key] = stored or keep_costs(key, _measure(backend, self.adapter))
        return Fit(backend, key, self._tunings[key])

    def measure(self, repeats: int = 2) -> Tuning:
        return _measure(self.backend, self.adapter, repeats)

    def apply(self, tuning: Tuning) -> None:
        self._fit.tuning = self._tunings[self.key] = tuning
        self._fit.corrections.clear()

    def check(self, choice: Choice) -> None:
        if choice.method.needs_head and not self.adapter:
            raise SelfSpecError(
                f"speculation={choice.name!r} drafts with an exit head, and this model has none. "
                "Make one with `selfspec train`, or use speculation='auto', which can draft by copying."
            )

    def prepare(self, choice: Choice, text: Text) -> tuple[Drafter, Acceptor]:
        fit, acceptor, tuning = self._fit, choice.method.acceptor(text, self.backend), self.tuning
        if acceptor.notice:
            self.notice(acceptor.notice)
        if (picker := acceptor.picker) and text.device.type != "cpu":  # timed when a kind of sampling is first used
            if picker.kind not in fit.matching_costs:
                fit.matching_costs[picker.kind] = measure_matching(self.backend, picker)
            tuning = tuning.model_copy(update={"costs": tuning.costs.plus(*fit.matching_costs[picker.kind])})
        corrections = fit.corrections if self.backend.traits.same_bits_in_any_tree else None
        setup = Setup(self.backend, self.adapter, tuning, corrections, text, choice.shape, self.memory.answers)
        return choice.method.drafter(setup), acceptor

    def notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            logger.warning(message)


def _measure(backend: Backend, adapter: Adapter | None, repeats: int = 2) -> Tuning:
    """Times this machine, and picks the exit that it favours."""
    costs = measure_costs(backend, adapter, repeats)
    return Tuning(costs=costs, exit_layer=best_exit(costs, adapter.exits).layer if adapter else 0)
