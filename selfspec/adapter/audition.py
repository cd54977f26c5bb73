"""Scores a published head on a short text of the model's own, and keeps the scores for later loads.

A misread head still gives the right text, so only this shows it. The planner needs the scores too.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfspec.adapter.config import take_fingerprint
from selfspec.adapter.files import checksum
from selfspec.chat.templates import ChatTemplate
from selfspec.decoding.backend import Backend
from selfspec.decoding.tree import Tree
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadSpec, Tensors
from selfspec.heads.drafting import HeadLoader
from selfspec.heads.kinds import set_of
from selfspec.heads.layouts import Layout
from selfspec.heads.learning.scores import CANDIDATES, SCORES, Guesses, copies, scored
from selfspec.utils.files import Record, json_bytes, write_files
from selfspec.utils.logs import progress_bar
from selfspec.utils.machine import cache_folder, digest

SCORES_FORMAT = 1
QUESTION = "Explain step by step how a bicycle's gears work, and why they help on a hill."
TOKENS = 96
TEMPERATURE = 0.8  # a greedy text may loop, and then any guess that sticks would seem good
SURE = 2  # standard deviations by which a head must beat chance
SAMPLED = 4096  # numbers of each tensor, by which a head is known again


class StoredScores(Record):
    format_version: int = SCORES_FORMAT
    scores: dict[str, Any]


def audition(layout: Layout, head: Head, backend: Backend, tensors: Tensors) -> HeadSpec:
    """Returns the head's spec with its scores filled in, or refuses the head."""
    samples = {name: checksum(tensor.flatten()[:SAMPLED]) for name, tensor in sorted(tensors.items())}
    name = f"scores-{digest(layout.config, samples, take_fingerprint(backend.parts))}.json"
    with suppress(OSError, ValueError):
        return read_scores(cache_folder() / name, head.spec)
    with backend.autograd_off():
        guesses = _guess_along(head, backend)
    hits, chance = _hits_and_chance(guesses)
    if hits <= chance + SURE * max(chance, 1) ** 0.5:
        raise layout.refusal(
            f"it guesses {hits} of this model's {TOKENS} tokens, which is no better than chance. "
            "Most likely it was made for another model, or its config names the wrong layers"
        )
    spec = scored(head.spec, [guesses])
    with suppress(OSError, SelfSpecError):  # where they cannot be kept, the next load scores it too
        stored = StoredScores(scores=spec.model_dump(include=SCORES))
        write_files(cache_folder(), {name: json_bytes(stored.model_dump())})
    return spec


def read_scores(path: Path, spec: HeadSpec) -> HeadSpec:
    stored = StoredScores.model_validate_json(path.read_bytes())
    if stored.format_version != SCORES_FORMAT or stored.scores.keys() != SCORES:
        raise ValueError("it has another format")
    return HeadSpec.model_validate(spec.model_dump() | stored.scores)


def _guess_along(head: Head, backend: Backend) -> Guesses:
    """The model answers the question a token at a time, and before each the head guesses."""
    assert backend.options.get_tokenizer is not None
    text = ChatTemplate(backend.options.get_tokenizer()).render([{"role": "user", "content": QUESTION}]).tokens()
    start = len(text) - 1
    heads = HeadLoader(backend, set_of(head)).load([head.spec.layer])
    vocabulary = heads.vocabulary
    cache = backend.new_cache(1, start + TOKENS, heads.taps)
    backend.prefill([text[:-1]], [0], cache)
    if heads.has_entries:
        cache.reserve([start], 1)
        heads.catch_up(cache, start)
    generator = torch.Generator().manual_seed(0)
    found: list[tuple[Tensor, ...]] = []
    with progress_bar("Scoring the head", TOKENS) as bar:
        for length in range(start, start + TOKENS):
            cache.reserve([length], 1)
            vocabulary.admit(text[-1:])
            root = Tree.of_root(torch.tensor([text[-1:]], device=backend.parts.device))
            (logits,) = heads.logits(root, cache, 0, redo=int(heads.has_entries))
            logits = logits.flatten().float().nan_to_num(-torch.inf)
            best = logits.topk(min(CANDIDATES, len(logits)))
            tokens = vocabulary.tokens[best.indices].cpu()
            truth = backend.verify(root, cache).flatten().cpu()
            cache.keep(None)
            found.append((best.values.cpu(), tokens, truth.softmax(-1)[tokens], truth.argmax()))
            text.append(int(torch.multinomial((truth / TEMPERATURE).softmax(-1), 1, generator=generator)))
            bar.update()
    logits, tokens, target, right = map(torch.stack, zip(*found, strict=True))
    places = torch.arange(start, start + TOKENS)
    return Guesses(logits, tokens, target, right, *copies(torch.tensor([text]), places))


def _hits_and_chance(guesses: Guesses) -> tuple[int, float]:
    """Chance is how many the same guesses would hit in any other order."""
    matches = guesses.tokens[:, :1] == guesses.right
    return int(matches.diagonal().sum()), float(matches.sum()) / len(matches)
