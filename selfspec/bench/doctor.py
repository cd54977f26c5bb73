"""The report of `selfspec doctor`: the machine, the path that a model takes on it, checks and timings."""

import logging
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from selfspec.backends.cpu.packing import has_kernel, is_packed, is_quantized
from selfspec.bench.checks import list_checks, recorder_of, require_graphs
from selfspec.bench.crowds import batch_pace, crowd_pace
from selfspec.bench.limits import read_bandwidth, streamed_bytes
from selfspec.bench.random_models import random_model, saved, untrained_head
from selfspec.decoding.backend import Backend
from selfspec.errors import first_line
from selfspec.loading.base import load_base
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.timing import time_generation
from selfspec.utils.machine import allows_kernels, best_device, cache_folder, describe, free_memory

LIBRARIES = ("selfspec", "torch", "transformers", "peft", "accelerate", "bitsandbytes")
GREEDY: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
OFF = {"speculation": "off"}
TREE = {"speculation": "tree", "draft_length": 4, "draft_size": 31}
CPU_TREE = {"speculation": "tree", "draft_length": 3, "draft_size": 7}
CPU_CONTEXTS = (128, 1000)
GPU_CONTEXTS = (500, 32000)
CROWDS = (1, 4, 16)
ROOM_FOR_8B = 28e9  # bytes: its weights, and a cache of 32,000 tokens
DISK_FOR_8B = 20e9  # its files, in the temporary folder
PATH_OR_TOKEN = re.compile(r"\S*[/\\]\S*|\bhf_\w+")


class Report:
    """Shows each line as soon as it is known, so that a crash loses none. Others' text goes through `redact`."""

    def __init__(self, show: Callable[[str], object], private: list[str]) -> None:
        self.show = show
        self.failures = 0
        with suppress(OSError, RuntimeError):
            private = [*private, str(Path.cwd()), tempfile.gettempdir(), str(Path.home()), str(cache_folder())]
        settings = [value for value in os.environ.values() if os.sep in value]  # a path may have spaces in it
        self.private = sorted({text for text in (*private, *settings) if len(text) > 1}, key=len, reverse=True)

    def redact(self, text: str) -> str:
        for private in self.private:
            text = text.replace(private, "/")
        return PATH_OR_TOKEN.sub("[hidden]", text)

    def heading(self, title: str) -> None:
        self.show(f"\n{title}")

    def line(self, name: str, value: str) -> None:
        self.show(f"  {name:<36}{value}")

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A failure is a finding, and the rest still runs."""
        try:
            yield
        except Exception as error:
            self.failures += 1
            self.line(name, f"FAILED: {type(error).__name__}: {self.redact(first_line(error))}")

    @contextmanager
    def taking_notices(self) -> Iterator[None]:
        """The library's notices say why a path was not taken, so they belong in the report."""
        logger = logging.getLogger("selfspec")
        seen = set()

        def take(record: logging.LogRecord) -> bool:
            notice = self.redact(record.getMessage())
            if notice not in seen:
                seen.add(notice)
                self.line("notice", notice)
            return False

        handlers = logger.handlers
        handler = logging.Handler()
        handler.addFilter(take)
        logger.handlers = [handler]
        try:
            yield
        finally:
            logger.handlers = handlers


def report_machine(report: Report, device: torch.device) -> None:
    report.heading("Machine")
    report.line("system", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}")
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            report.line(library, metadata.version(library))
    report.line("device", f"{device}: {describe(device)}")
    report.line("why", _why(device))
    report.line("free memory", f"{free_memory(device) / 1e9:.1f} GB")
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        report.line("CUDA", f"{torch.version.cuda or torch.version.hip}, compute capability {major}.{minor}")
    elif device.type == "cpu":
        missing = "it could not be built" if allows_kernels() else "SELFSPEC_KERNEL=0 turns it off"
        report.line("CPU kernel", "built and loaded" if has_kernel() else f"none, as {missing}")


def _why(device: torch.device) -> str:
    if device != best_device():
        return "--device chose it"
    if device.type == "cuda":
        return "it is the current CUDA device"
    if torch.cuda.is_available():
        return "this build of torch has no code for the GPU"
    if torch.backends.mps.is_available():
        return "MPS has no graphs and no kernel, so it is used only with --device mps"
    return "torch finds no CUDA device" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"


def report_path(report: Report, model: SelfSpecModel) -> None:
    runtime = runtime_of(model)
    backend = runtime.backend
    parts = backend.parts
    report.line("model", f"{parts.config.model_type}, {parts.depth} layers of width {parts.config.hidden_size}")
    weights = "packed for the CPU kernel" if is_packed(parts.model) else "torch's own"
    if is_quantized(parts.model):
        weights += ", quantised"
    report.line("weights", weights)
    report.line("arithmetic", f"{str(parts.dtype).removeprefix('torch.')} on {parts.device}")
    report.line("backend", type(backend).__name__)
    report.line("rounds", _describe_rounds(backend))
    sources = {"a head": runtime.heads, "a 4-bit copy": backend.low_bit, "n-gram lookup": True}
    report.line("drafts come from", ", ".join(name for name, is_used in sources.items() if is_used))
    with report.attempt("a first call"):  # only a recording shows that a model's layers can be recorded
        prompt = torch.ones(1, 4, dtype=torch.long, device=model.device)
        model.generate(prompt, attention_mask=prompt, max_new_tokens=4, eos_token_id=None, **GREEDY)
        require_graphs(model)


def _describe_rounds(backend: Backend) -> str:
    if recorder_of(backend):
        rounds = "replayed as CUDA graphs"
    elif backend.parts.device.type == "cuda":
        rounds = "not replayed, as graphs are off"
    else:
        rounds = "not replayed, as only CUDA has graphs"
    return f"compiled, {rounds}" if backend.options.compile else rounds


def report_checks(report: Report, device: torch.device, compile: bool | None) -> None:
    report.heading("Checks against stock generate, on small random models")
    for check in list_checks(device, compile):
        with report.attempt(check.name):
            report.line(check.name, f"ok: {check.run()}")


def usual_shape(device: torch.device) -> str:
    if device.type != "cuda":
        return "SmolLM2-135M"
    has_room = free_memory(device) > ROOM_FOR_8B and shutil.disk_usage(tempfile.gettempdir()).free > DISK_FOR_8B
    return "Llama-3.1-8B" if has_room else "Qwen2.5-1.5B"


def report_speed(report: Report, shape: str, device: torch.device, compile: bool | None) -> None:
    """Random weights say nothing about acceptance, so these are costs, not a speed-up."""
    report.heading(f"Path and costs, on random weights in the shape of {shape}")
    bandwidth = read_bandwidth(device)
    on_cpu = device.type == "cpu"
    with saved(lambda: random_model(shape, device)) as folder:
        base = load_base(folder, device=device, pack=not compile)
    stock = random_model(shape, device, torch.float32) if is_packed(base) else base
    model = SelfSpecModel(base, untrained_head(base), compile, remember=False)
    report_path(report, model)
    short, long = CPU_CONTEXTS if on_cpu else GPU_CONTEXTS
    tree = CPU_TREE if on_cpu else TREE

    def timed(name: str, model: Any, context: int, **arguments: Any) -> float:
        seconds = _time_round(model, context, 12 if on_cpu else 32, arguments)
        report.line(name, f"{1000 * seconds:.2f} ms")
        return seconds

    theirs = timed("stock's step, sampling", stock, short)
    auto = timed("auto with a useless head, sampling", model, short)
    step = timed("a plain step", model, short, **OFF, **GREEDY)
    name = f"a round of {tree['draft_size']} drafts"
    round = timed(name, model, short, **tree, **GREEDY)
    late = timed(f"the same after {long:,} tokens", model, long, **tree, **GREEDY)
    share = streamed_bytes(base) / bandwidth / step
    report.line("a plain step reaches", f"{share:.0%} of the measured {bandwidth / 1e9:.0f} GB a second")
    report.line("with nothing to draft", f"{theirs / auto:.1f} times as fast as stock")
    report.line("a round costs", f"{round / step:.2f} plain steps")
    report.line(f"after {long:,} tokens it costs", f"{late / round:.2f} times as much as after {short}")
    _report_crowds(report, model, stock)
    require_graphs(model)


def _report_crowds(report: Report, model: SelfSpecModel, stock: Any) -> None:
    """With random weights there is nothing to draft, so both take plain greedy steps."""
    steps = 8 if model.device.type == "cpu" else 32
    alone = 0.0
    for rows in CROWDS:
        ours = crowd_pace(model, rows, steps)
        alone = alone or ours
        theirs = batch_pace(stock, rows, steps)
        name = f"{rows} requests at once" if rows > 1 else "one request"
        report.line(name, f"{ours:,.0f} tokens a second, {ours / alone:.1f} times one; stock's batch {theirs:,.0f}")


def _time_round(model: Any, context: int, new_tokens: int, arguments: dict[str, Any]) -> float:
    """Returns a round's seconds in the better of two calls, after one that records the graphs."""
    times = []
    for _ in range(3):
        prompt = torch.randint(1, model.config.vocab_size, (1, context), device=model.device)
        run = time_generation(model.generate, prompt, new_tokens, **arguments)
        rounds = run.stats.rounds - 1 if run.stats else run.decoded
        times.append(run.decoding_seconds / rounds)
    return min(times[1:])
