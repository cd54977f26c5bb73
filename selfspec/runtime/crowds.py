"""Sorts the sequences that are decoding into crowds, and runs a round for each crowd."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from weakref import WeakKeyDictionary

from selfspec.decoding.backend import Backend, Piece
from selfspec.decoding.cache import KVCache
from selfspec.decoding.crowd import CrowdAcceptor, CrowdText
from selfspec.decoding.decoder import Decoder
from selfspec.drafting.base import Trail
from selfspec.drafting.costs import MAX_DRAFT_SIZE
from selfspec.drafting.experience import Experience
from selfspec.drafting.ngram import NgramLookup
from selfspec.errors import first_line
from selfspec.runtime.seating import length_class, new_seating
from selfspec.runtime.sequence import Sequence

HEAD_AT_REST = 8  # rounds without it, after which a newcomer's prompt is shown to the head only once that is needed

Guard = Callable[[Sequence], AbstractContextManager[object]]


class Crowd:
    """Holds sequences of one kind, which join and leave between rounds."""

    def __init__(self, first: Sequence, experience: Experience) -> None:
        self.experience = experience
        self.rounds_without_head = HEAD_AT_REST
        self._seating = new_seating(first.kind, first.caches)
        self._owners: dict[Decoder, Sequence] = {}
        self._decoder: Decoder | None = None  # of the present members

    @property
    def members(self) -> list[Sequence]:
        """They are in the order of their rows."""
        return [self._owners[decoder] for decoder in self._seating.seated]

    def remove(self, sequence: Sequence, goes_on: bool) -> None:
        self._decoder = None
        self._seating.remove(sequence.decoder, goes_on)
        del self._owners[sequence.decoder]

    def decoder_for(self, sequences: list[Sequence]) -> Decoder:
        """Lets those join that have not yet."""
        new = [sequence for sequence in sequences if sequence.decoder not in self._seating.seated]
        if new:
            self._add(new)
        if self._decoder is None:
            self._decoder = self._new_decoder(self._seating.cache(1))
        self._decoder.cache = self._seating.cache(self._decoder.drafter.max_nodes)
        return self._decoder

    def _add(self, sequences: list[Sequence]) -> None:
        self._decoder = None
        if self.rounds_without_head < HEAD_AT_REST:
            for sequence in sequences:
                sequence.decoder.catch_up()  # alone, or every row would pay for this one's prompt
        try:
            self._seating.add([sequence.decoder for sequence in sequences])
        finally:
            for sequence in sequences:
                if sequence.decoder in self._seating.seated:
                    self._owners[sequence.decoder] = sequence
                    sequence.crowd = self

    def _new_decoder(self, cache: KVCache) -> Decoder:
        members = self.members
        first = members[0]
        texts = [member.text for member in members]
        text = CrowdText(texts, len(cache.rows))
        trails = [member.setup.trails[0] for member in members]
        trails += [Trail(NgramLookup(spare)) for spare in text.texts[len(members) :]]
        setup = replace(first.setup, text=text, trails=trails, experience=self.experience)
        acceptor = CrowdAcceptor(texts, [member.decoder.acceptor for member in members])
        return Decoder(first.backend, cache, text, first.choice.method.drafter(setup), acceptor)


class Crowds:
    """A sequence's own work runs inside `guard(sequence)`. If that swallows a failure, the others go on without it."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._experience = WeakKeyDictionary[Backend, Experience]()

    def advance(self, sequences: list[Sequence], guard: Guard, piece: Piece | None = None) -> bool:
        """Runs a round for each. The `piece` of a prompt joins a pass, and the result says whether that worked."""
        groups = defaultdict[Hashable, list[Sequence]](list)
        for sequence in sequences:
            with guard(sequence):
                sequence.begin_round()
                key = _key(sequence)
                if key != sequence.crowd_key:
                    sequence.leave_crowd()
                sequence.crowd_key = key
                groups[key].append(sequence)
        has_ridden = False
        for key, group in groups.items():
            rider = None if has_ridden else piece
            is_wanted = len(group) > 1 or rider or group[0].needs_a_crowd
            if key and is_wanted and self._share_round(group, guard, rider):
                has_ridden = has_ridden or bool(rider)
                continue
            for sequence in group:
                with guard(sequence):
                    sequence.advance()
        return has_ridden

    def _share_round(self, group: list[Sequence], guard: Guard, piece: Piece | None) -> bool:
        """Returns False if the pass has failed. Each then tries alone, so that only the one at fault fails."""
        crowd = self._crowd_of(group)
        try:
            decoder = crowd.decoder_for(group)
            verified = decoder.verify(piece)
        except Exception as error:
            self._notice(f"Some requests could not share a pass ({first_line(error)}), so they took turns.")
            return False
        crowd.rounds_without_head = 0 if verified.draft.levels else crowd.rounds_without_head + 1
        members = crowd.members
        assert isinstance(decoder.acceptor, CrowdAcceptor)
        try:
            decoder.accept(verified)
        except Exception as error:  # the texts have gone on, and the cache has not
            decoder.acceptor.failures = dict.fromkeys(range(len(members)), error)
        while decoder.acceptor.failures:
            row, failure = decoder.acceptor.failures.popitem()
            with guard(members[row]):
                raise failure
        return True

    def _crowd_of(self, group: list[Sequence]) -> Crowd:
        """A crowd's rounds depend on who else is there in any case, so it may learn from the clock on any CPU."""
        for sequence in group:
            if isinstance(sequence.crowd, Crowd):
                return sequence.crowd
        backend = group[0].backend
        fresh = Experience(follows_clock=backend.traits.free_host_reads)
        return Crowd(group[0], self._experience.setdefault(backend, fresh))


def _key(sequence: Sequence) -> Hashable:
    """Sequences share a crowd if their keys are equal. One with None shares none."""
    backend = sequence.backend
    drafter = sequence.decoder.drafter
    if backend.traits.reads_rows_apart and drafter.taps and not sequence.setup.heads().fused:
        return None  # outside the kernel, a head cannot read several caches
    (length,) = sequence.text.lengths
    limit = backend.parts.column_threshold
    if limit and length + MAX_DRAFT_SIZE >= limit:
        return None  # from there on, the model's layers would take one row's positions for all
    kind = sequence.kind
    return sequence.choice, backend, kind.loras, kind.taps, length_class(backend, length)
