"""Ends a call past the length at which a `dynamic` or `longrope` rope changes.

From there a pass's frequencies depend on its last position, and Phi-3 prefills its whole text again. So the model's
own forward takes one token at a time, with the inputs that it would get from stock `generate`.
"""

import copy
import inspect
from dataclasses import replace

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from selfspec.decoding.cache import KVCache
from selfspec.decoding.matching import Emitter, walk
from selfspec.decoding.text import Text
from selfspec.drafting.base import PlainDrafter
from selfspec.hf.parts import ModelParts, cache_keyword
from selfspec.runtime.hf_cache import extend_cache


def finish_plainly(text: Text, ours: KVCache, parts: ModelParts) -> None:
    """Writes the rest of `text`, which has paused with all its rows at one column. `ours` holds those rows."""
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
