"""The recurrent part of a cache, which only a hybrid fills. A draft never changes it, so nothing is rolled back.

A state holds the committed text. A pass over a tree reads it and logs what each node would add, and `commit` adds
the accepted nodes. `sees`, [rows, tokens, nodes], marks the way to each token of a pass, whose tokens are the last
nodes. Where it is None, the pass is plain text and goes straight into the state.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.hf.parts import ModelParts

CHUNK = 64  # tokens of plain text at once
NARROW_CHUNK = 8  # the same, where each key channel has its own decay

StateKey = tuple[int, int | None]  # a layer, and one of its convolutions or None for its scan
AnyPart = TypeVar("AnyPart", bound="RecurrentPart")


class State(ABC):
    """Holds what one mixer carries from token to token, and a log of what a round's nodes would add to it."""

    def __init__(self, value: Tensor) -> None:
        self.value = value  # [rows, ...], shaped as transformers holds it
        self.log: dict[int, Tensor] = {}  # each [rows, ..., nodes, size]
        self.room = 0  # if not 0, the log has so many nodes and stays in place, as a recorded graph needs

    @abstractmethod
    def commit(self, kept: Tensor) -> None:
        """Adds the logged nodes that `kept`, [rows, nodes], marks. They lie on one path."""

    def of_rows(self, rows: slice | list[int]) -> "State":
        """Returns these rows of the state. A slice shares its memory."""
        part = copy.copy(self)
        part.value = self.value[rows]
        part.log = {place: entries[rows] for place, entries in self.log.items()}
        return part

    def _extended(self, place: int, entries: Tensor, sees: Tensor) -> Tensor:
        """Logs `entries` after the nodes of earlier passes, and returns all those."""
        start = sees.shape[2] - sees.shape[1]
        end = sees.shape[2]
        if not self.room:
            if start:
                entries = torch.cat([self.log[place][..., :start, :], entries], -2)
            self.log[place] = entries
            return entries
        if place not in self.log:
            with torch.inference_mode(False):  # the next call may be outside it
                self.log[place] = entries.new_zeros(*entries.shape[:-2], self.room, entries.shape[-1])
        self.log[place][..., start:end, :] = entries
        return self.log[place][..., :end, :]


class Window(State):
    """Holds the last inputs of a causal convolution, [rows, channels, taps]."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, sees: Tensor | None) -> Tensor:
        """`inputs` and the result are [rows, channels, tokens], and `weight` is [channels, 1, taps]."""
        if sees is None:
            text = torch.cat([self.value, inputs.to(self.value.dtype)], -1)
            self.value.copy_(text[..., -self.value.shape[-1] :])
            return F.conv1d(text[..., 1:].to(weight.dtype), weight, bias, groups=len(weight))
        self._extended(0, inputs.mT.to(self.value.dtype), sees)
        mixed = (self._last_inputs(sees) * weight[:, 0].T.contiguous().float()).sum(2)
        return (mixed if bias is None else mixed + bias).to(weight.dtype).mT

    def commit(self, kept: Tensor) -> None:
        self.value.copy_(self._last_inputs(kept[:, None])[:, 0].mT)

    def _last_inputs(self, sees: Tensor) -> Tensor:
        """Returns the window after each token, [rows, tokens, taps, channels]."""
        rows, _, taps = self.value.shape
        text = torch.cat([self.value.mT, self.log[0]], 1)
        seen = F.pad(sees, (taps, 0), value=True)
        places = (seen * torch.arange(seen.shape[2], device=seen.device)).sort().values[..., -taps:]
        return text[torch.arange(rows, device=seen.device)[:, None, None], places]


class Scan(State):
    """Holds the matrices S of a gated linear attention.

    Each token does  S = exp(decay) S + key x update,  and reads S.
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
        outputs = []
        rows, _, tokens, _ = key.shape
        size = CHUNK if decay.shape[3] == 1 else NARROW_CHUNK
        text = copy.copy(self)  # it shares the state, and has a log of its own
        text.log = {}
        text.room = 0
        for start in range(0, tokens, size):
            chunk = (..., slice(start, start + size), slice(None))
            count = min(size, tokens - start)
            chain = torch.ones(rows, count, count, dtype=torch.bool, device=key.device).tril()
            betas = None if beta is None else beta[chunk]
            outputs.append(text._run_tree(query[chunk], key[chunk], value[chunk], decay[chunk], betas, chain))
            text.commit(chain[:, -1])
        return torch.cat(outputs, 2)

    def _run_tree(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, sees: Tensor
    ) -> Tensor:
        tokens, nodes = sees.shape[1:]
        keys = self._extended(0, key, sees)
        decays = self._extended(1, decay, sees)
        total = _matmul(sees[:, None].float(), decays)  # the decay on the way to each token
        totals = self._extended(2, total, sees)
        fading = _exp_where(sees[:, None, :, :, None], total[..., None, :] - totals[..., None, :, :])

        def overlaps(reader: Tensor) -> Tensor:
            """Says how much of each node's update a token reads, [rows, heads, tokens, nodes]."""
            if fading.shape[-1] == 1:
                return reader @ keys.mT * fading[..., 0]
            return (reader[..., None, :] * keys[..., None, :, :] * fading).sum(-1)

        readers = torch.stack([query] if beta is None else [query, key], 2) * total.exp()[:, :, None]
        from_state = readers.flatten(2, 3) @ self.as_matrices(self.value)
        if beta is not None:  # each update depends on those of its ancestors
            errors = value - from_state[:, :, tokens:]
            by_key = overlaps(key)
            start = nodes - tokens
            if start:
                errors = errors - _matmul(by_key[..., :start], self.log[3][:, :, :start])
            value = beta * errors
            if tokens > 1:
                coupling = beta * by_key[..., start:]
                value = torch.linalg.solve_triangular(coupling, value, upper=False, unitriangular=True)
        return from_state[:, :, :tokens] + _matmul(overlaps(query), self._extended(3, value, sees))

    def commit(self, kept: Tensor) -> None:
        keys, decays, totals, updates = self.log.values()
        total = _matmul(kept[:, None, None].float(), decays)
        faded = keys * _exp_where(kept[:, None, :, None], total - totals)
        matrices = self.as_matrices(self.value).mul_(total.exp().mT)
        matrices.view(-1, *matrices.shape[2:]).baddbmm_(faded.flatten(0, 1).mT, updates.flatten(0, 1))


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies over nodes. With just one, torch would use Triton on CUDA, which needs a compiler."""
    return left * right if left.shape[-1] == 1 else left @ right


def _exp_where(mask: Tensor, exponents: Tensor) -> Tensor:
    """Gives zero outside the mask, and where the result would be so small that a CPU computes slowly with it."""
    return torch.where(mask & (exponents > -40), exponents.clamp(-40, 0).exp(), 0)


class RecurrentPart:
    """Holds the states of all of a model's mixers. It is empty, and false, for a model that has none.

    A round's accepted nodes enter the states when the next one starts, since only the text knows how many they are.
    """

    def __init__(self, parts: ModelParts, rows: int) -> None:
        self.states: dict[StateKey, State] = {}
        for index, kind in enumerate(parts.kinds):
            for slot, like in kind.conv_states.items():
                self.states[index, slot] = Window(like.new_zeros(rows, *like.shape[1:]))
            if (scan := kind.recurrent_state) is not None:
                self.states[index, None] = Scan(scan.new_zeros(rows, *scan.shape[1:], dtype=torch.float32))
        self._settled = torch.zeros(rows, dtype=torch.long, device="cpu")  # how many tokens each row's states hold
        self._paths: Tensor | None = None  # the last round's accepted nodes, or None if they follow the root in order
        self._spare: dict[StateKey, State] = {}

    def __bool__(self) -> bool:
        return bool(self.states)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for state in self.states.values() for tensor in (state.value, *state.log.values())]

    def begin_text(self, positions: Tensor) -> None:
        """Starts a pass of plain text. A row goes on from where its states are, or starts afresh."""
        starts, ends = positions[:, [0, -1]].cpu().unbind(1)
        if ((starts != self._settled) & (starts > 0)).any():
            raise RuntimeError("A recurrent state cannot go back to an earlier token.")
        if fresh := (starts < self._settled).nonzero()[:, 0].tolist():
            for state in self.states.values():
                state.value[fresh] = 0
        self._settled[:] = ends + 1

    def begin_round(self, lengths: list[int], nodes: int) -> None:
        """Starts a round of at most `nodes` nodes."""
        self.settle(lengths)

    def keep(self, paths: Tensor | None) -> None:
        """Notes the round's accepted nodes, for `settle`."""
        self._paths = paths

    def settle(self, lengths: list[int]) -> None:
        """Adds as many of the last round's accepted nodes as bring each row to its length, and drops the others."""
        counts = [max(length - settled, 0) for length, settled in zip(lengths, self._settled.tolist(), strict=True)]
        self._commit(counts)
        self._forget_round()
        with torch.inference_mode():  # in which the cache may have been made
            self._settled[:] = torch.tensor(lengths, device="cpu")

    @contextmanager
    def provisionally(self) -> Iterator[None]:
        """The rounds inside it work on a copy, whose memory is kept: new pages would cost more than the copying."""
        true = self.states
        settled = self._settled.clone()
        if not self._spare:
            self._spare = {key: type(state)(torch.empty_like(state.value)) for key, state in true.items()}
        for key, state in self._spare.items():
            state.value.copy_(true[key].value)
        self._use(self._spare)
        try:
            yield
        finally:
            self._forget_round()
            self._use(true)
            self._settled = settled

    def of_rows(self: AnyPart, rows: slice | list[int]) -> AnyPart:
        """Returns these rows. A slice shares this part's memory."""
        part = copy.copy(self)
        part._use({key: state.of_rows(rows) for key, state in self.states.items()})
        part._settled = self._settled[rows]
        part._paths = None if self._paths is None else self._paths[rows]
        part._spare = {}
        return part

    def copy_row(self, row: int, source: "RecurrentPart", source_row: int) -> None:
        """Both parts must be settled."""
        for key, state in self.states.items():
            state.value[row] = source.states[key].value[source_row]
            for entries in state.log.values():  # a mask does not hide what is not a number
                entries[row] = 0
        self._settled[row] = source._settled[source_row]

    def empty(self) -> None:
        for tensor in (*self.tensors, self._settled):
            tensor.zero_()
        self._forget_round()

    def _use(self, states: dict[StateKey, State]) -> None:
        self.states = states

    @torch.inference_mode()
    def _commit(self, counts: list[int]) -> None:
        """Adds so many of each row's accepted nodes to the states."""
        logged = [state for state in self.states.values() if state.log]
        if not logged:
            return
        nodes = range(max(state.log[0].shape[-2] for state in logged))
        kept = torch.tensor([[node in path for node in nodes] for path in self._accepted(counts)], device="cpu")
        for state in logged:
            state.commit(kept[:, : state.log[0].shape[-2]].to(state.value.device))

    def _accepted(self, counts: list[int]) -> list[list[int]]:
        """Lists so many of each row's accepted nodes, the root first."""
        if self._paths is None:
            return [list(range(count)) for count in counts]
        return [[0, *path][:count] for path, count in zip(self._paths.tolist(), counts, strict=True)]

    def _forget_round(self) -> None:
        self._paths = None
        for state in self.states.values():
            state.log = {}
