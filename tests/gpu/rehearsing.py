"""Runs a command on a machine that seems to have a GPU, from its first line.

    python -m tests.gpu.rehearsing 9.0 generate --model FOLDER "Hello"

The first argument is the compute capability. Every library is told of the GPU through torch, so each takes the path
that it would take there. The last line of stderr counts the graphs that were recorded.
"""

import contextlib
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import torch

from selfspec.cli import main
from tests.gpu.pretending import CUDA, Pretend, pretend

MEMORY = 2 * 10**9  # transformers leaves 1.2 GiB free
BUILT_FOR = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]  # as PyPI's torch 2.14 is


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


@contextlib.contextmanager
def machine_with_a_gpu(capability):
    """For a process of its own, since libraries remember what they have found."""
    major, minor = capability
    properties = SimpleNamespace(name="a pretend GPU", major=major, minor=minor, total_memory=MEMORY)
    found = {"is_available": lambda: True, "device_count": lambda: 1}
    cuda = {
        "current_device": lambda: 0,
        "get_arch_list": lambda: BUILT_FOR,
        "get_device_properties": lambda device=None: properties,
        "is_current_stream_capturing": lambda: mode.is_capturing,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "set_device": lambda device: None,
    }
    accelerator = {"current_accelerator": lambda check_available=False: torch.device("cuda")}
    start = threading.Thread.start

    def start_pretending(thread):
        """A mode belongs to one thread, and transformers loads weights on several."""
        thread.run = in_a_mode(thread.run)
        start(thread)

    with (
        pretend(torch.nn.Identity(), CUDA, capability) as mode,
        mock.patch.multiple(torch.cuda, **found, **cuda),
        mock.patch.multiple(torch.accelerator, **found, **accelerator),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(threading.Thread, "start", start_pretending),
    ):
        yield mode


def in_a_mode(work):
    def run():
        with Pretend(CUDA):
            work()

    return run


if __name__ == "__main__":
    capability, *arguments = sys.argv[1:]
    sys.modules["bitsandbytes"] = None  # which would look for the driver
    with (
        machine_with_a_gpu(tuple(map(int, capability.split(".")))) as gpu,
        # A CPU would take minutes over the sizes that a GPU is timed at.
        mock.patch("selfspec.runtime.tuning.GPU_TRIAL", (200, 8)),
        mock.patch("selfspec.runtime.tuning.SLOW_PASS", 0),
        mock.patch("selfspec.bench.doctor.GPU_CONTEXTS", (20, 600)),
        mock.patch("selfspec.bench.limits.PROBE_SHAPE", (256, 256)),
    ):
        try:
            main(arguments)
        finally:
            print(f"Graphs: {gpu.captures}", file=sys.stderr)
