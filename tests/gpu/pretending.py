"""Makes CPU tensors report another device, and refuses what a real one would."""

import contextlib
import gc
from functools import cache, partial
from unittest import mock

import torch
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from selfspec.drafting import base
from selfspec.hf import attention
from tests.replay import Tape

CUDA = torch.device("cuda", 0)
MPS = torch.device("mps", 0)
LOG2_E = 1.442695
READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")
COPIES = ("copy_", "_foreach_copy_")
MAY_MIX = (*COPIES, "view_as", "expand_as", "__set__", "_has_compatible_shallow_copy_type")


def tensors(value):
    """Those that hold values. A `CausalBias` is only two lengths."""
    found = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in found if not (isinstance(tensor, CausalBias) or tensor.is_meta)]


def is_far(tensor):
    """The mark lies on the storage, so that views have it too."""
    return hasattr(tensor.untyped_storage(), "is_far")


def mark(value):
    for tensor in tensors(value):
        tensor.untyped_storage().is_far = True
    return value


class Pretend(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.reads = 0
        self.captures = 0
        self.is_capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if any(isinstance(leaf, attention.CausalMask) for leaf in tree_leaves((args, kwargs))):
            return NotImplemented  # it builds itself, and the call comes here again
        inputs = tensors((args, kwargs))
        far = any(map(is_far, inputs))
        if name == "__get__" and far and function.__self__.__name__ in ("device", "is_cuda", "is_mps", "is_cpu"):
            asked = function.__self__.__name__
            return self.device if asked == "device" else asked == f"is_{self.device.type}"
        if name == "__get__" and far and function.__self__.__name__ == "grad":
            return mark(function(*args))
        if name in ("device", "_parse_to", "untyped_storage", "__get__"):
            return function(*args, **kwargs)
        if self.is_capturing:
            assert all(map(is_far, inputs)), f"{name} would fix a value of the host in a graph"
            if name in (*READS, "cpu"):
                raise RuntimeError(f"{name} is not permitted in a capture")
        if name in ("to", "cpu"):
            return self.move(function, name, args, kwargs)
        assert not (far and name == "numpy"), "numpy cannot read a device"
        if name in ("__getitem__", "__setitem__"):
            assert is_far(args[0]) or not far, f"{name} mixes devices"
        elif far and name not in MAY_MIX:
            assert all(is_far(tensor) or not tensor.ndim for tensor in inputs), f"{name} mixes devices"
        if far and name in ("matmul", "bmm") and self.device == CUDA:
            is_outer = min(part.ndim for part in args) > 2 and args[0].shape[-1] == 1
            assert not is_outer, "torch gives a batch of outer products to Triton, which needs a C compiler"
        if far and name in READS:
            self.reads += 1
        if far and name == "sort" and len(args) == 1:  # CUDA's leaves ties in their order
            kwargs = kwargs | {"stable": True}
        if kwargs.get("pin_memory"):  # which needs the driver
            kwargs = kwargs | {"pin_memory": False}
        if kwargs.get("device") is not None:
            far = self.is_named(kwargs["device"])
            kwargs = kwargs | {"device": "cpu"} if far else kwargs
        if far and name == "histc":  # only CUDA's takes integers
            return mark(function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        result = function(*args, **kwargs)
        if far and self.device == MPS:
            assert all(tensor.dtype != torch.float64 for tensor in tensors(result)), "MPS has no float64"
        return mark(result) if far and name not in COPIES else result

    def is_named(self, value):
        if type(value) is int:  # a GPU's index
            return True
        return isinstance(value, str | torch.device) and str(value).startswith(self.device.type)

    def move(self, function, name, args, kwargs):
        source, *rest = args
        far = name != "cpu" and is_far(source)
        for place in (*rest, kwargs.get("device")):
            if self.is_named(place) or isinstance(place, str | torch.device | torch.Tensor):
                far = is_far(place) if isinstance(place, torch.Tensor) else self.is_named(place)
        rest, kwargs = tree_map(lambda part: "cpu" if self.is_named(part) else part, (rest, kwargs))
        result = function(source, *rest, **kwargs)
        if is_far(source) and not far:
            self.reads += 1
        result = result.clone() if far != is_far(result) else result
        return mark(result) if far else result


class Graph:
    """`torch.cuda.CUDAGraph`, on a tape."""

    def __init__(self, mode):
        self.mode = mode
        self.tape = Tape()
        self.replay = self.tape.replay

    def capture_begin(self, pool, capture_error_mode):
        assert not gc.isenabled(), "the collector may free another graph, which voids a capture"
        self.mode.captures = self.mode.captures + 1
        self.mode.is_capturing = True
        self.tape.__enter__()

    def capture_end(self):
        self.tape.__exit__(None, None, None)
        self.mode.is_capturing = False

    def pool(self):
        return 0, 1


def efficient_attention(query, key, value, mask, scale):
    """With the demands and habits of CUDA's kernel, as torch's `mem_eff_attention/kernel_forward.h` has them."""
    assert mask.shape == (*query.shape[:3], key.shape[2])
    assert query.dtype == key.dtype == value.dtype == mask.dtype, "the kernel reads all in the query's dtype"
    for part in (query, key, value, mask):
        strides = [stride for stride, size in zip(part.stride()[:3], part.shape, strict=False) if size > 1]
        assert part.stride(3) == 1 and not any(step % 8 for step in (*strides, part.storage_offset()))
    scores = (query.float() @ key.float().mT * (scale or query.shape[3] ** -0.5) + mask) * LOG2_E / LOG2_E
    log_sums = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=0)
    mixed = (scores.softmax(-1).nan_to_num() @ value.float()).to(query.dtype)
    padded = torch.nn.functional.pad(log_sums, (0, -query.shape[2] % 32), value=torch.inf)
    return mixed.transpose(1, 2).contiguous().transpose(1, 2), padded


def can_use_flash_attention(capability, call):
    dtypes = {call.query.dtype, call.key.dtype, call.value.dtype}
    return capability >= (8, 0) and dtypes in ({torch.float16}, {torch.bfloat16})


@contextlib.contextmanager
def autocast_on_the_cpu():
    """torch picks the operators to autocast by a tensor's true device."""
    begin = torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled

    def true_type(kind):
        return "cpu" if kind == "cuda" else kind

    def init(self, device_type, *arguments, **settings):
        begin(self, true_type(device_type), *arguments, **settings)

    with (
        mock.patch.object(torch.autocast, "__init__", init),
        mock.patch("torch.is_autocast_enabled", lambda kind="cuda": is_enabled(true_type(kind))),
    ):
        yield


@contextlib.contextmanager
def pretend(model, device=CUDA, capability=(8, 0)):
    mark([*model.parameters(), *model.buffers()])
    mode = Pretend(device)
    generator = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
    }
    cuda = {
        "CUDAGraph": lambda: Graph(mode),
        "default_generators": [mock.Mock()],
        "get_device_name": lambda device=None: "a pretend GPU",
        "get_device_capability": lambda device=None: capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
        "mem_get_info": lambda device: (10**9, 10**9),
        **{name: lambda device=None: 0 for name in ("memory_reserved", "memory_allocated")},
        **{name: lambda _: contextlib.nullcontext() for name in ("device", "stream")},
        **{name: lambda: None for name in ("Stream", "empty_cache", "graph_pool_handle")},
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda, **generator),
        mock.patch.multiple(torch.mps, **generator),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch("torch.backends.cuda.can_use_flash_attention", partial(can_use_flash_attention, capability)),
        mock.patch.object(base, "_links", base._links.__wrapped__),  # a real device must not find these cached
        mock.patch.object(attention, "efficient_attention", efficient_attention),
        mock.patch.object(attention, "_try_splitting", cache(attention._try_splitting.__wrapped__)),
        mock.patch("transformers.integrations.moe.get_best_experts_implementation", return_value="batched_mm"),
        autocast_on_the_cpu(),
        mode,
    ):
        yield mode
