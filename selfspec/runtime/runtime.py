"""What lasts from one call of `generate` to the next: the backend, the heads, their costs, and the caches."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter
from selfspec.adapter.hub import find_bundled
from selfspec.adapter.published import PublishedHead
from selfspec.backends.choosing import choose_backend
from selfspec.decoding.backend import Backend, Options
from selfspec.decoding.decoder import Acceptor
from selfspec.decoding.text import Text
from selfspec.drafting.base import Setup, Trail
from selfspec.drafting.costs import Tuning
from selfspec.drafting.experience import Experience
from selfspec.drafting.ngram import EarlierAnswers, NgramLookup
from selfspec.errors import SelfSpecError, first_line
from selfspec.heads.drafting import HeadLoader, HeadSet
from selfspec.heads.kinds import find_shipped_head
from selfspec.hf.changes import ModelWatch
from selfspec.hf.parts import ModelParts
from selfspec.loading.fine_tunes import needs_peft
from selfspec.runtime.cache_manager import CacheManager
from selfspec.runtime.memory import Memory
from selfspec.runtime.methods import Choice
from selfspec.runtime.room import NoMemoryError, is_out_of_memory
from selfspec.runtime.tuning import load_tuning, measure_matching, measure_tuning, tuning_key
from selfspec.utils.locks import Lock
from selfspec.utils.machine import fit_threads

logger = logging.getLogger(__name__)


@dataclass
class TunedBackend:
    """Holds how the model runs under one choice of its LoRAs."""

    backend: Backend
    loader: HeadLoader | None
    key: str  # of its tuning
    tuning: Tuning
    # Of greedy calls and of sampled ones, whose drafts fare differently.
    experience: defaultdict[bool, Experience] = field(default_factory=lambda: defaultdict(Experience))
    matching_costs: dict[Hashable, tuple[float, float]] = field(default_factory=dict)


class Runtime:
    """Here an adapter is always one of ours, which holds heads. Those of peft are called LoRAs."""

    def __init__(
        self,
        backend: Backend,
        adapter: Adapter | None,
        options: Options,
        tuned: Any = None,
        remember: bool | None = False,
        shipped: HeadSet | None = None,
    ) -> None:
        """`tuned` is the PeftModel around the backend's model, and `shipped` a head that is not an adapter."""
        self.heads = adapter.head_set if adapter else shipped
        self.adapter = adapter
        self.options = options
        self.tuned = tuned
        self.remember = remember
        self.lock = Lock()  # calls share the draft vocabulary, the graphs' scratch memory and offload hooks
        self.watch_prefill: Callable[[int, int], None] | None = None  # is told the tokens done, and those in all
        self._own_adapter = self.adapter
        self._own_heads = self.heads
        self._noticed: set[str] = set()
        self._tunings: dict[str, Tuning] = {}
        self._backends: dict[Hashable, TunedBackend]  # by model, LoRAs and heads, least recently used first
        self._active: TunedBackend
        self._watches: dict[Any, ModelWatch]  # by the model
        self._cache_budget: int | None = None
        self.caches: CacheManager
        self.memory: Memory
        self._start(backend)

    @classmethod
    def open(
        cls,
        model: Any,
        adapter: Adapter | PublishedHead | Literal[False] | None,
        options: Options,
        tuned: Any = None,
        remember: bool | None = False,
        place: dict[str, Any] | None = None,
    ) -> "Runtime":
        """With None for the adapter, the model drafts with its `own_heads`, and with False it drafts with none."""
        fit_threads()
        with _as_a_backend_runs(tuned):
            backend = choose_backend(model, options)
            if isinstance(adapter, PublishedHead):
                return cls(backend, None, options, tuned, remember, adapter.head_set(backend))
            found, shipped = own_heads(backend.parts, place or {}) if adapter is None else (adapter or None, None)
            return cls(backend, found, options, tuned, remember, shipped)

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
        """From the next call on, it drafts with this adapter's head. None is the head that it was loaded with."""
        if adapter:
            self.adapter = adapter
            self.heads = adapter.head_set
        else:
            self.adapter = self._own_adapter
            self.heads = self._own_heads

    def follow_model(self) -> None:
        """Starts afresh if the user has changed the model since the last call. A switch of LoRAs loses nothing."""
        self._follow(self.backend.parts.model)

    def switch_model(self, model: Any, tuned: Any) -> None:
        """Switches to a model that shares the first one's weights, under the PeftModel `tuned` or none."""
        with _as_a_backend_runs(tuned):
            self._follow(model)
        self.tuned = tuned

    def drop_model(self, model: Any) -> None:
        """Lets go of one that was switched to, and is not the present one."""
        self._watches.pop(model, None)
        self.forget()
        for key, state in list(self._backends.items()):
            if state.backend.parts.model is model:
                self.caches.release(state.backend)
                del self._backends[key]

    def _follow(self, model: Any) -> None:
        if model not in self._watches:
            self._add(self._tune(choose_backend(model, self.options)))
        elif self._watches[model].is_stale():
            if self.adapter:
                check_architecture(self.adapter.config.base, model.config)
            self._start(choose_backend(model, self.options))
        elif self.memory.is_stale():
            self.forget()
        loras = (model, self._watches[model].active_adapters())
        active = (loras, id(self.adapter))  # which an entry's loader keeps alive
        if self._backends.get(active) is not self._active:
            self._release_idle_backends(active)
            kept = self._backends.pop(active, None)
            self._active = kept or self._tune(choose_backend(model, self.options))
            self._backends[active] = self._active
        self.memory.loras = loras

    def forget(self) -> None:
        with self.lock:
            self.caches.forget()
            keeps_texts = self.caches.keeps_texts
            self.memory = Memory(
                self.backend.parts, self.remember, keeps_texts, self.notice, self.options.get_tokenizer
            )

    def set_cache_budget(self, budget: int | None) -> None:
        """Sets the bytes that all caches may take. None is half of the memory that is now free."""
        with self.lock:
            self._cache_budget = budget
            self.caches.set_budget(budget)

    @contextmanager
    def surviving_exhaustion(self) -> Iterator[None]:
        """Turns any allocator's failure into a NoMemoryError, and frees what it can for the next call."""
        try:
            yield
        except Exception as error:
            if isinstance(error, NoMemoryError) or not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # or whoever holds the error would hold the cache
            self.caches.clear()
            raise NoMemoryError.because(first_line(error)) from error

    def _release_idle_backends(self, active: Hashable) -> None:
        """While memory is short, the least recently used give up their caches, graphs and loaded heads."""
        for key, state in self._backends.items():
            if not self.caches.is_short():
                return
            if key != active:
                self.caches.release(state.backend)
                state.loader = HeadLoader(state.backend, state.loader.heads) if state.loader else None

    def _start(self, backend: Backend) -> None:
        first = self._tune(backend)
        self._backends = {}
        self._watches = {}
        self._add(first)
        self.caches = CacheManager(backend.parts, self.remember is not False, self.notice, self._cache_budget)
        self.forget()

    def _add(self, state: TunedBackend) -> None:
        parts = state.backend.parts
        self._active = state
        watch = ModelWatch(parts.model, parts.layers if state.backend.traits.calls_every_module else None)
        self._watches[parts.model] = watch
        self._backends[(parts.model, watch.active_adapters()), id(self.adapter)] = state

    def _tune(self, backend: Backend) -> TunedBackend:
        if self.adapter:
            self.adapter.check(backend.parts)
        if notice := backend.notice:
            self.notice(notice)
        key = tuning_key(backend, self.heads)
        loader = HeadLoader(backend, self.heads) if self.heads else None
        if key not in self._tunings:
            self._tunings[key] = load_tuning(key, backend, loader)
        return TunedBackend(backend, loader, key, self._tunings[key])

    def measure(self, repeats: int = 2) -> Tuning:
        return measure_tuning(self.backend, self.loader, repeats)

    def apply(self, tuning: Tuning) -> None:
        self._active.tuning = tuning
        self._tunings[self.key] = tuning
        self._active.experience.clear()

    def check(self, choice: Choice) -> None:
        if choice.method.needs_head and not self.heads:
            raise SelfSpecError(
                f"speculation={choice.name!r} drafts with a head, and this model has none. "
                "Make one with `selfspec train`, or use speculation='auto', which can draft by n-gram lookup."
            )

    @property
    def default_taps(self) -> tuple[int, ...]:
        """These are the taps of the head that `auto` drafts with."""
        return self.loader.load([self.tuning.exit_layer]).taps if self.loader else ()

    @property
    def finishes_prompts(self) -> bool:
        return bool(self.heads and self.heads.reads_last_states)

    def new_acceptor(self, choice: Choice, text: Text) -> Acceptor:
        acceptor = choice.method.acceptor(text, self.backend)
        if acceptor.notice:
            self.notice(acceptor.notice)
        return acceptor

    def new_setup(self, choice: Choice, text: Text, acceptor: Acceptor, answers: EarlierAnswers | None) -> Setup:
        """Returns what a drafter is made from. N-gram lookup drafts from the text, and from `answers`."""
        tuning = self._tuning_with_matching(acceptor)
        experience = Experience(follows_clock=False)
        if self.backend.traits.same_bits_in_any_tree:
            experience = self._active.experience[bool(text.request.config.do_sample)]
        trails = [Trail(NgramLookup(tokens, answers)) for tokens in text.texts]
        return Setup(self.backend, self.loader, tuning, experience, text, choice.shape, trails)

    def _tuning_with_matching(self, acceptor: Acceptor) -> Tuning:
        """Adds the cost of matching on an accelerator, which is timed when a kind of sampling is first used."""
        picker = acceptor.picker
        if not picker or self.backend.parts.device.type == "cpu":
            return self.tuning
        known = self._active.matching_costs
        if picker.kind not in known:
            known[picker.kind] = measure_matching(self.backend, picker)
        return self.tuning.model_copy(update={"costs": self.tuning.costs.plus(*known[picker.kind])})

    def notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            logger.warning(message)


def own_heads(parts: ModelParts, place: dict[str, Any]) -> tuple[Adapter | None, HeadSet | None]:
    """Returns the bundled adapter that was made for this model or its base, or else the head that it ships with.

    `place` has the arguments with which the model's files were found.
    """
    bundled = find_bundled(parts)
    return bundled, None if bundled else find_shipped_head(parts, place)


def _as_a_backend_runs(tuned: Any) -> AbstractContextManager[Any]:
    """Switches off any method that only peft's own `generate` applies."""
    return tuned.disable_adapter() if tuned and needs_peft(tuned) else nullcontext()
