"""Recurrent states that a draft never changes, so that there is nothing to roll back.

A state holds the committed text. A pass over a tree reads it and logs what each node would add, and `commit` adds
the accepted nodes. `sees`, [rows, tokens, nodes], marks the way to each token of a pass, whose tokens are the last
nodes. Where it is None, the pass is plain text and goes straight into the state.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK, NARROW_CHUNK = 64, 8  # tokens of plain text at once; the second where each key channel has its own decay


class State(ABC):
    def __init__(self, value: Tensor) -> None:
        self.value = value  # [rows, ...], shaped as transformers holds it
        self.log: list[Tensor] = []  # each [rows, ..., nodes, size]

    @abstractmethod
    def commit(self, kept: Tensor) -> None:
        """Adds the logged nodes that `kept`, [rows, nodes], marks. They lie on one path."""

    def of_rows(self, rows: slice | list[int]) -> "State":
        """A slice shares this state's memory."""
        part = copy.copy(self)
        part.value, part.log = self.value[rows], [entries[rows] for entries in self.log]
        return part

    def _extended(self, place: int, entries: Tensor, sees: Tensor) -> Tensor:
        """The log of the nodes before this pass, and then `entries`."""
        start = sees.shape[2] - sees.shape[1]
        return torch.cat([self.log[place][..., :start, :], entries], -2) if start else entries


class Window(State):
    """The last inputs of a causal convolution, [rows, channels, taps]."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, sees: Tensor | None) -> Tensor:
        """`inputs` and the result are [rows, channels, tokens], and `weight` is [channels, 1, taps]."""
        if sees is None:
            text = torch.cat([self.value, inputs.to(self.value.dtype)], -1)
            self.value.copy_(text[..., -self.value.shape[-1] :])
            return F.conv1d(text[..., 1:].to(weight.dtype), weight, bias, groups=len(weight))
        self.log = [self._extended(0, inputs.mT.to(self.value.dtype), sees)]
        mixed = (self._last_inputs(sees) * weight[:, 0].T.contiguous().float()).sum(2)
        return (mixed if bias is None else mixed + bias).to(weight.dtype).mT

    def commit(self, kept: Tensor) -> None:
        self.value.copy_(self._last_inputs(kept[:, None])[:, 0].mT)

    def _last_inputs(self, sees: Tensor) -> Tensor:
        """On the way to each token, [rows, tokens, taps, channels]."""
        rows, _, taps = self.value.shape
        text, seen = torch.cat([self.value.mT, self.log[0]], 1), F.pad(sees, (taps, 0), value=True)
        places = (seen * torch.arange(seen.shape[2], device=seen.device)).sort().values[..., -taps:]
        return text[torch.arange(rows, device=seen.device)[:, None, None], places]


class Scan(State):
    """The matrices S of a gated linear attention. Each token does  S = exp(decay) S + key x update,  and reads S.

    The update is the token's value, or by the delta rule  beta (value - what the decayed S holds under the key).
    Unrolled, a token reads the old S plus its ancestors' updates, so a whole tree takes one pass over S.
    """

    as_matrices: Callable[[Tensor], Tensor]  # views the state as [rows, heads, key size, value size]

    def run(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, sees: Tensor | None
    ) -> Tensor:
        """All are [rows, heads, tokens, size], in float32. A head has one decay, or one for each key channel."""
        if sees is not None:
            return self._run_tree(query, key, value, decay, beta, sees)
        outputs, (rows, _, tokens, _), size = [], key.shape, CHUNK if decay.shape[3] == 1 else NARROW_CHUNK
        for start in range(0, tokens, size):
            chunk, count = (..., slice(start, start + size), slice(None)), min(size, tokens - start)
            chain = torch.ones(rows, count, count, dtype=torch.bool, device=key.device).tril()
            betas = None if beta is None else beta[chunk]
            outputs.append(self._run_tree(query[chunk], key[chunk], value[chunk], decay[chunk], betas, chain))
            self.commit(chain[:, -1])
        self.log = []
        return torch.cat(outputs, 2)

    def _run_tree(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, sees: Tensor
    ) -> Tensor:
        tokens, nodes = sees.shape[1:]
        keys, decays = self._extended(0, key, sees), self._extended(1, decay, sees)
        total = sees[:, None].float() @ decays  # the decay on the way to each token
        totals = self._extended(2, total, sees)
        fading = _exp_where(sees[:, None, :, :, None], total[..., None, :] - totals[..., None, :, :])

        def overlaps(reader: Tensor) -> Tensor:
            """How much of each node's update a token reads, [rows, heads, tokens, nodes]."""
            if fading.shape[-1] == 1:
                return reader @ keys.mT * fading[..., 0]
            return (reader[..., None, :] * keys[..., None, :, :] * fading).sum(-1)

        readers = torch.stack([query] if beta is None else [query, key], 2) * total.exp()[:, :, None]
        from_state = readers.flatten(2, 3) @ self.as_matrices(self.value)
        if beta is not None:  # each update depends on those of its ancestors
            errors, by_key = value - from_state[:, :, tokens:], overlaps(key)
            if start := nodes - tokens:
                errors = errors - by_key[..., :start] @ self.log[3][:, :, :start]
            value = beta * errors
            if tokens > 1:
                coupling = beta * by_key[..., start:]
                value = torch.linalg.solve_triangular(coupling, value, upper=False, unitriangular=True)
        self.log = [keys, decays, totals, updates := self._extended(3, value, sees)]
        return from_state[:, :, :tokens] + overlaps(query) @ updates

    def commit(self, kept: Tensor) -> None:
        keys, decays, totals, updates = self.log
        total = kept[:, None, None].float() @ decays
        faded = keys * _exp_where(kept[:, None, :, None], total - totals)
        matrices = self.as_matrices(self.value).mul_(total.exp().mT)
        matrices.view(-1, *matrices.shape[2:]).baddbmm_(faded.flatten(0, 1).mT, updates.flatten(0, 1))


def _exp_where(mask: Tensor, exponents: Tensor) -> Tensor:
    """Zero elsewhere, and where the result would be so small that a CPU computes slowly with it."""
    return torch.where(mask & (exponents > -40), exponents.clamp(-40, 0).exp(), 0)
