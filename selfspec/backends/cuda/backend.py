"""The Triton backend. Its kernels are imported when first used, since Triton may be missing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from selfspec.backends.layers import Stack
from selfspec.backends.modules import ModuleBackend, Options
from selfspec.models.parts import ModelParts
from selfspec.system.machine import allows_kernels


class TritonBackend(ModuleBackend):
    tuning_name = "Triton"
    reads_whole_extent = False
    if_unusable = " It needs Triton, a C compiler and Python's headers. SELFSPEC_KERNEL=0 turns it off."

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        """Triton supports NVIDIA's GPUs from Ampere on."""
        device, *others = {weight.device for weight in parts.model.parameters()}
        on_one_gpu = device.type == "cuda" and not others and torch.cuda.get_device_capability(device) >= (8, 0)
        is_wanted = options.compile is None and allows_kernels()
        return on_one_gpu and is_wanted and parts.dtype != torch.float64 and parts.is_llama_shaped()

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        from selfspec.backends.cuda.layers import TritonStack

        return TritonStack(self.parts, layers, first)

    def normalizer(self, norm: nn.Module) -> Callable[[Tensor], Tensor]:
        from selfspec.backends.cuda.rowwise import add_and_normalize

        def normalize(hidden: Tensor) -> Tensor:
            with torch.cuda.device_of(hidden):
                return add_and_normalize(hidden, None, norm)[1]

        return normalize
