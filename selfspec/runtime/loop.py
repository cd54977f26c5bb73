"""The body of a call: prefill the prompt, then run rounds until every row is done."""

import copy
import inspect
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import FINAL, GROWTH, KVCache
from selfspec.decoding.decoder import Decoder, Drafter
from selfspec.decoding.matching import Emitter, HostMatching, walk
from selfspec.decoding.recurrent import HybridCache
from selfspec.decoding.request import Request
from selfspec.decoding.text import Text
from selfspec.drafting.base import PlainDrafter
from selfspec.drafting.ngram import Answers
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts, cache_keyword
from selfspec.runtime.hf_cache import cached_length, extend_cache, load_cache
from selfspec.runtime.methods import Choice
from selfspec.runtime.prefix_cache import Lease, Scope, checkpoint_places, turn_start
from selfspec.runtime.runtime import Runtime
from selfspec.utils.machine import upload

WATCHED_PIECE = 192  # tokens of a prompt between two reports of progress, on a CPU


def generate(runtime: Runtime, choice: Choice, request: Request) -> Text:
    text = Text(request, runtime.backend.parts.device, pause=runtime.backend.parts.rope_threshold)
    _check_padding(text, runtime.backend.parts.vocabulary_size)
    run = Run(runtime, choice, text)
    watch = runtime.watch_prefill
    try:
        run.load()
        total = run.left
        while run.left:
            run.prefill(WATCHED_PIECE if watch and text.device.type == "cpu" else None)
            if watch:
                watch(total - run.left, total)
        run.emit_first()
        run.decoder.run()
        run.finish()
    finally:
        run.close()
    return text


class Run:
    """One text on its way through the model, in steps that a scheduler can interleave with those of others."""

    def __init__(self, runtime: Runtime, choice: Choice, text: Text, drafts: Answers | None = None) -> None:
        """It must be closed. N-gram lookup drafts from `drafts`, in the place of earlier answers."""
        backend = runtime.backend
        memory = runtime.memory
        request = text.request
        self.backend = backend
        self.text = text
        self.notice = runtime.notice
        self._memory = memory
        self.scopes = list(map(memory.scope_of, text.texts))
        drafter, acceptor = runtime.prepare(choice, text, drafts or memory.answers(self.scopes[0]))
        for notice in slowdowns(text, drafter, backend):
            self.notice(notice)
        # A caller's cache may hold anything, so nothing that follows from it is kept.
        self._prefixes = memory.prefixes if not cached_length(request.cache) and memory.may_reuse() else None
        self._prompts = list(map(Scope.keys, self.scopes, text.texts))
        self._done = [0] * len(text.rows)  # tokens of each prompt that the cache holds
        self._checkpoints: list[set[int]] = [set() for _ in text.rows]
        # A call that uses no head still records the head's states, so that the next may use one.
        taps = tuple(drafter.taps or (runtime.default_taps if self._prefixes else ()))
        slots = max(map(len, text.texts)) + min(text.room + 1, GROWTH) + drafter.max_nodes
        kind = (backend, memory.adapters, taps, drafter.has_few_shapes, torch.is_inference_mode_enabled())
        lease = self._prefixes.take_latest(self._prompts, kind) if self._prefixes else None
        if not lease:
            copied = 0 if request.cache is None else slots - cached_length(request.cache)  # to the caller's at the end
            runtime.require_room([slots + copied] * len(text.rows), taps)
            sizes = (len(text.rows), slots, taps)
            lent = backend.lend_cache(*sizes) if drafter.has_few_shapes else nullcontext(backend.new_cache(*sizes))
            lease = Lease(lent, kind, memory.adapters)
        self._lease = lease
        self.cache = lease.cache
        self.decoder = Decoder(backend, self.cache, text, drafter, acceptor)

    @property
    def left(self) -> int:
        """Tokens that are still to be prefilled."""
        return sum(map(len, self._prompts)) - sum(self._done)

    def load(self) -> None:
        """Fills the cache with what is known of the prompts. Until the prefill begins, it may be called again."""
        text = self.text
        lease = self._lease
        self.cache.grow(max(map(len, self._prompts)) + self.decoder.drafter.max_nodes)
        if not self._prefixes:
            self._done = load_cache(text.request, self.cache, self.backend.parts)
        else:
            self._done = shared = self._prefixes.load(lease, self._prompts)
            ends = text.request.plain_stops[1]
            lease.turn_start = turn_start(text.texts[0], ends)
            if isinstance(self.cache, HybridCache):
                starts = [prompt[:count] for prompt, count in zip(self._prompts, shared, strict=True)]
                self._done = self._prefixes.restore(lease, starts)
                rows = zip(text.texts, self._done, shared, strict=True)
                self._checkpoints = [checkpoint_places(tokens, ends, *counts) for tokens, *counts in rows]
        if not text.stats.new_tokens:
            text.stats.cached_tokens = sum(self._done)

    def prefill(self, most: int | None = None) -> None:
        """Runs the next piece: up to `most` tokens of one prompt, or all of a batch that needs no checkpoints."""
        texts = self.text.texts
        with self.backend.autograd_off():
            if len(texts) > 1 and not isinstance(self.cache, HybridCache):
                self.backend.prefill(texts, list(map(min, self._done, self.text.lengths)), self.cache)
                self._done = list(map(len, texts))
                return
            row, start = next((row, done) for row, done in enumerate(self._done) if done < len(texts[row]))
            stops = (len(texts[row]), start + (most or len(texts[row])), *self._checkpoints[row])
            end = min(stop for stop in stops if stop > start)
            self.backend.prefill([texts[row][:end]], [start], self.cache.row(row) if len(texts) > 1 else self.cache)
        self._done[row] = end
        if self._prefixes and len(texts) == 1:
            self._lease.held += self._prompts[0][len(self._lease.held) : end]
        if self._prefixes and end in self._checkpoints[row]:
            self._prefixes.checkpoint(self._lease, row, self._prompts[row][:end])

    def emit_first(self) -> None:
        """The token after the prompt. A repeated prompt gets the very bits that it got before."""
        text = self.text
        cache = self.cache
        if self._prefixes and len(text.rows) > 1:  # now, since a row that ends early leaves the cache
            self._prefixes.store(self._lease, self._prompts)
        with self.backend.autograd_off():
            ends = upload([[end] for end in text.lengths], text.device)
            logits = self.backend.logits(cache.read_state(FINAL, ends))
        text.stats.rounds += 1
        HostMatching().accept(PlainDrafter().draft(text, cache), logits, text, cache)

    def finish(self) -> None:
        """After the last round."""
        text = self.text
        request = self.text.request
        parts = self.backend.parts
        parts.check_position(max(map(len, text.texts)) - 2)
        self.remember()
        if not all(text.finished):
            self.notice(past_the_rope(parts.rope_threshold))
            finish_plainly(text, self.cache, parts)
        elif request.cache is not None:
            extend_cache(request, text.sequences, self.cache, parts)
        ends = request.plain_stops[1]
        for scope, tokens, length in zip(self.scopes, text.texts, request.mask.sum(1).tolist(), strict=True):
            self._memory.record(scope, tokens[:length], _without_padding(tokens[length:], ends, text.pad), ends)

    def remember(self) -> None:
        """Between rounds: the prefix cache gets the answers so far, and not only their prompts."""
        if not self._prefixes or self.backend.parts.limits_prompt_steps:  # as a prompt, an answer gets other states
            return
        texts = [self.scopes[row].keys(self.text.texts[row][:-1]) for row in self.text.rows]
        if len(self._prompts) > 1:
            self._prefixes.store(self._lease, texts)
        else:
            self._lease.held = texts[0]
        if isinstance(self.cache, HybridCache):
            self.cache.settle(self.text.lengths)
            for place, keys in enumerate(texts):
                self._prefixes.checkpoint(self._lease, place, keys)

    def close(self) -> None:
        """However the call has ended, what it has prefilled is kept."""
        if self.text.noise and not self.text.request.generator:
            self.text.noise.give_back()
        if self._prefixes:
            self._prefixes.keep(self._lease)
        else:
            self._lease.close()


def _check_padding(text: Text, vocabulary_size: int) -> None:
    """A row that ends before the others runs on with the pad token."""
    if text.fillers is None or text.pad is None or 0 <= text.pad < vocabulary_size:
        return
    length, ends = text.request.plain_stops
    if not length or any(end < vocabulary_size for end in ends):
        raise SelfSpecError(
            f"The pad token {text.pad} lies outside the model's ids, 0..{vocabulary_size - 1}. "
            "Give generate a pad_token_id among them, such as the EOS token's."
        )


def _without_padding(answer: list[int], ends: Collection[int], pad: int | None) -> list[int]:
    """A row of a batch may be padded from its end on, until the others have finished."""
    last = next((place for place, token in enumerate(answer) if token in ends), None)
    if last is None:
        last = max((place for place, token in enumerate(answer) if token != pad), default=0)
    return answer[: last + 1]


def finish_plainly(text: Text, ours: KVCache, parts: ModelParts) -> None:
    """Ends a call past the length at which `dynamic` or `longrope` rope changes.

    From there a pass's frequencies depend on its last position, and Phi-3 prefills its whole text again. So the
    model's own forward takes one token at a time, with the inputs that it would get from stock `generate`.
    `text` has paused with all its rows at one column, and `ours` holds them.
    """
    request = text.request
    model = parts.model
    keyword = cache_keyword(parts.model)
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
