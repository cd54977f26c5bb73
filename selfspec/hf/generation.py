"""One call of `generate`: read the prompt, then run rounds until every row is done."""

from contextlib import nullcontext

from torch import Tensor

from selfspec.acceptors.host import HostMatching
from selfspec.backends.cache import FINAL, GROWTH, SlotCache
from selfspec.drafters.chains import PlainDrafter
from selfspec.engine.decoder import Decoder
from selfspec.engine.protocols import Backend
from selfspec.engine.request import Request
from selfspec.engine.text import Text
from selfspec.hf.caches import cached_length, extend_cache, load_cache
from selfspec.hf.long_rope import finish_plainly
from selfspec.hf.notices import past_the_rope, slowdowns
from selfspec.methods import Choice
from selfspec.runtime import Runtime
from selfspec.system.machine import upload


def generate(runtime: Runtime, choice: Choice, request: Request) -> Text:
    backend, memory = runtime.backend, runtime.memory
    text = Text(request, backend.parts.device, pause=backend.parts.rope_threshold)
    drafter, acceptor = runtime.prepare(choice, text)
    for notice in slowdowns(text, drafter, backend):
        runtime.notice(notice)
    ahead = min(request.config.max_length - text.start, GROWTH)
    sizes = (len(text.rows), max(map(len, text.texts)) + ahead + drafter.max_nodes, drafter.exits)
    # A caller's cache may hold anything, so nothing that follows from it is kept.
    reuses = not cached_length(request.cache) and memory.may_reuse()
    with backend.lend_cache(*sizes) if drafter.has_few_shapes else nullcontext(backend.new_cache(*sizes)) as cache:
        try:
            known = memory.load_prefixes(text, cache) if reuses else load_cache(request, cache, backend.parts)
            with backend.autograd_off():
                logits = backend.logits(_read(backend, text, known, cache))
            text.stats.rounds += 1
            with memory.keeping_prefixes(text, cache) if reuses else nullcontext():
                HostMatching().accept(PlainDrafter().draft(text, cache), logits, text, cache)
                Decoder(backend, cache, text, drafter, acceptor).run()
                backend.parts.check_position(max(map(len, text.texts)) - 2)
            if is_paused := not all(text.finished):
                runtime.notice(past_the_rope(backend.parts.rope_threshold))
                finish_plainly(text, cache, backend.parts)
        finally:
            if text.noise:
                text.noise.give_back()
        if request.cache is not None and not is_paused:
            extend_cache(request, text.sequences, cache, backend.parts)
    memory.store_answers(text)
    return text


def _read(backend: Backend, text: Text, known: list[int], cache: SlotCache) -> Tensor:
    """The last layer's output at the end of each prompt. A repeat gets the very bits that it got before."""
    ends = text.lengths
    if all(count > end for count, end in zip(known, ends, strict=True)):
        text.stats.cached_tokens = sum(known)
        return cache.read_state(FINAL, upload([[end] for end in ends], text.device))
    starts = list(map(min, known, ends))
    text.stats.cached_tokens = sum(starts)
    return backend.read(text.texts, starts, cache)
