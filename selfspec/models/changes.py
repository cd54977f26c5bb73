"""Notices what a user does to the base model, since runners and recorded graphs hold its modules and addresses."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import nn
from transformers import PreTrainedModel

TENSOR_TABLES = ("_parameters", "_buffers")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)


class Snapshot:
    """Every attribute of every module, and where each tensor lies.

    That covers any call that loads, switches, merges, moves or hooks. New values in an old tensor are no change,
    since every pass reads the tensor itself.
    """

    def __init__(self, model: PreTrainedModel, called: nn.Module | None = None) -> None:
        """Every pass calls the modules under `called`, so their hooks may come and go."""
        self._modules = modules = list(model.modules())
        free = {id(vars(part)[name]) for part in (called.modules() if called else ()) for name in HOOK_TABLES}
        tables = [vars(owner) for owner in (*modules, model.config.get_text_config(decoder=True))]
        inner = [value for table in tables for name, value in table.items() if name not in TENSOR_TABLES]
        inner = [value for value in inner if id(value) not in free]
        # These views stay live, so a check needs no walk over the modules.
        self._views: list[Iterable[Any]] = [
            table.values() for table in (*tables, *inner, *GLOBAL_HOOKS) if isinstance(table, dict)
        ]
        self._views += [value for value in inner if isinstance(value, list | set)]
        self._tensor_views = [vars(module)[name].values() for module in modules for name in TENSOR_TABLES]
        self._values, self._places = self._read()

    def is_stale(self) -> bool:
        values, places = self._read()
        same_values = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return not same_values or places != self._places

    def _read(self) -> tuple[list[Any], list[Any]]:
        tensors = (tensor for tensor in chain.from_iterable(self._tensor_views) if tensor is not None)
        places = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        code = [type(module).forward for module in self._modules]
        return [*chain.from_iterable(self._views), *code], places


def has_hooks(module: nn.Module) -> bool:
    """transformers' own recorders do not count, since they lie idle."""
    tables = (*GLOBAL_HOOKS, *(vars(module)[name] for name in HOOK_TABLES))
    hooks = chain.from_iterable(table.values() for table in tables)
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs other Python code than the class's `forward`."""
    return has_hooks(module) or "forward" in vars(module)
