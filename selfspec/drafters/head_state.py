"""What the heads have seen of one call's text."""

from selfspec.drafters.builder import Roots
from selfspec.engine.protocols import Cache, Heads
from selfspec.engine.text import Text
from selfspec.system.machine import upload

LONGEST_REDO = 7  # stale entries that go along with the root; more get a cheaper pass of their own


class HeadState:
    def __init__(self, heads: Heads, fixed_redo: int | None) -> None:
        """With `fixed_redo`, every root takes that many tokens along, so that rounds have one shape."""
        self.heads, self.fixed_redo = heads, fixed_redo
        self._synced: dict[int, int] = {}  # each row's entries that were made from true states
        self._admitted: dict[int, int] = {}  # its tokens that the draft vocabulary has seen

    def roots(self, text: Text, cache: Cache) -> Roots:
        """Brings the heads up to date, but for the tokens that the roots take along."""
        self._admit(text)
        lengths = dict(zip(text.rows, text.lengths, strict=True))
        stale = max(
            lengths[row] - self._synced.get(row, first) for row, first in zip(text.rows, cache.first, strict=True)
        )
        if stale > (LONGEST_REDO if self.fixed_redo is None else self.fixed_redo):
            self.heads.catch_up(cache, stale)
            stale = 0
        self._synced = {row: length + 1 for row, length in lengths.items()}
        fillers = text.fillers
        return Roots(
            upload([text.texts[row][-1:] for row in text.rows], text.device),
            max(stale, 0) if self.fixed_redo is None else self.fixed_redo,
            upload([[filler] for filler in fillers], text.device) if fillers else None,
        )

    def rewind(self, length: int) -> None:
        self._synced = {row: min(count, length) for row, count in self._synced.items()}
        self._admitted = {row: min(count, length) for row, count in self._admitted.items()}

    def _admit(self, text: Text) -> None:
        if not self._admitted:
            self.heads.vocabulary.clear()
        elif self.heads.prefix_only:
            return  # a growing vocabulary would change a prefix's probabilities from one round to the next
        self.heads.vocabulary.admit(token for row in text.rows for token in text.texts[row][self._admitted.get(row) :])
        self._admitted = {row: len(text.texts[row]) for row in text.rows}
