"""Matching on the device, which finds the whole path, so that the host reads it once."""

from torch import Tensor

from selfspec.acceptors.host import Emitter, HostMatching
from selfspec.acceptors.picking import NONE, Picker, SeenTokens, match
from selfspec.engine.noise import Noise
from selfspec.engine.protocols import Accepted, Acceptor, Backend, Cache, Draft
from selfspec.engine.text import Text


def matching(text: Text, backend: Backend) -> Acceptor:
    """On the device where reading it is dear, unless the call needs the text or the scores on the host."""
    request, vocabulary = text.request, backend.parts.vocabulary_size
    if request.config.do_sample and request.is_stateless:
        text.noise = Noise(len(text.rows), vocabulary, request.input_ids.device, text.device)  # where stock samples
    if backend.traits.free_host_reads:
        return HostMatching()
    if request.is_stateless and not (request.keeps_scores or request.keeps_logits) and (picker := Picker.of(request)):
        return DeviceMatching(picker, text, vocabulary)
    acceptor = HostMatching()
    acceptor.notice = (
        "This call's processors, criteria or returned scores need the host for every token, which is a little slower."
    )
    return acceptor


class DeviceMatching(Acceptor):
    def __init__(self, picker: Picker, text: Text, vocabulary: int) -> None:
        self.picker = picker
        self.seen = None if picker.penalty is None else SeenTokens(text.request, text.texts, vocabulary, text.device)

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: Cache) -> Accepted:
        noise = text.noise.peek(text.rows, draft.depth + 1) if text.noise else None
        seen = self.seen.marks(text.rows) if self.seen else None
        paths, picks = cache.replay(match, draft.tree, logits, self.picker, noise, seen, draft.depth)
        picked = picks.tolist()  # the round's one transfer to the host
        if any(tokens[0] == NONE for tokens in picked):
            return HostMatching().accept(draft, logits, text, cache)
        emitter = Emitter(text, draft)
        for place, tokens in enumerate(picked):
            _commit(emitter, place, [token for token in tokens if token != NONE])
        return Accepted(emitter.tokens, paths if draft.depth else None)


def _commit(emitter: Emitter, place: int, tokens: list[int]) -> None:
    text, row = emitter.text, emitter.text.rows[place]
    for step, token in enumerate(tokens):
        if not text.is_active(row):
            return
        if text.noise:
            text.noise.pop(row)
        emitter.emit([place], [forced := text.forced(row, token)], drafted=step + 1 < len(tokens))
        if forced != token:
            return
