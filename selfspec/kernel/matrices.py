"""Weight matrices laid out for products with few rows on a CPU. All take and return float32."""

import contextlib
import mmap
import warnings
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import torch
from torch import Tensor

from selfspec.kernel.library import NO_MEMORY, call_settings, ffi, load_library, pointer

FORMATS = (torch.bfloat16, torch.float16, torch.float32)  # in the order of the kernel's enum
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

    def __init__(self, library: Any, weight: Tensor, bias: Tensor | None, arena: Arena | None = None) -> None:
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
        kind = library.PAIRED if paired else (*FORMATS, torch.int8).index(weight.dtype)
        arrays = pointer(self.panels, shape, weight.dtype), pointer(bias, (outputs,)), ffi.NULL
        self.struct = ffi.new("Matrix *", [*arrays, outputs, inputs, kind])

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.shape
        if x.shape[-1] != inputs or not x.is_cpu:
            raise RuntimeError(f"Expected {inputs} features on the CPU, not shape {tuple(x.shape)} on {x.device}.")
        x = x.float().contiguous()
        y = x.new_empty((*x.shape[:-1], outputs))
        if not self.library.linear(
            pointer(y, y.shape), pointer(x, x.shape), x.numel() // inputs, self.struct, *call_settings()
        ):
            raise MemoryError(NO_MEMORY)
        return y

    def dense(self) -> Tensor:
        return self.panels.transpose(1, 2).flatten(2).flatten(0, 1)[: self.shape[0]]

    def rows(self, ids: Tensor) -> Tensor:
        return self.panels[ids // self._width, :, ids % self._width].flatten(-2)

    def set_rows(self, ids: Tensor, rows: Tensor) -> None:
        rows = rows.to(self.panels.dtype).unflatten(-1, (-1, self.panels.shape[-1]))
        self.panels[ids // self._width, :, ids % self._width] = rows


class Int8Matrix(PanelMatrix):
    """Weights rounded to 8 bits, and so read in half the time. Only for drafting, where an error changes no output."""

    def __init__(self, library: Any, weight: Tensor, bias: Tensor | None, arena: Arena | None = None) -> None:
        steps, self.scales = _round_rows(weight)
        super().__init__(library, steps, bias, arena)
        self.struct.scales = pointer(self.scales, weight.shape[:1])

    def dense(self) -> Tensor:
        return super().dense() * self.scales[:, None]

    def rows(self, ids: Tensor) -> Tensor:
        return super().rows(ids) * self.scales[ids, None]

    def set_rows(self, ids: Tensor, rows: Tensor) -> None:
        steps, self.scales[ids] = _round_rows(rows)
        super().set_rows(ids, steps)


def _round_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1).float().clamp(min=1e-20) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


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
    weight: Tensor, bias: Tensor | None = None, arena: Arena | None = None, in_8_bits: bool = False
) -> Matrix | None:
    """The weights in the fastest kernel at hand, or None if none beats `F.linear`. Only 8 bits lose precision."""
    weight = narrowest(weight.detach())
    bias = None if bias is None else bias.detach().to(torch.float32, copy=True)
    if library := load_library():
        return (Int8Matrix if in_8_bits else PanelMatrix)(library, weight, bias, arena)
    return FbgemmMatrix(weight, bias) if weight.dtype != torch.float32 and _fbgemm_works() else None
