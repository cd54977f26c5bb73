"""Who may reuse what. Reuse shows in a request's timing, so this decides what clients can learn of one another."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from selfspec.generation.prefix_cache import Scope, shared_length

KEPT_EXCHANGES, KEPT_TOKENS = 4096, 1 << 22


class Client(NamedTuple):
    """All that tells one client from another. Many people may still be one client, behind a proxy."""

    api_key: str | None = None
    address: str | None = None
    cache_salt: str | None = None
    user: str | None = None
    safety_identifier: str | None = None


class Prompt(NamedTuple):
    tokens: list[int]
    opening: int = 0  # how many of them are the leading system message and the tools
    exchanges: frozenset[bytes] = frozenset()  # a digest of its messages up to each of the assistant's


class Exchange(NamedTuple):
    """A request, and the answer that we wrote to it."""

    tokens: "array[int]"
    ran: int  # how many of them have a state to reuse: all but the answer's last, unless an end of turn followed it
    salts: Mapping[int, Hashable]


class Sharing:
    """With no `cache_salt`, a client reuses only whole units: a prompt's opening, and an earlier exchange.

    What follows them is filed under a salt that no other request has, so nobody can guess at it piece by piece.
    """

    def __init__(self, trusts_clients: bool = False) -> None:
        self.trusts_clients = trusts_clients
        self._exchanges: OrderedDict[tuple[Hashable, bytes], Exchange] = OrderedDict()  # oldest first
        self._size = 0  # tokens

    def scope(self, model: str, client: Client, prompt: Prompt) -> Scope:
        owner = (model, _digest(repr(client).encode()))
        if client.cache_salt is not None:
            return Scope(owner)
        if self.trusts_clients:
            return Scope()
        tokens = array("i", prompt.tokens)
        known = prompt.opening
        # A template may write an answer back in other tokens than the model chose, so its messages count as well.
        continued = [
            exchange
            for (its_owner, digest), exchange in self._exchanges.items()
            if its_owner == owner and (digest in prompt.exchanges or tokens[: len(exchange.tokens)] == exchange.tokens)
        ]
        if continued:
            last = max(reversed(continued), key=lambda exchange: shared_length(exchange.tokens, tokens))
            if (length := shared_length(last.tokens[: last.ran], tokens)) > known:
                inherited = {position: salt for position, salt in last.salts.items() if position < length}
                return Scope(owner, {**inherited, length: object()})
        return Scope(owner, {0: _digest(tokens[:known].tobytes()), known: object()})

    def record(self, scope: Scope, tokens: list[int], ran: int, messages: bytes | None = None) -> None:
        """`tokens` are a prompt's and its answer's, and `messages` is the digest that a next turn would hold."""
        if not scope.salts:
            return
        exchange = Exchange(array("i", tokens), ran, scope.salts)
        key = (scope.owner, messages or _digest(exchange.tokens.tobytes()))
        if replaced := self._exchanges.pop(key, None):
            self._size -= len(replaced.tokens)
        self._exchanges[key] = exchange
        self._size += len(tokens)
        while len(self._exchanges) > KEPT_EXCHANGES or self._size > KEPT_TOKENS:
            self._size -= len(self._exchanges.popitem(last=False)[1].tokens)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
