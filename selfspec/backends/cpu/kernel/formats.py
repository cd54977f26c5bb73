"""The kernel's weight formats. Each lays panels of outputs side by side, so that a product reads front to back."""

from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.arena import Arena, allocate
from selfspec.backends.cpu.kernel.interface import check, count_threads, ffi, pointer
from selfspec.errors import SelfSpecError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)  # in the order of the kernel's enum
MOST_CORRECTIONS = 1 / 128  # of a panel's weights; each takes 64 bits
DENSE_ROWS = 4096  # unpacked at once


class Panels:
    format: int
    data: Tensor
    dtype = torch.float32  # that holds the weights exactly
    scales: Tensor | None = None

    def __init__(self, library: Any, shape: torch.Size) -> None:
        self.library = library
        self.shape = shape
        self.width = library.panel_width()
        self.count = -(-shape[0] // self.width)

    @property
    def bits(self) -> float:
        raise NotImplementedError

    @property
    def tensors(self) -> list[Tensor]:
        """These hold the weights."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def describe(self) -> Any:
        """Returns a new `Matrix` for C, which points into this object."""
        struct = ffi.new("Matrix *", [pointer(self.data, self.data.shape, self.data.dtype), *self.shape, self.format])
        struct.scales = pointer(self.scales, (self.count * self.width,))
        return struct

    def rows(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        rows = torch.empty(*ids.shape, self.shape[1], dtype=torch.float32)
        arrays = pointer(rows, rows.shape), self.describe(), pointer(ids, ids.shape, torch.long)
        check(self.library.read_outputs(*arrays, ids.numel(), count_threads()))
        return rows

    def dense(self) -> Tensor:
        return torch.cat([self.rows(ids).to(self.dtype) for ids in torch.arange(self.shape[0]).split(DENSE_ROWS)])


class PlainPanels(Panels):
    """They hold the weights as they came."""

    def __init__(self, library: Any, weight: Tensor, arena: Arena | None = None) -> None:
        super().__init__(library, weight.shape)
        outputs, inputs = weight.shape
        width = self.width
        self.dtype = weight.dtype
        paired = weight.dtype == torch.bfloat16 and inputs % 32 == 0 and library.request_amx()
        self.format = library.PAIRED if paired else FLOATS.index(weight.dtype)
        weight = weight.unflatten(1, (-1, 2 if paired else 1))  # AMX takes two inputs at once
        self.data = allocate((self.count, weight.shape[1], width, weight.shape[2]), weight.dtype, arena)
        whole = outputs // width
        self.data[:whole] = weight[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
        self.data[whole:] = 0
        self.data[whole : whole + 1, :, : outputs % width] = weight[whole * width :].transpose(0, 1)

    @property
    def bits(self) -> float:
        return 8 * self.dtype.itemsize

    def rows(self, ids: Tensor) -> Tensor:
        return self.data[ids // self.width, :, ids % self.width].flatten(-2)


class TwelvePanels(Panels):
    """They hold bfloat16 in 12 bits, exactly: see twelve.h. They may be used only if `is_whole`."""

    dtype = torch.bfloat16
    bits = 12

    def __init__(self, library: Any, weight: Tensor, arena: Arena | None = None) -> None:
        super().__init__(library, weight.shape)
        self.format = library.TWELVE
        inputs = weight.shape[1]
        weight = weight.contiguous()
        self.data = allocate((self.count, inputs * 3 // 4, self.width), torch.int16, arena)
        self.scales = torch.empty(self.count * self.width, dtype=torch.float32)
        room = int(MOST_CORRECTIONS * inputs * self.width) + 4
        counts = torch.empty(self.count, dtype=torch.long)
        self.corrections = torch.empty(self.count, room, dtype=torch.long)
        self.starts = torch.zeros(self.count + 1, dtype=torch.long)
        arrays = pointer(counts, (self.count,), torch.long), room, pointer(weight, self.shape, self.dtype)
        check(library.pack_twelve(self.describe(), *arrays, count_threads()))
        self.is_whole = bool(counts.min() >= 0)
        used = torch.arange(room) < counts[:, None]
        self.corrections = self.corrections[used]
        self.starts[1:] = counts.cumsum(0)

    def describe(self) -> Any:
        struct = super().describe()
        struct.corrections = pointer(self.corrections, self.corrections.shape, torch.long)
        struct.starts = pointer(self.starts, (self.count + 1,), torch.long)
        return struct


class GroupPanels(Panels):
    """They hold the weights rounded to 4 or 8 bits: see groups.h."""

    def __init__(self, library: Any, shape: torch.Size, level_bits: int, arena: Arena | None = None) -> None:
        super().__init__(library, shape)
        self.format = library.INT4 if level_bits == 4 else library.INT8
        self.level_bits = level_bits
        self._supergroups = -(-shape[1] // library.SUPERGROUP)
        words = 2 * self._supergroups + level_bits * -(-shape[1] // library.GROUP)  # of one output
        self.data = allocate((self.count, words, 2, self.width // 2), torch.int32, arena)

    @classmethod
    def of(cls, source: Panels, level_bits: int, arena: Arena | None = None) -> "GroupPanels":
        panels = cls(source.library, source.shape, level_bits, arena)
        panels.fill(source)
        return panels

    @property
    def bits(self) -> float:
        return self.level_bits + 64 / self.library.SUPERGROUP

    def fill(self, source: Panels, feedback: Tensor | None = None) -> None:
        """Rounds the weights of `source`. quantize.h explains the feedback."""
        size = self.library.SUPERGROUP
        address = pointer(feedback, (self._supergroups, size, size))
        check(self.library.quantize(self.describe(), source.describe(), address, count_threads()))

    def check_finite(self) -> None:
        words = 2 + self.level_bits * self.library.SUPERGROUP // self.library.GROUP
        if not self.data[:, 1::words].view(torch.float32).isfinite().all():  # the scales
            raise SelfSpecError("The model holds weights that are inf or nan, so it cannot be quantised.")

    def by_output(self) -> Tensor:
        """Returns each output's words, in a layout that is the same on any CPU."""
        return self.data[self._places(torch.arange(self.shape[0]))]

    def set_outputs(self, ids: Tensor, words: Tensor) -> None:
        self.data[self._places(ids)] = words

    def _places(self, ids: Tensor) -> tuple[Tensor | slice, ...]:
        lanes = ids % self.width
        return ids // self.width, slice(None), lanes % 2, lanes // 2


def exact_panels(library: Any, weight: Tensor, arena: Arena | None = None) -> Panels:
    """The weights alone choose the format, never a timing, so two loads give the same bits."""
    if weight.dtype == torch.bfloat16 and weight.shape[1] % 4 == 0:
        panels = TwelvePanels(library, weight, arena)
        if panels.is_whole:
            return panels
        if arena:
            arena.give_back()
    return PlainPanels(library, weight, arena)
