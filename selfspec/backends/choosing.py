"""Picks a backend, and trusts it only after it has matched the model's own forward."""

import logging
from contextlib import nullcontext
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from selfspec.backends.checking import find_difference
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.low_bit import check_copies
from selfspec.backends.cpu.packed import PackedBackend, cpu_notice
from selfspec.backends.cpu.packing import check_experts, check_fine_tunes, is_packed
from selfspec.backends.cuda.backend import CudaBackend
from selfspec.backends.eager.backend import EagerBackend
from selfspec.backends.traced import NotUnderstood
from selfspec.decoding.backend import Backend, Options
from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.kinds import REMEDY
from selfspec.hf.parts import ModelParts
from selfspec.hf.sample import FAILURES
from selfspec.utils.logs import showing_time

logger = logging.getLogger(__name__)

# These are tried in turn. If one fails, or differs from the model, the next is tried.
BACKENDS: list[type[Backend]] = [CpuBackend]
# These call the model's own layers, so if the first that suits a model cannot run it, none can.
GENERAL_BACKENDS: list[type[Backend]] = [PackedBackend, CudaBackend, EagerBackend]


@torch.inference_mode(False)  # later calls may be outside it
@torch.no_grad()
def choose_backend(model: PreTrainedModel, options: Options | None = None) -> Backend:
    options = options or Options()
    check_fine_tunes(model)
    check_experts(model)
    if options.low_bit_draft:
        check_copies(model)
    # The kernel computes in float32 whatever the caller has set, and so must the forward that it is held to.
    with torch.autocast("cpu", enabled=False) if is_packed(model) else nullcontext():
        with showing_time("Studying the model"):
            parts = ModelParts(model)
        if options.compile and parts.is_hybrid:
            logger.warning("A hybrid's rounds cannot be compiled, so they run as they do by default.")
            options = replace(options, compile=None)
        backend = _checked(options.backend, parts, options) if options.backend else _fastest(parts, options)
    backend.notice = backend.notice or cpu_notice(parts, options, backend.obstacle)
    return backend


def _fastest(parts: ModelParts, options: Options) -> Backend:
    obstacle = None
    for kind in BACKENDS:
        if not kind.suits(parts, options):
            continue
        try:
            backend = kind(parts, options)
            difference = find_difference(backend)
            if not difference:
                return backend
            fault = f"it differs from {type(parts.model).__name__} {difference}"
        except NotUnderstood as part:
            obstacle = str(part)
            continue
        except Exception as failure:  # compilers and drivers have no error class in common
            fault = first_line(failure)
        logger.warning("The kernel cannot be used (%s), so the model's own layers run, which is slower.", fault)
    general = next(kind for kind in GENERAL_BACKENDS if kind.suits(parts, options))
    backend = _checked(general, parts, options)
    backend.obstacle = obstacle
    return backend


def _checked(kind: type[Backend], parts: ModelParts, options: Options) -> Backend:
    """Makes a backend that has no fallback, and refuses the model if it does not match."""
    name = type(parts.model).__name__
    try:
        backend = kind(parts, options)
        difference = find_difference(backend)
    except FAILURES as failure:
        cause = first_line(failure)
        raise SelfSpecError(f"The layers of {name} cannot be called one by one ({cause}). {REMEDY}") from failure
    if difference:
        remedy = "The model is in training mode: call model.eval() first." if parts.model.training else REMEDY
        raise SelfSpecError(f"Run layer by layer, {name} differs from its own forward {difference}. {remedy}")
    return backend
