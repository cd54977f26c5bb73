"""The default acceptors. They pick each token as stock would, and follow the draft while it holds that token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Accepted, Acceptor, Draft
from selfspec.decoding.picking import NONE, Picker, SeenTokens, match
from selfspec.decoding.text import Noise, Source, Text
from selfspec.errors import NotFiniteError
from selfspec.utils.machine import upload


class Emitter:
    """Commits one round's tokens. A row's place is its number in `text.rows`."""

    def __init__(self, text: Text, draft: Draft) -> None:
        self.text = text
        self.draft = draft
        self.tokens: list[list[int]] = [[] for _ in text.rows]
        self.paths: list[list[int]] = [[] for _ in text.rows]  # the root, then the accepted nodes

    def emit(self, places: list[int], tokens: list[int], drafted: bool) -> None:
        sources = []
        copied = self.draft.copied
        for place, token in zip(places, tokens, strict=True):
            emitted = self.tokens[place]
            emitted.append(token)
            if not drafted:
                sources.append(Source.MODEL)
            elif copied and emitted == list(copied[place][: len(emitted)]):
                sources.append(Source.NGRAM)
            else:
                sources.append(self.draft.source)
        self.text.emit([self.text.rows[place] for place in places], tokens, sources)


def accepted_paths(paths: list[list[int]], draft: Draft, cache: KVCache) -> Tensor | None:
    """Turns each row's root and accepted nodes into what the cache keeps."""
    has_one_shape = cache.keeps_shapes and draft.depth
    if not has_one_shape and all(path == list(range(len(path))) for path in paths):
        return None
    count = draft.depth if has_one_shape else max(map(len, paths)) - 1
    return upload([(path[1:] + [0] * count)[:count] for path in paths], draft.tree.tokens.device)


class HostMatching(Acceptor):
    """Picks a token as stock would, and goes on while the tree holds it. It suits any call."""

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        emitter = Emitter(text, draft)
        walk(emitter, logits, range(len(text.rows)))
        return Accepted(emitter.tokens, accepted_paths(emitter.paths, draft, cache))


def walk(emitter: Emitter, logits: Tensor, only: Sequence[int]) -> None:
    """Emits tokens for the rows at these places, down the tree for as long as it holds them."""
    text = emitter.text
    tree = emitter.draft.tree
    children = list(map(_children, tree.parents.tolist(), tree.tokens.tolist(), tree.row_sizes))
    for places in filter(None, text.groups(list(only))):
        group = [text.rows[place] for place in places]
        nodes = [0] * len(places)
        while any(map(text.is_active, group)):
            here = logits[places[0], nodes[0]][None] if len(places) == 1 else logits[places, nodes]
            raw, scores = text.score(group, here)
            text.keep(group, raw, scores)
            tokens = list(map(text.forced, group, _pick(text, group, scores)))
            for place, node in zip(places, nodes, strict=True):
                emitter.paths[place].append(node)
            steps = zip(places, zip(nodes, tokens, strict=True), strict=True)
            nodes = [children[place].get(edge, 0) for place, edge in steps]
            emitter.emit(places, tokens, drafted=all(nodes))
            if not all(nodes):
                break


def _children(parents: list[int], tokens: list[int], size: int) -> dict[tuple[int, int], int]:
    """Maps a node and a token to the node's first child with that token."""
    return {(parents[node], tokens[node]): node for node in range(size - 1, 0, -1)}


def _pick(text: Text, group: list[int], scores: Tensor) -> list[int]:
    if not text.request.config.do_sample:
        return _argmax(scores)
    if text.noise:
        return _argmax(to_probs(scores) / text.noise.pop(group[0]))
    return torch.multinomial(to_probs(scores), 1)[:, 0].tolist()


def _argmax(scores: Tensor) -> list[int]:
    """Over a vocabulary, numpy's takes a tenth of the time of torch's on a CPU.

    Both return the first of equals, and rank a NaN above all else.
    """
    if scores.is_cpu:
        rows = scores.float().numpy()
        picks = rows.argmax(-1).tolist()
        picks = [NONE if math.isnan(row[pick]) else pick for row, pick in zip(rows, picks, strict=True)]
    else:
        best, tokens = scores.max(-1)
        picks = tokens.masked_fill(best.isnan(), NONE).tolist()
    if NONE in picks:
        raise NotFiniteError
    return picks


def to_probs(scores: Tensor) -> Tensor:
    probs = scores.softmax(-1)
    if any(map(math.isnan, probs[:, 0].tolist())):  # softmax spreads one bad score over the whole row
        raise NotFiniteError
    return probs


class DeviceMatching(Acceptor):
    """Finds the whole path on the device, so that the host reads it once."""

    picker: Picker

    def __init__(self, picker: Picker, text: Text, vocabulary: int) -> None:
        self.picker = picker
        self.seen = None if picker.penalty is None else SeenTokens(text.request, text.texts, vocabulary, text.device)

    def inputs(self, text: Text, depth: int) -> tuple[Tensor | None, Tensor | None]:
        """Returns the noise and the seen tokens that `match` takes."""
        noise = text.noise.peek(text.rows, depth + 1) if text.noise else None
        return noise, self.seen.marks(text.rows) if self.seen else None

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        noise, seen = self.inputs(text, draft.depth)
        paths, picks = cache.replay(match, draft.tree, logits, self.picker, noise, seen, draft.depth)
        picked = picks.tolist()  # the round's one transfer to the host
        if any(tokens[0] == NONE for tokens in picked):
            return HostMatching().accept(draft, logits, text, cache)
        emitter = Emitter(text, draft)
        for place, tokens in enumerate(picked):
            commit(emitter, place, tokens)
        return Accepted(emitter.tokens, paths if draft.depth else None)


def commit(emitter: Emitter, place: int, picks: list[int]) -> None:
    """Emits the tokens that the device has picked for one row."""
    tokens = [token for token in picks if token != NONE]
    text = emitter.text
    row = emitter.text.rows[place]
    for step, token in enumerate(tokens):
        if not text.is_active(row):
            return
        if text.noise:
            text.noise.pop(row)
        forced = text.forced(row, token)
        emitter.emit([place], [forced], drafted=step + 1 < len(tokens))
        if forced != token:
            return


def matching(text: Text, backend: Backend) -> Acceptor:
    """Matches on the device where reading it is dear, unless the call needs the text or the scores on the host."""
    request = text.request
    vocabulary = backend.parts.vocabulary_size
    # A user's processor might draw from torch's generator between two tokens, but never from the request's own.
    if request.config.do_sample and (request.is_stateless or request.generator):
        where_stock_samples = request.input_ids.device
        text.noise = Noise(len(text.rows), vocabulary, where_stock_samples, text.device, request.generator)
    if backend.traits.free_host_reads:
        return HostMatching()
    needs_the_host = not request.is_stateless or request.keeps_scores or request.keeps_logits
    picker = None if needs_the_host else Picker.of(request)
    if picker:
        return DeviceMatching(picker, text, vocabulary)
    acceptor = HostMatching()
    acceptor.notice = (
        "This call's processors, criteria or returned scores need the host for every token, which is a little slower."
    )
    return acceptor
