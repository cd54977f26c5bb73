"""What one sequence takes from earlier texts, and what it leaves for later ones."""

from collections.abc import Collection

from selfspec.decoding.text import Text
from selfspec.runtime.cache_manager import CacheManager
from selfspec.runtime.hf_cache import load_cache
from selfspec.runtime.leases import Keys, Lease
from selfspec.runtime.prefix_cache import Scope
from selfspec.runtime.stores import BLOCK

OPENER = 32  # tokens: no chat template takes more to open the assistant's turn


class Reuse:
    """Takes only what the caller's own cache holds, and leaves nothing."""

    def __init__(self, text: Text, lease: Lease) -> None:
        self.text = text
        self.lease = lease

    def load(self) -> list[int]:
        """Fills in what is known of the prompts, and returns how many tokens each row then has."""
        return load_cache(self.text.request, self.lease.cache, self.lease.kind.backend.parts)

    def next_stop(self, row: int, start: int) -> int:
        """Returns the length at which a row's prefill from `start` must next stop."""
        return len(self.text.texts[row])

    def keep_piece(self, row: int, end: int) -> None:
        """Follows the prefill of one row up to `end`."""

    def keep_prompts(self) -> None:
        """Follows the whole prefill."""

    def keep_answers(self) -> None:
        """Follows the last round."""


class PrefixReuse(Reuse):
    """Takes the longest known start of each prompt, and leaves the prompts and their answers."""

    def __init__(
        self, text: Text, lease: Lease, caches: CacheManager, scopes: list[Scope], prompts: list[Keys]
    ) -> None:
        super().__init__(text, lease)
        self._caches = caches
        self._prefixes = caches.prefixes  # after `forget` the manager has another, which must not learn of this text
        self._scopes = scopes
        self._prompts = prompts
        self._checkpoints: list[set[int]] = [set() for _ in prompts]  # where each row keeps its recurrent states

    def load(self) -> list[int]:
        texts = self.text.texts
        ends = self.text.request.end_tokens
        shared = self._prefixes.load(self.lease, self._prompts, self._caches.leases_with_texts())
        self.lease.turn_start = turn_start(texts[0], ends)
        if not self.lease.cache.recurrent:
            return shared
        starts = [prompt[:length] for prompt, length in zip(self._prompts, shared, strict=True)]
        restored = self._prefixes.restore(self.lease, starts)
        for row, tokens in enumerate(texts):
            self._checkpoints[row] = checkpoint_places(tokens, ends, restored[row], shared[row])
        return restored

    def next_stop(self, row: int, start: int) -> int:
        places = (place for place in self._checkpoints[row] if place > start)
        return min(places, default=len(self._prompts[row]))

    def keep_piece(self, row: int, end: int) -> None:
        prompt = self._prompts[row]
        if len(self._prompts) == 1:
            self.lease.held += prompt[len(self.lease.held) : end]
        if end in self._checkpoints[row]:
            self._prefixes.checkpoint(self.lease, row, prompt[:end])

    def keep_prompts(self) -> None:
        if len(self._prompts) > 1:  # now, since a row that ends early leaves the cache
            self._prefixes.store(self.lease, self._prompts)

    def keep_answers(self) -> None:
        lease = self.lease
        if lease.kind.backend.parts.limits_prompt_steps:  # as a prompt, an answer would get other states
            return
        texts = [self._scopes[row].keys(self.text.texts[row][:-1]) for row in self.text.rows]
        if len(self._prompts) > 1:
            self._prefixes.store(lease, texts)
        else:
            lease.held = texts[0]
        if lease.cache.recurrent:
            lease.cache.recurrent.settle(self.text.lengths)
            for place, keys in enumerate(texts):
                self._prefixes.checkpoint(lease, place, keys)


def message_ends(prompt: list[int], ends: Collection[int]) -> list[int]:
    """Returns the lengths at which a chat's messages end, each with one of the tokens that would end an answer."""
    return [length for length, token in enumerate(prompt, 1) if token in ends]


def turn_start(prompt: list[int], ends: Collection[int]) -> int:
    """Returns where the assistant's turn opens. Once it is an earlier turn, a template may write it otherwise."""
    lengths = message_ends(prompt, ends)
    if lengths and len(prompt) - lengths[-1] <= OPENER:
        return lengths[-1]
    return len(prompt)


def checkpoint_places(prompt: list[int], ends: Collection[int], start: int, shared: int) -> set[int]:
    """Returns where a hybrid's prefill from `start` should keep its states.

    An earlier text parted from this prompt after `shared` tokens.
    """
    turn = turn_start(prompt, ends)
    places = {*message_ends(prompt, ends)[:1], turn}
    if turn == len(prompt) > 2 * OPENER:  # no message's end is in sight, so keep one from before any opener
        places.add(turn - OPENER)
    if shared - start >= BLOCK:
        places.add(shared)
    return {place for place in places if place > start}
