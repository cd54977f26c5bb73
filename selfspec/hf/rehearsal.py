"""Runs the model's own forward with its layers left out, to see all that it does around them.

It runs on two tokens that seem to follow a very long text. So the masks show windows of any size, at next to no cost.
Nothing in it depends on rounding, so it is as strict in 16 bits and in 4 as in float32.
"""

import copy
import inspect
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from selfspec.errors import first_line
from selfspec.hf.changes import HOOK_TABLES
from selfspec.hf.kinds import LayerKind
from selfspec.hf.sample import FAILURES, ForwardSample
from selfspec.hf.scales import ScaleWatcher
from selfspec.hf.skeleton import Skeleton, cache_keyword
from selfspec.utils.compat import set_attention_name

PAST = 300_006  # tokens; one less than a prime, so that no chunk ends between the next two
HIDDEN = -1e4  # a mask that adds this much or less hides a token
OWN_ARGUMENTS = {"hidden_states", "attention_mask", "per_layer_input"}  # which are checked in other ways


class LongCache(DynamicCache):
    """It holds nothing, but masks are made as if it held all of a long text."""

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return PAST

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return PAST + 2, 0


class Rehearsal:
    """It refuses a model whose forward gives a layer anything that a backend would not."""

    @torch.no_grad()
    def __init__(self, parts: Skeleton, sample: ForwardSample, positions: Tensor) -> None:
        """`positions` are the two tokens', [1, 2]. They had best lie where no sample reaches."""
        self._parts = parts
        self._sample = sample
        self._watcher = ScaleWatcher()
        self._configs: dict[int, Any] = {}  # copies, by their originals' ids
        self._calls: list[dict[str, Any]] = []  # each layer's arguments
        self._last_state = torch.empty(0)
        tokens = positions.new_tensor([sample.text[:2]])
        arguments = {cache_keyword(parts.model): LongCache(config=parts.config), "position_ids": positions}
        try:
            with self._watcher:
                logits = self._stand_in(parts.model)(tokens, use_cache=True, **arguments).logits
        except FAILURES as failure:
            raise parts.refusal(f"cannot run without its layers ({first_line(failure)})") from failure
        self.embedded = self._calls[0]["hidden_states"]
        self._check_states()
        self.embedding_scales = self._watcher.scales_of(self.embedded)
        self.logit_scales = self._watcher.scales_of(logits)

    def check_arguments(self, index: int, given: dict[str, Any]) -> None:
        """Holds what a backend gives layer `index`, such as its rotations, to what the model gave it."""
        for name, value in self._calls[index].items():
            if name not in OWN_ARGUMENTS and not _is_covered(value, given.get(name)):
                raise self._parts.refusal(f"gives its layers `{name}` that selfspec cannot reproduce")

    def read_windows(self, cached: list[LayerKind]) -> tuple[list[LayerKind], int | None]:
        """Returns the kinds with the windows of stock `generate`, and the longest prompt for which those hold.

        A prompt gets the mask's window. A later token gets the cache's, where that is smaller.
        """
        kinds = []
        limits = []
        windows: dict[int, tuple[int | None, bool]] = {}  # by the mask's id, since layers share it
        for kind, call in zip(cached, self._calls, strict=True):
            if kind.keys_of is not None:
                mask = call.get("attention_mask")
                if id(mask) not in windows:
                    windows[id(mask)] = self._read_mask(mask)
                window, is_chunked = windows[id(mask)]
                if not kind.window or (window and window <= kind.window):
                    kind = replace(kind, window=window, is_chunked=is_chunked)
                elif is_chunked:
                    raise self._parts.refusal("attends in chunks that are longer than its cache")
                else:
                    limits.append(kind.window)
            kinds.append(kind)
        return kinds, min(limits, default=None)

    def _read_mask(self, mask: Any) -> tuple[int | None, bool]:
        """Returns its window, and whether that is a chunk."""
        refusal = self._parts.refusal("has an attention mask that does more than hide later or distant tokens")
        if not isinstance(mask, Tensor) or mask.shape != (1, 1, 2, PAST + 2):
            raise refusal
        mask = mask[0, 0].cpu()
        first, second = (mask == 0).byte().argmax(1).tolist()
        for row, start, end in ((mask[0], first, PAST + 1), (mask[1], second, PAST + 2)):
            if row[start:end].any() or not (torch.cat([row[:start], row[end:]]) <= HIDDEN).all():
                raise refusal
        if first == second == 0:
            return None, False
        if second == first + 1:
            return PAST + 1 - first, False
        chunk = getattr(self._parts.config, "attention_chunk_size", None)
        if not (chunk and first == second == PAST - PAST % chunk):
            raise refusal
        return chunk, True

    def _check_states(self) -> None:
        states = [*(call["hidden_states"] for call in self._calls), self._last_state]
        if not all(torch.equal(state.to(self.embedded), self.embedded) for state in states):
            raise self._parts.refusal("changes its hidden states between its layers")

    def _stand_in(self, module: Any) -> Any:
        """Returns a shallow copy, without hooks, of each module that leads to the layers or the LM head."""
        parts = self._parts
        if any(module is layer for layer in parts.layers):
            return _with_forward(module, partial(self._skip_layer, module))
        if module is parts.norm:
            return _with_forward(module, self._normalize)
        if module is parts.embedding or module is parts.lm_head:
            return _with_forward(module, partial(self._run_and_follow, module))
        if not any(part is parts.layers or part is parts.lm_head for part in module.modules()):
            return module
        clone = _with_forward(module, None)
        clone._modules = {name: part and self._stand_in(part) for name, part in module._modules.items()}
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            clone.config = copy.deepcopy(config, self._configs)
            clone.config.output_router_logits = False  # no router runs
            set_attention_name(clone.config, "eager")  # which always gets its whole mask
        return clone

    def _skip_layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(type(layer).forward).parameters)[2:]
        call = dict(zip(["hidden_states", *names], args, strict=False)) | kwargs
        self._calls.append(call)
        hidden = call["hidden_states"].clone()
        extra = self._sample.extra_outputs.get(layer)
        return hidden if extra is None else (hidden, *[None] * extra)

    def _normalize(self, hidden: Tensor) -> Tensor:
        self._last_state = hidden
        return self._watcher.follow(self._parts.norm(hidden))

    def _run_and_follow(self, module: nn.Module, x: Tensor) -> Tensor:
        """The LM head is linear, so a scale before it counts as one after it."""
        scales = self._watcher.scales_of(x)
        return self._watcher.follow(module(x), scales)


def _with_forward(module: nn.Module, forward: Any) -> Any:
    """Returns a shallow copy without hooks. None stands for its class's `forward`."""
    clone = copy.copy(module)
    vars(clone).update({name: OrderedDict() for name in HOOK_TABLES})
    vars(clone).pop("forward", None)
    if forward:
        vars(clone)["forward"] = forward
    return clone


def _is_covered(wanted: Any, given: Any) -> bool:
    """Tells whether we give a layer all the floats that its model does."""
    if isinstance(wanted, tuple):
        return all(map(_is_covered, wanted, given if isinstance(given, tuple) else [None] * len(wanted)))
    if not isinstance(wanted, Tensor) or not (wanted.is_floating_point() or wanted.is_complex()):
        return True
    return isinstance(given, Tensor) and torch.equal(given.to(wanted), wanted)
