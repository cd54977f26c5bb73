"""A cache that also holds the recurrent states of a hybrid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from selfspec.backends.cache import SlotCache
from selfspec.backends.hybrid.states import Scan, State, Window
from selfspec.models.parts import ModelParts


class HybridCache(SlotCache):
    """A round's accepted nodes enter the states when the next one starts, since only the text knows how many."""

    def __init__(self, parts: ModelParts, rows: int, capacity: int, exits: Sequence[int], heads: bool = True) -> None:
        super().__init__(parts, rows, capacity, exits, heads)
        self.recurrences: dict[tuple[int, int | None], State] = {}  # by layer, and by convolution or None
        for index, kind in enumerate(parts.kinds):
            for slot, like in kind.conv_states.items():
                self.recurrences[index, slot] = Window(like.new_zeros(rows, *like.shape[1:]))
            if (state := kind.recurrent_state) is not None:
                self.recurrences[index, None] = Scan(state.new_zeros(rows, *state.shape[1:], dtype=torch.float32))
        self.settled = torch.zeros(rows, dtype=torch.long, device="cpu")  # how many tokens each row's states hold
        self._paths: Tensor | None = None
        self._spare: dict[tuple[int, int | None], State] = {}

    def reserve(self, lengths: list[int], nodes: int) -> None:
        self.settle(lengths)
        super().reserve(lengths, nodes)

    def keep(self, paths: Tensor | None) -> None:
        super().keep(paths)
        self._paths = None if paths is None else torch.nn.functional.pad(paths.cpu(), (1, 0))

    @torch.inference_mode()
    def settle(self, lengths: list[int]) -> None:
        if logged := [state for state in self.recurrences.values() if state.log]:
            counts = (torch.tensor(lengths, device="cpu") - self.settled).tolist()
            kept = torch.zeros(len(lengths), max(state.log[0].shape[-2] for state in logged), dtype=torch.bool)
            for row, count in enumerate(max(count, 0) for count in counts):
                kept[row, slice(count) if self._paths is None else self._paths[row, :count]] = True
            for state in logged:
                state.commit(kept[:, : state.log[0].shape[-2]].to(state.value.device))
                state.log = []
        self.settled[:], self._paths = torch.tensor(lengths), None

    @contextmanager
    def provisionally(self) -> Iterator[None]:
        """The rounds work on a copy, whose memory is kept: new pages would cost more than the copying."""
        true, settled = self.recurrences, self.settled.clone()
        self._spare = self._spare or {key: type(state)(torch.empty_like(state.value)) for key, state in true.items()}
        for key, state in self._spare.items():
            state.value.copy_(true[key].value)
            state.log = []
        self.recurrences = self._spare
        try:
            yield
        finally:
            self.recurrences, self.settled, self._paths = true, settled, None

    def begin_text(self, positions: Tensor) -> None:
        """Before a pass of plain text. A row goes on from where its states are, or starts afresh."""
        starts, ends = positions[:, [0, -1]].cpu().unbind(1)
        if ((starts != self.settled) & (starts > 0)).any():
            raise RuntimeError("A recurrent state cannot go back to an earlier token.")
        if fresh := (starts < self.settled).nonzero()[:, 0].tolist():
            for state in self.recurrences.values():
                state.value[fresh] = 0
        self.settled[:] = ends + 1

    def keep_rows(self, places: list[int]) -> None:
        super().keep_rows(places)
        self._narrow(places)

    def row(self, row: int) -> "HybridCache":
        view = super().row(row)
        view._narrow(slice(row, row + 1))
        return view

    def _narrow(self, rows: slice | list[int]) -> None:
        self.recurrences = {key: state.of_rows(rows) for key, state in self.recurrences.items()}
        self._spare = {}
        self.settled, self._paths = self.settled[rows], None if self._paths is None else self._paths[rows]
