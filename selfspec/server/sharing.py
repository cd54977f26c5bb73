"""Who may reuse what. Reuse shows in a request's timing, so this decides what clients can learn of one another."""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from selfspec.chat.reading import Piece, functions_of, text_of
from selfspec.runtime.exchanges import Exchanges
from selfspec.runtime.prefix_cache import Scope


class Client(NamedTuple):
    """This is all that tells one client from another."""

    api_key: str | None = None
    address: str | None = None
    cache_salt: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    is_forwarded: bool = False

    @property
    def may_be_anyone(self) -> bool:
        """All who come through a proxy have its address, and often its key."""
        return self.is_forwarded and not (self.user or self.safety_identifier)


class EncodedPrompt(NamedTuple):
    """It holds a prompt's tokens, and marks the whole units in them that a later request may reuse."""

    tokens: list[int]
    text: str = ""  # a raw prompt has it only if the reply shows it
    opening: int = 0  # how many of the tokens are the leading system message and the tools
    digest: bytes | None = None  # of a chat's messages
    exchanges: frozenset[bytes] = frozenset()  # a digest of its messages up to each of the assistant's

    def digest_with(self, reply: Sequence[Piece]) -> bytes | None:
        """Returns what `exchanges` will hold in the request that continues this chat."""
        if self.digest is None:
            return None
        return add_message(self.digest, "assistant", text_of(reply, "content"), functions_of(reply))


def add_message(digest: bytes, role: str, content: str, calls: list[Any]) -> bytes:
    """A chat's digest leaves out what clients do not send back as they got it: ids and reasoning."""
    message = json.dumps([role, content.strip(), calls], sort_keys=True)
    return hashlib.sha256(digest + message.encode()).digest()


class Sharing:
    """With no `cache_salt`, a client reuses only whole units: a prompt's opening, and an earlier exchange.

    What follows them is filed under a salt that no other request has, so nobody can guess at it piece by piece.
    A client that may be anyone does not reuse an opening either, or it could confirm a guess at another's.
    """

    def __init__(self, trusts_clients: bool = False) -> None:
        self.trusts_clients = trusts_clients
        self._exchanges = Exchanges()

    def scope(self, model: str, client: Client, prompt: EncodedPrompt) -> Scope:
        owner = (model, hashlib.sha256(repr(client).encode()).digest())
        if client.cache_salt is not None:
            return Scope(owner)
        if self.trusts_clients:
            return Scope()
        opening = 0 if client.may_be_anyone else prompt.opening
        # A template may write an answer back in other tokens than the model chose, so its messages count as well.
        return self._exchanges.scope(prompt.tokens, owner, opening, names=prompt.exchanges)

    def record(
        self, scope: Scope, prompt: list[int], answer: list[int], ends: Collection[int], messages: bytes | None
    ) -> None:
        """`messages` is the digest that a next turn would hold."""
        if scope.salts:
            self._exchanges.record(scope, prompt, answer, ends, name=messages)
