"""Quantises a GGUF file for the kernel a few layers at a time. Whole, it would first be expanded to float32."""

import ctypes
import io
import math
import platform
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from selfspec.backends.cpu.packing import pack_model, packing_obstacle
from selfspec.loading.checkpoints import check_whole, read_gguf_piece
from selfspec.loading.gguf import check_all_used, layer_of, read_header
from selfspec.utils.logs import silenced

MOST_PIECES = 16  # each builds the model's modules anew
LEAST_WEIGHTS = 1 << 24  # of a piece


def read_quantized_gguf(name: str, arguments: dict[str, Any], bits: int) -> Any:
    """Returns the packed model, or None if the file is too small to gain or the kernel cannot run it."""
    sizes = read_header(name, arguments).sizes
    pieces = min(MOST_PIECES, sum(sizes.values()) // LEAST_WEIGHTS)
    if pieces < 2:
        return None
    # The ends come first, since they are the largest tensors and memory is still free.
    model, missing = _read(name, arguments, [key for key in sizes if layer_of(key) is None])
    if packing_obstacle(model):
        return None
    check_all_used(name, arguments, model)
    path, layers = _layers(model)
    check_whole(name, [key for key in missing if not key.startswith(f"{path}.")])
    empty = list(layers)
    del layers[:]
    pack_model(model, bits)

    step = math.ceil(len(empty) / pieces)
    for start in range(0, len(empty), step):
        indices = range(start, min(start + step, len(empty)))
        piece, missing = _read(name, arguments, [key for key in sizes if layer_of(key) in indices])
        for index in indices:
            check_whole(name, [key for key in missing if key.startswith(f"{path}.{index}.")])
            empty[index].load_state_dict(piece.get_submodule(f"{path}.{index}").state_dict(), assign=True)
            layers.append(empty[index])
        del piece
        pack_model(model, bits)
        _trim_heap()
    return model


def _trim_heap() -> None:
    """glibc keeps freed memory that lies between blocks in use, and each piece would add to that."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _layers(model: Any) -> tuple[str, nn.ModuleList]:
    depth = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = ((path, part) for path, part in model.named_modules() if isinstance(part, nn.ModuleList))
    return next((path, part) for path, part in lists if len(part) == depth)


def _read(name: str, arguments: dict[str, Any], tensors: list[str]) -> tuple[Any, set[str]]:
    """Reads one piece, without its progress bar and the report of all that it lacks."""
    with _LeavingMatricesEmpty(), silenced("transformers.modeling_utils"), redirect_stderr(io.StringIO()):
        return read_gguf_piece(name, arguments, tensors)


class _LeavingMatricesEmpty(TorchFunctionMode):
    """transformers would fill each matrix that a piece lacks with random numbers."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty_like and isinstance(args[0], nn.Parameter) and args[0].is_meta and args[0].ndim > 1:
            return torch.empty_like(args[0])
        return function(*args, **kwargs or {})
