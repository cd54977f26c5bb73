"""A request on its way through the model. `generate` and the scheduler both drive it with `advance`.

It is opened, advanced until it is done, finished, and closed. Each advance is short: a piece of the prefill, the first
token, or a round. So a scheduler can interleave many sequences, and each gets what it would get alone.
"""

from collections.abc import Collection, Hashable, Iterator
from typing import Protocol

import torch

from selfspec.decoding.backend import Backend, Piece, Precision
from selfspec.decoding.cache import GROWTH, KVCache
from selfspec.decoding.decoder import Decoder, Drafter
from selfspec.decoding.matching import HostMatching
from selfspec.decoding.request import Request
from selfspec.decoding.text import Text
from selfspec.drafting.base import PlainDrafter, Setup
from selfspec.drafting.ngram import EarlierAnswers
from selfspec.errors import SelfSpecError
from selfspec.runtime.hf_cache import cached_length, extend_cache
from selfspec.runtime.leases import CacheKind, Lease
from selfspec.runtime.long_rope import finish_plainly, past_the_rope
from selfspec.runtime.methods import Choice
from selfspec.runtime.prefix_cache import Scope
from selfspec.runtime.reuse import PrefixReuse, Reuse
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.seating import length_class


class Company(Protocol):
    """This is a crowd, as its members see it."""

    def remove(self, sequence: "Sequence", goes_on: bool) -> None:
        """If the sequence `goes_on`, its own cache is brought up to date."""


class Sequence:
    """Holds the text of one request, which may have several rows. While it is open it has a cache and a drafter."""

    # These exist only while it is open.
    decoder: Decoder
    setup: Setup
    needs_a_crowd: bool  # its own cache records no graphs
    _lease: Lease
    _reuse: Reuse

    def __init__(
        self,
        runtime: Runtime,
        choice: Choice,
        request: Request,
        scope: Scope | None = None,
        prediction: EarlierAnswers | None = None,
    ) -> None:
        """`scope` says whose texts it may reuse, and by default follows the model's `remember`.

        N-gram lookup drafts from a `prediction` in the place of earlier answers.
        """
        parts = runtime.backend.parts
        self.text = Text(request, parts.device, pause=parts.rope_threshold)
        _check_padding(self.text, parts.vocabulary_size)
        self.is_open = False
        self.is_decoding = False  # it has had its first token since it was opened
        self.choice = choice
        self.crowd: Company | None = None  # with which it shares its rounds
        self.crowd_key: Hashable = None
        self._runtime = runtime
        self._prediction = prediction
        self._scopes = [scope or runtime.memory.scope_of(prompt) for prompt in self.text.texts]
        self._acceptor = runtime.new_acceptor(choice, self.text)

    def open(self, has_company: bool = False) -> None:
        """Borrows a cache, and fills in what is known of the text. It may be closed and opened again, to pause.

        A short one that `has_company` leaves the graphs to its crowd, since a cache for those would be far larger.
        """
        runtime = self._runtime
        text = self.text
        self._memory = runtime.memory  # after `forget` the runtime has another, which must not learn of this text
        self.caches = runtime.caches
        answers = self._prediction or self._memory.answers(self._scopes[0])
        self.setup = runtime.new_setup(self.choice, text, self._acceptor, answers)
        is_short = not length_class(runtime.backend, max(map(len, text.texts)))
        self.needs_a_crowd = has_company and is_short and not runtime.backend.traits.free_host_reads
        drafter = self.choice.method.drafter(self.setup)
        for notice in _slowdowns(text, drafter, runtime.backend):
            runtime.notice(notice)
        self._lease, self._reuse = self._borrow_cache(drafter)
        self.decoder = Decoder(runtime.backend, self._lease.cache, text, drafter, self._acceptor)
        self.is_open = True
        self.is_decoding = False
        self._prompt_lengths = list(map(len, text.texts))  # after a pause, the answer so far is part of the prompt
        self._has_prefilled = False
        self.load()

    @property
    def backend(self) -> Backend:
        return self.decoder.backend

    @property
    def cache(self) -> KVCache:
        return self.decoder.cache

    @property
    def kind(self) -> CacheKind:
        return self._lease.kind

    @property
    def left(self) -> int:
        """Counts the tokens that are still to be prefilled."""
        return sum(self._prompt_lengths) - sum(self._prefilled)

    @property
    def is_done(self) -> bool:
        return not any(map(self.text.is_active, self.text.rows))

    @property
    def can_ride(self) -> bool:
        """Says whether its prompt may go through the passes of other sequences' rounds.

        That must not change its bits, and a pass that fails must leave no trace, as it would in a recurrent state.
        """
        is_exact = self.backend.traits.reads_rows_apart and self.backend.options.prefill_precision is Precision.EXACT
        return is_exact and len(self.text.texts) == 1 and not self.cache.recurrent

    def load(self) -> None:
        """Fills the cache with what is known of the prompts. Once the prefill has begun, it does nothing."""
        if self._has_prefilled:
            return
        self.cache.grow(max(self._prompt_lengths) + self.decoder.drafter.max_nodes)
        self._prefilled = self._reuse.load()
        if not self.text.stats.new_tokens:
            self.text.stats.cached_tokens = sum(self._prefilled)

    def advance(self, piece: int | None = None) -> None:
        """Takes the next step. `piece` is the most tokens of a prompt that it may prefill at once."""
        if self.is_decoding:
            self.leave_crowd()
            self.begin_round()
            self.decoder.step()
        elif self.left:
            self._prefill(piece)
        else:
            self._emit_first()

    def leave_crowd(self, goes_on: bool = True) -> None:
        if self.crowd:
            self.crowd.remove(self, goes_on)
            self.crowd = None

    def finish(self) -> None:
        """Follows the last round. It leaves the answer for later calls, and in the caller's cache if there is one."""
        self.leave_crowd()
        text = self.text
        request = text.request
        parts = self.backend.parts
        parts.check_position(max(map(len, text.texts)) - 2)
        self._reuse.keep_answers()
        if not all(text.finished):
            self._runtime.notice(past_the_rope(parts.rope_threshold))
            finish_plainly(text, self.cache, parts)
        elif request.cache is not None:
            extend_cache(request, text.sequences, self.cache, parts)
        ends = request.end_tokens
        for scope, tokens, length in zip(self._scopes, text.texts, request.mask.sum(1).tolist(), strict=True):
            answer = _without_padding(tokens[length:], ends, text.pad)
            self._memory.record(scope, tokens[:length], answer, ends)

    def close(self) -> None:
        """Gives back its cache, if it has one. However it has ended, what it has prefilled is kept."""
        if not self.is_open:
            return
        lease = self._lease
        self.is_open = False
        try:
            self.leave_crowd(goes_on=False)
        finally:
            del self.decoder, self.setup, self._lease, self._reuse  # or a paused sequence would keep its cache alive
            if self.text.noise and not self.text.request.generator:
                self.text.noise.give_back()
            self.caches.take_back(lease)

    def _borrow_cache(self, drafter: Drafter) -> tuple[Lease, Reuse]:
        runtime = self._runtime
        text = self.text
        theirs = text.request.cache
        # A caller's cache may hold anything, so nothing that follows from it is kept.
        reuses = not cached_length(theirs) and self._memory.may_reuse()
        taps = drafter.taps
        if reuses and not taps:  # it still records the head's states, so that the next call may use the head
            taps = runtime.default_taps
        in_inference = torch.is_inference_mode_enabled()
        traits = (drafter.has_few_shapes and not self.needs_a_crowd, in_inference, runtime.finishes_prompts)
        kind = CacheKind(runtime.backend, self._memory.loras, taps, *traits)
        slots = max(map(len, text.texts)) + min(text.room + 1, GROWTH) + drafter.max_nodes
        copied = 0 if theirs is None else slots - cached_length(theirs)
        prompts = list(map(Scope.keys, self._scopes, text.texts)) if reuses else None
        lease = self.caches.lend(kind, len(text.rows), slots, prompts, copied)
        if prompts:
            return lease, PrefixReuse(text, lease, self.caches, self._scopes, prompts)
        return lease, Reuse(text, lease)

    def _prefill(self, piece: int | None) -> None:
        """Runs a piece of one prompt, or all of a batch that needs no checkpoints of recurrent states."""
        texts = self.text.texts
        is_batch = len(texts) > 1
        self._has_prefilled = True
        if is_batch and not self.cache.recurrent:
            starts = list(map(min, self._prefilled, self.text.lengths))
            self._run_prompts(texts, starts, self.cache)
            self._prefilled = list(map(len, texts))
            return
        row = next(row for row, tokens in enumerate(texts) if self._prefilled[row] < len(tokens))
        start = self._prefilled[row]
        end = self._reuse.next_stop(row, start)
        if piece:
            end = min(end, start + piece)
        cache = self.cache.row(row) if is_batch else self.cache
        self._run_prompts([texts[row][:end]], [start], cache)
        self._note_prefilled(row, end)

    def next_piece(self, size: int) -> Piece:
        start = self._prefilled[0]
        return Piece(self.text.texts[0][: start + size], start, self.cache)

    def follow_ride(self, piece: Piece) -> None:
        if self.kind.finishes_prompts:
            with self.backend.autograd_off():
                self.backend.finish([piece.text], [piece.start], piece.cache)
        self._note_prefilled(0, len(piece.text))

    def _note_prefilled(self, row: int, end: int) -> None:
        self._has_prefilled = True
        self._prefilled[row] = end
        self._reuse.keep_piece(row, end)

    def _run_prompts(self, texts: list[list[int]], starts: list[int], cache: KVCache) -> None:
        backend = self.backend
        run = backend.prefill if self.kind.finishes_prompts else backend.fill
        with backend.autograd_off():
            run(texts, starts, cache, precision=backend.options.prefill_precision)

    def _emit_first(self) -> None:
        """Picks the token after the prompt, from the cached state. A repeated prompt thus gets the same bits."""
        text = self.text
        self.is_decoding = True
        self._reuse.keep_prompts()
        with self.backend.autograd_off():
            logits = self.backend.logits(self.backend.finish(text.texts, text.lengths, self.cache))
        text.stats.rounds += 1
        HostMatching().accept(PlainDrafter().draft(text, self.cache), logits, text, self.cache)

    def begin_round(self) -> None:
        """Checks that the model has another position, and lets finished rows leave the cache."""
        text = self.text
        active = [place for place, row in enumerate(text.rows) if text.is_active(row)]
        lengths = text.lengths
        self.backend.parts.check_position(max(lengths[place] for place in active))
        if len(active) < len(text.rows) and not (text.runs_finished_rows or self.cache.keeps_shapes):
            self.cache.keep_rows(active)
            text.rows = [text.rows[place] for place in active]
        self.caches.follow_growth(self._lease)


def _check_padding(text: Text, vocabulary_size: int) -> None:
    """A row that ends before the others runs on with the pad token."""
    if text.fillers is None or text.pad is None or 0 <= text.pad < vocabulary_size:
        return
    length, ends = text.request.plain_stops
    if not length or any(end < vocabulary_size for end in ends):
        raise SelfSpecError(
            f"The pad token {text.pad} lies outside the model's ids, 0..{vocabulary_size - 1}. "
            "Give generate a pad_token_id among them, such as the EOS token's."
        )


def _without_padding(answer: list[int], ends: Collection[int], pad: int | None) -> list[int]:
    """A row of a batch may be padded from its end on, until the others have finished."""
    last = next((place for place, token in enumerate(answer) if token in ends), None)
    if last is None:
        last = max((place for place, token in enumerate(answer) if token != pad), default=0)
    return answer[: last + 1]


def _slowdowns(text: Text, drafter: Drafter, backend: Backend) -> Iterator[str]:
    """Yields a notice for each thing that keeps a speculating call from its full speed."""
    if text.in_step and len(text.rows) > 1 and drafter.max_nodes > 1:
        yield (
            "This call's processors or criteria expect the whole batch, so its rows advance in step and accept fewer "
            "drafts. For full speed, leave them out, or generate one row at a time."
        )
    if not drafter.has_few_shapes and not backend.traits.free_host_reads:
        yield (
            "This method changes its shape each round, so it runs with no CUDA graphs and uncompiled. "
            "For full speed, use speculation='auto', which samples from the same distribution."
        )
