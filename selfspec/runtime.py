"""What lasts from one call of `generate` to the next: the backend, the adapter, and their costs on this machine."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

from selfspec.adapter.files import Adapter
from selfspec.adapter.fingerprint import check_architecture, take_fingerprint
from selfspec.adapter.hub import find_bundled
from selfspec.backends.choosing import choose_backend
from selfspec.backends.modules import Options
from selfspec.drafters.setup import Setup
from selfspec.engine.protocols import Acceptor, Backend, Drafter
from selfspec.engine.text import Text
from selfspec.errors import SelfSpecError
from selfspec.heads import head_type
from selfspec.measuring import measure_costs, measure_matching
from selfspec.memory.recall import Memory
from selfspec.methods import Choice
from selfspec.models.changes import Snapshot
from selfspec.models.fine_tunes import needs_peft
from selfspec.planning.cost_model import Corrections
from selfspec.planning.costs import best_exit
from selfspec.planning.tuning import Tuning, load_tuning, tuning_keys
from selfspec.system.locks import Lock

logger = logging.getLogger(__name__)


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
        self.key = ""
        self._noticed: set[str] = set()
        self._fit(backend)

    @classmethod
    def open(
        cls, model: Any, adapter: Adapter | None, options: Options, tuned: Any = None, remember: bool | None = False
    ) -> "Runtime":
        """With no adapter given, a bundled one serves if it was made for these weights."""
        with tuned.disable_adapter() if tuned and needs_peft(tuned) else nullcontext():
            backend = choose_backend(model, options)
            return cls(backend, adapter or find_bundled(take_fingerprint(backend.parts)), options, tuned, remember)

    def follow_model(self) -> None:
        """Starts afresh if the user has changed the model since the last call."""
        if self._snapshot.is_stale():
            model = self.backend.parts.model
            if self.adapter:
                check_architecture(self.adapter.config.base, model.config)
            self._fit(choose_backend(model, self.options))
        elif self.memory.is_stale():
            self.forget()

    def forget(self) -> None:
        with self.lock:
            self.memory = Memory(self.backend.parts, self.remember, self.notice)

    def _fit(self, backend: Backend) -> None:
        parts, exits = backend.parts, self.adapter.exits if self.adapter else []
        for exit in exits:
            assert self.adapter is not None
            head_type(exit.kind)(parts).check(exit.rank, self.adapter.heads[exit.layer])
        self.backend = backend
        if notice := backend.notice:
            self.notice(notice)
        self.forget()
        self._matching_costs: dict[Hashable, tuple[float, float]] = {}
        keys, layers = tuning_keys(backend, self.adapter), [exit.layer for exit in exits]
        stored = (tuning for key in keys if (tuning := load_tuning(key, layers)))
        self.apply(self.tuning if keys[0] == self.key else next(stored, None) or self.measure())
        self.key = keys[0]
        self._snapshot = Snapshot(parts.model, parts.layers if backend.traits.calls_every_module else None)

    def measure(self, repeats: int = 2) -> Tuning:
        """Times this machine, and picks the exit that it favours."""
        costs = measure_costs(self.backend, self.adapter, repeats)
        return Tuning(costs=costs, exit_layer=best_exit(costs, self.adapter.exits).layer if self.adapter else 0)

    def apply(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.corrections: defaultdict[int, Corrections] | None = None
        if self.backend.traits.same_bits_in_any_tree:
            self.corrections = defaultdict(Corrections)

    def check(self, choice: Choice) -> None:
        if choice.method.needs_head and not self.adapter:
            raise SelfSpecError(
                f"speculation={choice.name!r} drafts with an exit head, and this model has none. "
                "Make one with `selfspec train`, or use speculation='auto', which can draft by copying."
            )

    def prepare(self, choice: Choice, text: Text) -> tuple[Drafter, Acceptor]:
        acceptor, tuning = choice.method.acceptor(text, self.backend), self.tuning
        if acceptor.notice:
            self.notice(acceptor.notice)
        if (picker := acceptor.picker) and text.device.type != "cpu":  # timed when a kind of sampling is first used
            if picker.kind not in self._matching_costs:
                self._matching_costs[picker.kind] = measure_matching(self.backend, picker)
            tuning = tuning.model_copy(update={"costs": tuning.costs.plus(*self._matching_costs[picker.kind])})
        setup = Setup(self.backend, self.adapter, tuning, self.corrections, text, choice.shape, self.memory.answers)
        return choice.method.drafter(setup), acceptor

    def notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            logger.warning(message)
