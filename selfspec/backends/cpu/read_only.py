"""The copies that packed weights hand out. A change to one would be lost in silence, so it is refused."""

from typing import Any

import numpy
import torch
from torch import Tensor

from selfspec.errors import SelfSpecError

UNCHANGEABLE = (
    "These weights are packed for the CPU kernel, and cannot be changed. "
    "Load the model with pack=False, or change it first and then load it."
)


class ReadOnly(Tensor):
    """Refuses to be written to, as do its views and numpy's arrays over it. Its clones are ordinary tensors."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (value if isinstance(value, list | tuple) else [value] for value in (*args, *(kwargs or {}).values()))
        copies = [part for parts in given for part in parts if isinstance(part, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            before = [(part._version, part.data_ptr()) for part in copies]
            result = function(*args, **kwargs or {})
            if before != [(part._version, part.data_ptr()) for part in copies]:
                raise SelfSpecError(UNCHANGEABLE)
            storages = {part.untyped_storage().data_ptr() for part in copies}

            def guard(part: Any) -> Any:
                if isinstance(part, numpy.ndarray) and not part.flags.owndata:
                    part.flags.writeable = False
                is_view = isinstance(part, Tensor) and part.untyped_storage().data_ptr() in storages
                return part.as_subclass(cls) if is_view else part

            return tuple(map(guard, result)) if type(result) is tuple else guard(result)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise SelfSpecError(f"DLPack would let others write to these weights, so clone them first. {UNCHANGEABLE}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved file must load without selfspec."""
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()
