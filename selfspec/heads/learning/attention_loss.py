"""Two losses guide a draft layer's attention, which the next-token loss alone leaves useless.

Under Muon its scores grow until each head sees one token and no gradient is left. And it is slow to find out that
text repeats itself, because looking in the right place pays only once what is read there is passed on.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from selfspec.heads.learning.batches import PADDING
from selfspec.hf.attention import GROUPED_ATTENTION, grouped_attention
from selfspec.utils.compat import attention_name, set_attention_name

WATCHED_ATTENTION = "selfspec_watched"
WIDEST_SPREAD = 6.0  # the standard deviation of one query's scores; a frozen layer's is 1 to 3
SAMPLED_QUERIES = 16  # of a row, to measure the spread
GUIDED_HEADS = slice(None, None, 3)  # the others are free to look elsewhere
LOOK_WEIGHT = 0.5
READ_WEIGHT = 0.3


class AttentionLoss:
    """Watches a draft layer's first pass over a batch. It stays blind in a family that takes no attention function."""

    def __init__(self, layer: nn.Module, scale: Tensor) -> None:
        """`scale` is the usual size of the state that attention adds to."""
        self.scale = scale
        self.seen: dict[str, Tensor] = {}
        attention: Any = next((part for part in layer.modules() if hasattr(part, "is_causal")), None)
        if not hasattr(attention, "config"):
            return
        eager = getattr(inspect.getmodule(type(attention)), "eager_attention_forward", None)
        self.attend: Any = grouped_attention if attention_name(attention.config) == GROUPED_ATTENTION else eager
        if eager:
            AttentionInterface.register(
                WATCHED_ATTENTION, lambda module, *args, **kwargs: module.watch(*args, **kwargs)
            )
            set_attention_name(attention.config, WATCHED_ATTENTION)
            attention.watch = lambda *args, **kwargs: self._watch(attention, *args, **kwargs)
            attention.register_forward_hook(lambda module, inputs, outputs: self.see_output(outputs[0]))

    def _watch(self, attention: nn.Module, queries: Tensor, keys: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.see(queries, keys, kwargs.get("scaling"))
        return self.attend(attention, queries, keys, *args, **kwargs)

    def see(self, queries: Tensor, keys: Tensor, scaling: float | None = None) -> None:
        if not self.seen:
            self.seen["queries"] = queries * (scaling or queries.shape[-1] ** -0.5)
            self.seen["keys"] = keys

    def see_output(self, output: Tensor) -> None:
        if self.seen:
            self.seen.setdefault("output", output)

    def saturation(self) -> Tensor:
        """This loss is zero while every head's scores are narrow enough to learn."""
        stride = math.ceil(self.seen["queries"].shape[2] / SAMPLED_QUERIES)
        scores = self._scores(slice(None), slice(None, None, stride)).float()
        variances = scores.var(-1, correction=0).mean((0, 1))
        return (variances / WIDEST_SPREAD**2).clamp(min=1).log().square().mean()

    def copying(self, text: Tensor, surprise: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Where a pair of tokens recurs, some heads must look at its earlier end, and the output must name it.

        `surprise` is the cross-entropy of some tokens, given the attention's output alone.
        """
        sources = repeats(text)
        recurs = sources.any(-1)
        if not recurs.any():
            return text.new_zeros((), dtype=torch.float32)
        scores = self._scores(GUIDED_HEADS, slice(None))[recurs].float()
        ahead = torch.arange(text.shape[1], device=text.device) > recurs.nonzero()[:, 1:]
        anywhere = scores.masked_fill(ahead[:, None], -torch.inf).logsumexp(-1)
        there = scores.masked_fill(~sources[recurs][:, None], -torch.inf).logsumexp(-1)
        read = surprise(self.seen["output"][recurs].float(), text.roll(-1, 1)[recurs])
        return LOOK_WEIGHT * (anywhere - there).mean() + READ_WEIGHT * read

    def _scores(self, heads: slice, positions: slice) -> Tensor:
        """Returns the attention's scores as [rows, queries, heads, keys]."""
        queries = self.seen["queries"]
        keys = self.seen["keys"]
        keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
        return (queries[:, heads, positions].to(keys.dtype) @ keys[:, heads].mT).transpose(1, 2)


def repeats(text: Tensor) -> Tensor:
    """Marks [rows, t, s] where s is not after t, and tokens s-1 and s are the same as tokens t and t+1."""
    before = F.pad(text[:, :-1], (1, 0), value=PADDING)
    after = F.pad(text[:, 1:], (0, 1), value=PADDING)
    same = (text[..., None] == before[:, None]) & (after[..., None] == text[:, None])
    return (same & (after != PADDING)[..., None]).tril()
