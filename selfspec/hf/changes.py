"""Notices what a user does to the base model, since runners and recorded graphs hold its modules and addresses."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from selfspec.utils.compat import PEFT_SWITCHES, has_hub_kernel

TENSOR_TABLES = ("_parameters", "_buffers")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
RUN = 1021  # words of 8 bytes; a prime, so that no matrix's rows or columns line up with the runs
SMALL = 1 << 16  # bytes; up to here a copy is quicker than sums


class ModelWatch:
    """Watches every attribute of every module, the code that it runs, and where each tensor lies.

    That covers any call that loads, merges, moves or hooks. New values in an old tensor are no change, since every
    pass reads the tensor itself. Nor is a switch among peft's adapters, which `active_adapters` tells.
    """

    def __init__(self, model: PreTrainedModel, called: nn.Module | None = None) -> None:
        """Every pass calls the modules under `called`, so their hooks may come and go."""
        modules = list(model.modules())
        self._modules = modules
        free = {id(vars(part)[name]) for part in (called.modules() if called else ()) for name in HOOK_TABLES}
        self._tuners: list[Any] = list(filter(_is_tuner, modules))
        owners = (*modules, model.config.get_text_config(decoder=True))
        skipped = (*TENSOR_TABLES, *PEFT_SWITCHES)
        inner = [value for owner in owners for name, value in vars(owner).items() if name not in skipped]
        inner = [value for value in inner if id(value) not in free]
        # These views stay live, so a check needs no walk over the modules.
        self._views: list[Iterable[Any]] = [vars(owner).values() for owner in owners if not _is_tuner(owner)]
        self._views += [table.values() for table in (*inner, *GLOBAL_HOOKS) if isinstance(table, dict)]
        self._views += [value for value in inner if isinstance(value, list | set)]
        self._tensor_views = [vars(module)[name].values() for module in modules for name in TENSOR_TABLES]
        self._functions = list(chain.from_iterable(map(_functions_of, set(map(type, modules)))))
        self._values, self._places = self._read()

    def is_stale(self) -> bool:
        values, places = self._read()
        same_values = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return not same_values or places != self._places

    def active_adapters(self) -> Hashable:
        return tuple(() if layer.disable_adapters else tuple(layer.active_adapters) for layer in self._tuners)

    def _read(self) -> tuple[list[Any], list[Any]]:
        tensors = (tensor for tensor in chain.from_iterable(self._tensor_views) if tensor is not None)
        places = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        code = [type(module).forward for module in self._modules]
        code += [table.get(name) for table, name in self._functions]
        tuners = [value for layer in self._tuners for name, value in vars(layer).items() if name not in PEFT_SWITCHES]
        return [*chain.from_iterable(self._views), *tuners, *code], places


def _functions_of(kind: type) -> list[tuple[Mapping[str, Any], str]]:
    """Returns where the methods of a family's class lie, and the functions beside it, which people patch too."""
    if issubclass(kind, PreTrainedModel) or not kind.__module__.startswith("transformers"):
        return []
    tables = (vars(kind), getattr(inspect.getmodule(kind), "__dict__", {}))
    return [(table, name) for table in tables for name, value in table.items() if _is_function(value)]


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_tuner(owner: object) -> bool:
    """Tells whether it is one of peft's layers. A whole model has a method of this name."""
    return isinstance(getattr(type(owner), "disable_adapters", None), property)


class Values:
    """Watches what a ModelWatch leaves out, and stored states depend on: new values in an old tensor, and hooks.

    A write through `.data` is counted nowhere, so every tensor is read: a small one is compared with a copy, and a
    large one by its checksums. Packed weights refuse writes, and need neither.
    """

    def __init__(self, model: nn.Module) -> None:
        biases = (getattr(module, "bias", None) for module in model.modules())  # a packed one is no parameter
        found = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers(), biases)}
        tensors = [tensor for tensor in found.values() if isinstance(tensor, Tensor) and not tensor.is_meta]
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._hook_tables = [vars(module)[name] for module in model.modules() for name in HOOK_TABLES]
        self._copied: dict[torch.device, list[Tensor]] = defaultdict(list)  # live views, as are the next
        self._summed: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._strided: list[Tensor] = []
        for values in chain.from_iterable(_plain_parts(tensor.data) for tensor in tensors):
            self._watch(values.permute(values.dim_order()))
        self._versions, self._bytes = self._read()

    def have_changed(self) -> bool:
        versions, content = self._read()
        return versions != self._versions or not all(map(torch.equal, content, self._bytes))

    def has_hooks(self) -> bool:
        return _holds_hooks(filter(None, self._hook_tables))

    def _watch(self, values: Tensor) -> None:
        if not values.is_contiguous():
            self._strided.append(values)
        elif values.numel():
            content = values.view(-1).view(torch.uint8)
            if len(content) > SMALL:
                start = -int(content.storage_offset()) % 8
                end = len(content) - (len(content) - start) % (8 * RUN)
                self._summed[values.device].append(content[start:end].view(torch.int64).view(-1, RUN))
                self._copied[values.device] += [content[:start], content[end:]]
            else:
                self._copied[values.device].append(content)

    def _read(self) -> tuple[list[int], list[Tensor]]:
        content = [torch.cat(views) for views in self._copied.values()]
        content += [values.flatten().clone().view(torch.uint8) for values in self._strided]
        # Integer sums are exact. Values that trade places within a run show in the sums across the runs.
        content += [
            torch.cat([runs.sum(axis) for runs in views for axis in (0, 1)]) for views in self._summed.values()
        ]
        return [tensor._version for tensor in self._counted], content


def _plain_parts(tensor: Any) -> list[Tensor]:
    """A quantiser's subclass may wrap several tensors."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]


def has_hooks(module: nn.Module) -> bool:
    return _holds_hooks(vars(module)[name] for name in HOOK_TABLES)


def _holds_hooks(own: Iterable[dict[int, Any]]) -> bool:
    """transformers' own recorders do not count, since they lie idle, nor does our check for overflow."""
    tables = (*GLOBAL_HOOKS, *own)
    hooks = chain.from_iterable(table.values() for table in tables)
    return any(
        not getattr(hook, "__module__", "").startswith(("transformers.", "selfspec.loading.")) for hook in hooks
    )


def is_hooked(module: nn.Module) -> bool:
    """Tells whether a call runs Python code that a replay would skip. A kernel from the Hub only computes."""
    return has_hooks(module) or ("forward" in vars(module) and not has_hub_kernel(module))


def is_stock(module: nn.Module) -> bool:
    """Tells whether a call runs the class's `forward` and nothing else. Only then may a stand-in take its place."""
    return not has_hooks(module) and "forward" not in vars(module)


class Checksums:
    """Tells whether loading a fine-tune rewrote its base's weights, as PiSSA, KaSA or a saved embedding does.

    It covers the parameters that the model has now. Layers that peft adds later do not count.
    """

    def __init__(self, model: nn.Module) -> None:
        owned = ((part, *named) for part in model.modules() for named in part.named_parameters(recurse=False))
        self._places = [(part, name) for part, name, weight in owned if weight.numel()]  # packed experts' are empty
        self._sums = self._read()

    def have_changed(self) -> bool:
        return self._read() != self._sums

    def _read(self) -> list[int]:
        return [_checksum(getattr(part, name)) for part, name in self._places]


def _checksum(tensor: Tensor | None) -> int:
    if tensor is None or tensor.is_meta:
        return 0
    content = tensor.data.flatten().view(torch.uint8)
    is_aligned = len(content) % 8 == content.storage_offset() % 8 == 0
    return int((content.view(torch.int64) if is_aligned else content).sum())
