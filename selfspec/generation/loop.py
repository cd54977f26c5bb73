"""The body of a call: prefill the prompt, then run rounds until every row is done."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from selfspec.drafters.base import PlainDrafter
from selfspec.engine.backend import Backend
from selfspec.engine.cache import FINAL, GROWTH, KVCache
from selfspec.engine.decoder import Decoder, Drafter
from selfspec.engine.matching import Emitter, HostMatching, walk
from selfspec.engine.request import Request
from selfspec.engine.text import Text
from selfspec.generation.hf_cache import cached_length, extend_cache, load_cache
from selfspec.generation.methods import Choice
from selfspec.generation.runtime import Runtime
from selfspec.models.parts import ModelParts, cache_keyword
from selfspec.utils.machine import upload


def generate(runtime: Runtime, choice: Choice, request: Request) -> Text:
    backend, memory = runtime.backend, runtime.memory
    text = Text(request, backend.parts.device, pause=backend.parts.rope_threshold)
    drafter, acceptor = runtime.prepare(choice, text)
    for notice in slowdowns(text, drafter, backend):
        runtime.notice(notice)
    ahead = min(request.config.max_length - text.start, GROWTH)
    sizes = (len(text.rows), max(map(len, text.texts)) + ahead + drafter.max_nodes, drafter.taps)
    # A caller's cache may hold anything, so nothing that follows from it is kept.
    reuses = not cached_length(request.cache) and memory.may_reuse()
    with backend.lend_cache(*sizes) if drafter.has_few_shapes else nullcontext(backend.new_cache(*sizes)) as cache:
        try:
            known = memory.load_prefixes(text, cache) if reuses else load_cache(request, cache, backend.parts)
            with backend.autograd_off():
                logits = backend.logits(_prefill(backend, text, known, cache))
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


def _prefill(backend: Backend, text: Text, known: list[int], cache: KVCache) -> Tensor:
    """The last layer's output at the end of each prompt. A repeat gets the very bits that it got before."""
    ends = text.lengths
    if all(count > end for count, end in zip(known, ends, strict=True)):
        text.stats.cached_tokens = sum(known)
        return cache.read_state(FINAL, upload([[end] for end in ends], text.device))
    starts = list(map(min, known, ends))
    text.stats.cached_tokens = sum(starts)
    return backend.prefill(text.texts, starts, cache)


def finish_plainly(text: Text, ours: KVCache, parts: ModelParts) -> None:
    """Ends a call past the length at which `dynamic` or `longrope` rope changes.

    From there a pass's frequencies depend on its last position, and Phi-3 prefills its whole text again. So the
    model's own forward takes one token at a time, with the inputs that it would get from stock `generate`.
    `text` has paused with all its rows at one column, and `ours` holds them.
    """
    request, model, keyword = text.request, parts.model, cache_keyword(parts.model)
    cache = DynamicCache(config=parts.config) if request.cache is None else copy.copy(request.cache)
    extend_cache(replace(request, cache=cache), text.sequences, ours, parts)
    only_last = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    text.resume()
    while not all(text.finished):
        ids = text.sequences.to(parts.device)
        mask = F.pad(request.mask, (0, ids.shape[1] - text.start), value=True).to(ids.device, torch.long)
        known = {keyword: cache, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, use_cache=True, **known, **only_last)
        output = model(**inputs, return_dict=True)
        cache = output[keyword]
        text.stats.rounds += 1
        # A finished row only catches up with the others, so it comes after them.
        rows = text.rows if text.in_step else sorted(text.rows, key=text.finished.__getitem__)
        walk(Emitter(text, PlainDrafter().draft(text, ours)), output.logits[:, -1:].float(), rows)
    if request.cache is not None:  # only now, so that an interrupt leaves the caller's as it was
        vars(request.cache).update(vars(cache))


def past_the_rope(threshold: int | None) -> str:
    return (
        f"With more than {threshold} tokens this model's rope changes with the length, so the rest of the answer "
        "comes without speculation. For full speed, keep the text shorter."
    )


def slowdowns(text: Text, drafter: Drafter, backend: Backend) -> Iterator[str]:
    """Of a call that speculates."""
    if text.in_step and len(text.rows) > 1 and drafter.max_nodes > 1:
        yield (
            "This call's processors or criteria expect the whole batch, so its rows advance in step and accept fewer "
            "drafts. For full speed, leave them out, or generate one row at a time."
        )
    if not drafter.has_few_shapes and not backend.traits.free_host_reads:
        yield (
            "This method changes its shape each round, so it runs with no CUDA graphs and uncompiled. "
            "For full speed, use speculation='auto', which samples from the same distribution."
        )
