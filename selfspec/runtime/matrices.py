"""Weight matrices laid out for products with few rows on a CPU. All take and return float32."""

import contextlib
import ctypes
import mmap
import warnings
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import torch
from torch import Tensor

from selfspec.runtime.kernel.library import CMatrix, address, call_settings, load_library

FORMATS = (torch.bfloat16, torch.float16, torch.float32)  # in the order of the kernel's enum
PAIRED = 4  # the enum's last, after int8
HUGE_PAGE = 2 << 20


class Matrix(ABC):
    shape: torch.Size  # [outputs, inputs]
    bias: Tensor | None
    itemsize = 2  # bytes of a weight

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """The weights as an ordinary tensor."""

    def rows(self, ids: Tensor) -> Tensor:
        return self.dense()[ids]

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy` and `pickle`. The layout suits only this CPU, and the kernel holds its addresses."""
        return pack, (self.dense().clone(), self.bias)


class Arena:
    """Hands out memory backed by huge pages, which stream faster than ordinary ones."""

    CHUNK = 256 << 20  # address space only: a page costs nothing until it is written

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(shape, dtype=dtype)
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, self.CHUNK) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)


class PanelMatrix(Matrix):
    """For our own kernel: panels of outputs side by side, so that a product reads memory front to back."""

    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None, arena: Arena | None = None) -> None:
        self.shape, self.bias, self.library = weight.shape, bias, library
        (outputs, inputs), self.itemsize = weight.shape, weight.itemsize
        self._width = width = library.panel_width()
        paired = weight.dtype == torch.bfloat16 and inputs % 32 == 0 and library.request_amx()
        weight = weight.unflatten(1, (-1, 2 if paired else 1))  # AMX takes two inputs at once
        shape = (-(-outputs // width), weight.shape[1], width, weight.shape[2])
        self.panels = arena.take(shape, weight.dtype) if arena else torch.empty(shape, dtype=weight.dtype)
        whole = outputs // width
        self.panels[:whole] = weight[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
        self.panels[whole:] = 0
        self.panels[whole : whole + 1, :, : outputs % width] = weight[whole * width :].transpose(0, 1)
        bias_address = address(bias, size=outputs)
        kind = PAIRED if paired else (*FORMATS, torch.int8).index(weight.dtype)
        self.struct = CMatrix(self.panels.data_ptr(), bias_address, None, outputs, inputs, kind)

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.shape
        if x.shape[-1] != inputs or not x.is_cpu:
            raise RuntimeError(f"Expected {inputs} features on the CPU, not shape {tuple(x.shape)} on {x.device}.")
        x = x.float().contiguous()
        y = x.new_empty((*x.shape[:-1], outputs))
        if not self.library.linear(y.data_ptr(), x.data_ptr(), x.numel() // inputs, self.struct, *call_settings()):
            raise MemoryError("No memory left for the CPU kernel's activations.")
        return y

    def dense(self) -> Tensor:
        return self.panels.transpose(1, 2).flatten(2).flatten(0, 1)[: self.shape[0]]

    def rows(self, ids: Tensor) -> Tensor:
        return self.panels[ids // self._width, :, ids % self._width].flatten(-2)

    def set_rows(self, ids: Tensor, rows: Tensor) -> None:
        rows = rows.to(self.panels.dtype).unflatten(-1, (-1, self.panels.shape[-1]))
        self.panels[ids // self._width, :, ids % self._width] = rows


class CoarseMatrix(PanelMatrix):
    """Weights rounded to 8 bits, and so read in half the time. Only for drafting, where an error changes no output."""

    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None, arena: Arena | None = None) -> None:
        steps, self.units = _round_rows(weight)
        super().__init__(library, steps, bias, arena)
        self.struct.units = address(self.units, size=len(weight))

    def dense(self) -> Tensor:
        return super().dense() * self.units[:, None]

    def rows(self, ids: Tensor) -> Tensor:
        return super().rows(ids) * self.units[ids, None]

    def set_rows(self, ids: Tensor, rows: Tensor) -> None:
        steps, self.units[ids] = _round_rows(rows)
        super().set_rows(ids, steps)


def _round_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    units = weight.abs().amax(1).float().clamp(min=1e-20) / 127
    return (weight / units[:, None]).round_().to(torch.int8), units


class FbgemmMatrix(Matrix):
    """For machines without a compiler: PyTorch's own kernel for float16 weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.shape, self.bias = weight.shape, bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed)

    def dense(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]


@cache
def _fbgemm_works() -> bool:
    """The operators are deprecated and x86-only, so try them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.equal(FbgemmMatrix(eye := torch.eye(8, dtype=torch.float32), None)(eye), eye)
    except (AttributeError, RuntimeError):
        return False


def can_pack() -> bool:
    return load_library() is not None or _fbgemm_works()


def narrowest(weight: Tensor) -> Tensor:
    """The weights in 16 bits if that loses nothing, as with a half-precision checkpoint loaded in float32."""
    if weight.dtype == torch.float32:
        for dtype in FORMATS[:2]:
            if torch.equal(weight[:1].to(dtype).float(), weight[:1]) and torch.equal(weight.to(dtype).float(), weight):
                return weight.to(dtype)
    return weight


def pack(
    weight: Tensor, bias: Tensor | None = None, arena: Arena | None = None, coarse: bool = False
) -> Matrix | None:
    """The weights in the fastest kernel at hand, or None if none beats `F.linear`. Only `coarse` loses precision."""
    weight = narrowest(weight.detach())
    bias = None if bias is None else bias.detach().to(torch.float32, copy=True)
    if library := load_library():
        return (CoarseMatrix if coarse else PanelMatrix)(library, weight, bias, arena)
    return FbgemmMatrix(weight, bias) if weight.dtype != torch.float32 and _fbgemm_works() else None
