"""One call of `generate`: read the prompt, then run rounds until every row is done."""

from contextlib import nullcontext

from selfspec.acceptors.host import HostMatching
from selfspec.backends.cache import GROWTH
from selfspec.drafters.chains import PlainDrafter
from selfspec.engine.decoder import Decoder
from selfspec.engine.request import Request
from selfspec.engine.text import Text
from selfspec.hf.caches import extend_cache, load_cache
from selfspec.methods import Choice
from selfspec.runtime import Runtime


def generate(runtime: Runtime, choice: Choice, request: Request) -> Text:
    backend = runtime.backend
    text = Text(request, backend.parts.device)
    drafter, acceptor = runtime.prepare(choice, text)
    ahead = min(request.config.max_length - text.start, GROWTH)
    sizes = (len(text.rows), max(map(len, text.texts)) + ahead + drafter.max_nodes, drafter.exits)
    with backend.lend_cache(*sizes) if drafter.has_few_shapes else nullcontext(backend.new_cache(*sizes)) as cache:
        try:
            starts = load_cache(request, cache)
            with backend.autograd_off():
                logits = backend.logits(backend.read(text.texts, starts, cache))
            text.stats.rounds += 1
            HostMatching().accept(PlainDrafter().draft(text, cache), logits, text, cache)
            Decoder(backend, cache, text, drafter, acceptor).run()
        finally:
            if text.noise:
                text.noise.give_back()
        backend.parts.check_position(max(map(len, text.texts)) - 2)
        if request.cache is not None:
            extend_cache(request, text.sequences, cache, backend.parts.depth)
    return text
