"""A stand-in for CUDA graphs: it records operator calls once, and repeats them on the same tensors.

As in a real graph, a number that was passed at capture stays, and a tensor that was replaced since is not seen.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from selfspec.backends.cuda.backend import CudaBackend
from selfspec.backends.cuda.graphs import Recorder, check_model
from selfspec.decoding.backend import Options
from selfspec.model import SelfSpecModel
from selfspec.runtime.runtime import Runtime

READS_THE_DEVICE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if waits_for_the_host(operator, args):
            raise RuntimeError(f"{operator} is not permitted in a capture")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for operator, args, kwargs, kept in self.calls:
                fresh = operator(*args, **kwargs)
                for old, new in zip(kept, fresh, strict=True) if isinstance(kept, tuple | list) else [(kept, fresh)]:
                    if old is not new and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def waits_for_the_host(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is torch.ops.aten.lift_fresh.default:  # torch.tensor([...])
        return args[0].ndim > 0
    return bool(READS_THE_DEVICE & set(operator.tags))


class TapeRecorder(Recorder):
    def record(self, work):
        with Tape() as tape:
            work()
        return tape.replay


class TapeBackend(CudaBackend):
    @staticmethod
    def open_recorder(parts):
        return check_model(TapeRecorder(parts.device), parts.model)


def wrap(base, adapter=None):
    """Rounds as on CUDA: of a fixed shape, matched on the device, and replayed."""
    model = SelfSpecModel.from_model(base, adapter)
    head = model._runtime.adapter or model._published
    options = Options(backend=TapeBackend, get_tokenizer=model._runtime.options.get_tokenizer)
    model._runtime = Runtime.open(base, head, options)
    return model
