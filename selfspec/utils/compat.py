"""Other libraries' private names are used here, so that a new version of one breaks little else."""

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

PEFT_SWITCHES = ("_active_adapter", "_disable_adapters")  # all that choosing an adapter changes in a layer


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Limits the calling thread alone. `torch.set_num_threads` would change MKL for good, and break `linalg.inv`."""
    libraries = ctypes.CDLL(torch._C.__file__)
    threads = torch.get_num_threads()
    with ExitStack() as restoring:
        if set_openmp := getattr(libraries, "omp_set_num_threads", None):
            restoring.callback(set_openmp, threads)
            set_openmp(1)
        if set_mkl := getattr(libraries, "MKL_Set_Num_Threads_Local", None):
            restoring.callback(set_mkl, set_mkl(1))
        yield


def attention_name(config: Any) -> str:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Runs CUDA's memory-efficient attention, with each query's log-sum-exp, which no public function gives."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, scale=scale)[:2]


def release_voided_capture(graph: Any, device: torch.device, pool: Any) -> None:
    """Before 2.14, torch never lets go of the memory pool of a capture that CUDA has voided."""
    if torch.__version__ >= "2.14.dev0":
        return
    try:
        graph.pool()  # only a capture that has ended has one, and then its graph releases it
    except RuntimeError:
        with suppress(RuntimeError):  # some versions have stopped allocating from it already
            torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def mark_constant(function: Any) -> None:
    """Does what `torch.compiler.assume_constant_result` does, without a second's import of the compiler."""
    function._dynamo_marked_constant = True


def is_stateful(model: Any) -> bool:
    return getattr(model, "_is_stateful", False)


def apply_gate(experts: Any, gate_and_up: Any) -> Any:
    return experts._apply_gate(gate_and_up)


def calls_function(forward: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and name in code.co_names


def with_functions(forward: Any, stand_ins: dict[str, Any]) -> Any:
    """Copies `forward` and its decorators, so that they find `stand_ins` in the place of their module's functions."""
    scope = forward.__globals__
    cells = forward.__closure__
    inner = getattr(forward, "__wrapped__", None)
    if inner:
        cells = tuple(CellType(with_functions(inner, stand_ins)) if c.cell_contents is inner else c for c in cells)
    else:
        scope = scope | stand_ins
    copy = FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def has_hub_kernel(module: Any) -> bool:
    """Tells whether `kernels` has bound a forward from the Hub to it.

    The mark outlasts a wrapper that is put on later.
    """
    return "_kernel_repo" in vars(module) and isinstance(vars(module).get("forward"), MethodType)


def set_forward(clone: Any, forward: Callable[..., Any]) -> None:
    """`clone` is a shallow copy of a module. accelerate's hook, if it has one, would go on calling the original."""
    if "_old_forward" in vars(clone):
        clone.forward = functools.partial(clone.forward.func, clone)
        clone._old_forward = MethodType(forward, clone)
    elif forward is not type(clone).forward:
        clone.forward = MethodType(forward, clone)
    elif has_hub_kernel(clone):  # which is still bound to the original
        clone.forward = MethodType(clone.forward.__func__, clone)


def mark_peft_adapter(model: Any, is_loaded: bool = True) -> None:
    """The mark lets transformers' `set_adapter` and `disable_adapters` find a fine-tune that peft has loaded."""
    model._hf_peft_config_loaded = is_loaded


def pad_token(generation_config: Any) -> int:
    return int(generation_config._pad_token_tensor)


def dropped_mask_length(generation_config: Any) -> int | None:
    """`generate` passes on only the length of a mask that is all ones."""
    return getattr(generation_config, "_mask_length", None)


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def stock_loop(model: Any, beams: bool) -> Any:
    """Returns transformers' own loop, which takes a call that `generate` has prepared."""
    return model._beam_search if beams else model._sample
