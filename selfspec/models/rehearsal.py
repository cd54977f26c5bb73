"""Runs the model's own forward with its layers left out, to see all that it does around them.

It runs on two tokens that seem to follow a very long text. So the masks show windows of any size, at next to no cost.
Nothing in it depends on rounding, so it is as strict in 16 bits and in 4 as in float32.
"""

import copy
import inspect
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from selfspec.errors import first_line
from selfspec.models.changes import HOOK_TABLES
from selfspec.models.kinds import LayerKind
from selfspec.models.sample import FAILURES, cache_keyword
from selfspec.models.scales import ScaleWatcher
from selfspec.utils.compat import set_attention_name

if TYPE_CHECKING:
    from selfspec.models.parts import ModelParts

PAST = 300_006  # tokens; one less than a prime, so that no chunk ends between the next two
HIDDEN = -1e4  # a mask that adds this much or less hides a token
OWN_ARGUMENTS = {"self", "hidden_states", "attention_mask", "per_layer_input"}  # which are checked in other ways


class LongCache(DynamicCache):
    """It holds nothing, but masks are made as if it held all of a long text."""

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return PAST

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return PAST + 2, 0


class Rehearsal:
    """It refuses a model whose forward gives a layer anything that a backend would not."""

    @torch.no_grad()
    def __init__(self, parts: "ModelParts") -> None:
        self._parts = parts
        self._watcher = ScaleWatcher()
        self._configs: dict[int, Any] = {}  # copies, by their originals' ids
        self._calls: list[dict[str, Any]] = []  # each layer's arguments
        self._last_state = torch.empty(0)
        end = min(PAST, getattr(parts.config, "max_position_embeddings", None) or PAST)
        self._positions = parts.clamp(torch.arange(end - 2, end, device=parts.input_device)[None])
        tokens = self._positions.new_tensor([parts.sample.text[:2]])
        arguments = {cache_keyword(parts.model): LongCache(config=parts.config), "position_ids": self._positions}
        try:
            with self._watcher:
                logits = self._stand_in(parts.model)(tokens, use_cache=True, **arguments).logits
        except FAILURES as failure:
            raise parts.refusal(
                f"has a forward that cannot run without its layers ({first_line(failure)})"
            ) from failure
        self._check_states()
        self._check_arguments()
        self.embedding_scales = self._watcher.scales_of(self._calls[0]["hidden_states"])
        self.logit_scales = self._watcher.scales_of(logits)

    def read_windows(self) -> tuple[list[LayerKind], int | None]:
        """The layers' kinds with the windows of stock `generate`, and the longest prompt for which those hold.

        A prompt gets the mask's window. A later token gets the cache's, where that is smaller.
        """
        kinds, limits = [], []
        windows: dict[int, tuple[int | None, bool]] = {}  # by the mask's id, since layers share it
        for kind, call in zip(self._parts.kinds, self._calls, strict=True):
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
        """Its window, and whether that is a chunk."""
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
        first, *others = [call["hidden_states"] for call in self._calls]
        if not all(torch.equal(state.to(first), first) for state in (*others, self._last_state)):
            raise self._parts.refusal("changes its hidden states between its layers")

    def _check_arguments(self) -> None:
        """Rotations and their like, at a position that no sample reaches."""
        parts = self._parts
        ours: dict[str | None, dict[str, Any]] = {}
        for index, (kind, call) in enumerate(zip(parts.kinds, self._calls, strict=True)):
            if kind.keys_of is None:
                continue
            if kind.name not in ours:
                rotations = parts.rotations(call["hidden_states"], self._positions, index)
                ours[kind.name] = parts.layer_arguments(self._positions, rotations)
            for name in call.keys() - OWN_ARGUMENTS:
                if not _is_covered(call[name], ours[kind.name].get(name)):
                    raise parts.refusal(f"gives its layers `{name}` that selfspec cannot reproduce")

    def _stand_in(self, module: Any) -> Any:
        """A shallow copy, without hooks, of each module that leads to the layers or the LM head."""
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
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            clone.config = copy.deepcopy(config, self._configs)
            clone.config.output_router_logits = False  # no router runs
            set_attention_name(clone.config, "eager")  # which always gets its whole mask
        return clone

    def _skip_layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(type(layer).forward).parameters)[2:]
        call = dict(zip(["hidden_states", *names], args, strict=False)) | kwargs
        self._calls.append(call)
        hidden = call["hidden_states"].clone()
        extra = self._parts.sample.extra_outputs.get(layer)
        return hidden if extra is None else (hidden, *[None] * extra)

    def _normalize(self, hidden: Tensor) -> Tensor:
        self._last_state = hidden
        return self._watcher.follow(self._parts.norm(hidden))

    def _run_and_follow(self, module: nn.Module, x: Tensor) -> Tensor:
        """The LM head is linear, so a scale before it counts as one after it."""
        scales = self._watcher.scales_of(x)
        return self._watcher.follow(module(x), scales)


def _with_forward(module: nn.Module, forward: Any) -> Any:
    """A shallow copy without hooks. None stands for its class's `forward`."""
    clone = copy.copy(module)
    vars(clone).update({name: OrderedDict() for name in HOOK_TABLES})
    vars(clone).pop("forward", None)
    if forward:
        vars(clone)["forward"] = forward
    return clone


def _is_covered(theirs: Any, ours: Any) -> bool:
    """Whether we give a layer all the floats that its model does."""
    if isinstance(theirs, tuple):
        return all(map(_is_covered, theirs, ours if isinstance(ours, tuple) else [None] * len(theirs)))
    if not isinstance(theirs, Tensor) or not (theirs.is_floating_point() or theirs.is_complex()):
        return True
    return isinstance(ours, Tensor) and torch.equal(ours.to(theirs), theirs)
