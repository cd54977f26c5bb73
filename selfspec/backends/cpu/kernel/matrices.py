"""Weight matrices laid out for products with few rows on a CPU. All take and return float32."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.arena import Arena
from selfspec.backends.cpu.kernel.formats import FLOATS, GroupPanels, Panels, PlainPanels, exact_panels
from selfspec.backends.cpu.kernel.interface import ENUMS, check, count_threads, pointer
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.hf.packed import Matrix


class KernelMatrix(Matrix):
    """This is a matrix in one of our own kernel's formats."""

    def __init__(self, panels: Panels, bias: Tensor | None = None, precision: int | None = None) -> None:
        """`precision` is the kernel's, for calls from PyTorch. A program is told its own.

        By default no input is rounded. PyTorch's layers give a token other last bits in each tree, and rounding would
        blow that up into other text.
        """
        self.precision = ENUMS.UNROUNDED if precision is None else precision
        self.panels = panels
        self.bias = bias
        self.library = panels.library
        self.shape = panels.shape
        self.bits = panels.bits
        self.quantized_bits = panels.level_bits if isinstance(panels, GroupPanels) else None
        self.struct = panels.describe()
        self.struct.bias = pointer(bias, self.shape[:1])
        self.draft: KernelMatrix | None = None  # a copy in 4 bits
        self._chosen: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.shape
        if x.shape[-1] != inputs or not x.is_cpu:
            raise RuntimeError(f"Expected {inputs} features on the CPU, not shape {tuple(x.shape)} on {x.device}.")
        x = x.float().contiguous()
        y = x.new_empty((*x.shape[:-1], outputs))
        arrays = pointer(y, y.shape), pointer(x, x.shape)
        check(self.library.linear(*arrays, x.numel() // inputs, self.struct, count_threads(), self.precision))
        return y

    def rounded(self) -> "KernelMatrix":
        """Returns the same weights, with products that trade their last digits for speed. See rounded.h and amx.h."""
        return KernelMatrix(self.panels, self.bias, ENUMS.ROUNDED)

    def for_drafts(self) -> "KernelMatrix":
        """Returns the 4-bit copy, or the same weights if there is none. Quantised weights round their inputs."""
        return self.draft or KernelMatrix(self.panels, self.bias, ENUMS.IN_ORDER)

    def described(self, in_4_bits: bool) -> Any:
        """Returns C's `Matrix`, of the 4-bit copy if that is asked for and there is one."""
        return self.draft.struct if in_4_bits and self.draft else self.struct

    def dense(self) -> Tensor:
        return self.panels.dense()

    def rows(self, ids: Tensor) -> Tensor:
        return self.panels.rows(ids)

    def row_reader(self) -> Callable[[Tensor], Tensor]:
        return self.rows

    def set_rows(self, ids: Tensor, rows: Tensor) -> None:
        """Replaces these rows. The matrix must be quantised."""
        assert isinstance(self.panels, GroupPanels)
        self.panels.set_outputs(
            ids, GroupPanels.of(PlainPanels(self.library, rows), self.panels.level_bits).by_output()
        )

    def storage_from(self, output: int) -> list[Tensor]:
        """Returns views of all that a quantised matrix holds of the outputs from this one on, and of a few before."""
        assert isinstance(self.panels, GroupPanels)
        return [self.panels.data[output // self.panels.width :]]

    def choose_panels(self, panels: Tensor | None) -> None:
        """From now on, matmuls compute only these panels' outputs, and give -inf for the others. None chooses all."""
        count = 0 if panels is None else len(panels)
        self.struct.chosen = pointer(panels, (count,), torch.long)
        self.struct.chosen_count = count
        self._chosen = panels  # the struct points into it

    def __reduce__(self) -> tuple[Any, ...]:
        """Serves `copy` and `pickle`. The layout suits only this CPU, and the kernel holds its addresses."""
        if isinstance(self.panels, GroupPanels):  # rounding them again would change them
            return _restore, (self.shape, self.panels.level_bits, self.panels.by_output(), self.bias)
        return pack, (self.dense().clone(), self.bias)


def _restore(shape: torch.Size, bits: int, words: Tensor, bias: Tensor | None) -> KernelMatrix:
    panels = GroupPanels(load_library(), shape, bits)
    panels.data.zero_()  # the last panel may have lanes to spare
    panels.set_outputs(torch.arange(shape[0]), words)
    return KernelMatrix(panels, bias)


class FbgemmMatrix(Matrix):
    """On machines without a compiler, PyTorch's own kernel for float16 weights serves."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.shape = weight.shape
        self.bias = bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed)

    def dense(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self.dense().clone(), self.bias)


@cache
def _fbgemm_works() -> bool:
    """The operators are deprecated and x86-only, so try them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            eye = torch.eye(8, dtype=torch.float32)
            return torch.equal(FbgemmMatrix(eye, None)(eye), eye)
    except (AttributeError, RuntimeError):
        return False


def can_pack() -> bool:
    return load_library() is not None or _fbgemm_works()


def narrowest(weight: Tensor) -> Tensor:
    """Returns the weights in 16 bits if that loses nothing, as with a half-precision checkpoint loaded in float32."""
    if weight.dtype == torch.float32:
        for dtype in FLOATS[:2]:
            if torch.equal(weight[:1].to(dtype).float(), weight[:1]) and torch.equal(weight.to(dtype).float(), weight):
                return weight.to(dtype)
    return weight


def own_bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach().to(torch.float32, copy=True)


def pack(
    weight: Tensor, bias: Tensor | None = None, arena: Arena | None = None, bits: int | None = None
) -> Matrix | None:
    """Packs for the fastest kernel at hand, or gives None if none beats `F.linear`. Only `bits` loses precision."""
    weight = narrowest(weight.detach())
    bias = own_bias(bias)
    if library := load_library():
        panels = exact_panels(library, weight, None if bits else arena)
        return KernelMatrix(GroupPanels.of(panels, bits, arena) if bits else panels, bias)
    is_half = weight.dtype != torch.float32 and weight.abs().max() <= torch.finfo(torch.float16).max
    return FbgemmMatrix(weight, bias) if is_half and _fbgemm_works() else None
