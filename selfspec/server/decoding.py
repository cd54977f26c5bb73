"""From tokens to text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence, Set
from typing import Any

BROKEN = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    """Decodes only the newest tokens, so that each costs the same in an answer of any length."""

    def __init__(self, tokenizer: Any, hidden: Set[int], before: Sequence[int] = ()) -> None:
        """`before` is the text that the answer continues: a token's spacing depends on the one before it."""
        self.tokenizer, self.hidden = tokenizer, hidden
        shown = [token for token in before[-4:] if token not in hidden]  # a character has at most four bytes
        tails = (shown[-count:] for count in range(1, 5))
        self._sent = next((tail for tail in tails if not self._decode(tail).endswith(BROKEN)), [])
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        if token in self.hidden:
            return ""
        self._waiting.append(token)
        if not (text := self.rest()) or text.endswith(BROKEN):
            return ""
        self._sent, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        return self._decode(self._sent + self._waiting)[len(self._decode(self._sent)) :]

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


class StopStrings:
    """Holds text back for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.found = stops, False
        self._starts = {stop[:length] for stop in stops for length in range(1, len(stop))}
        self._longest = max(map(len, self._starts), default=0)
        self._held = ""

    def add(self, text: str) -> str:
        text, self._held = self._held + text, ""
        # The one that ends first, so that the answer does not depend on how its text was split into tokens.
        if places := [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(places)[1]]
        tails = range(max(len(text) - self._longest, 0), len(text))
        cut = next((start for start in tails if text[start:] in self._starts), len(text))
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> str:
        return self._held
