"""Picks a backend, and trusts it only after it has matched the model's own forward."""

import logging
from contextlib import nullcontext

import torch
from transformers import PreTrainedModel

from selfspec.backends.checking import find_difference
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel.programs import NotUnderstood
from selfspec.backends.cpu.packing import check_experts, check_fine_tunes, is_packed
from selfspec.backends.eager.mixers import HybridBackend
from selfspec.decoding.backend import Backend, Options
from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.kinds import REMEDY
from selfspec.hf.parts import ModelParts
from selfspec.hf.sample import FAILURES

logger = logging.getLogger(__name__)

BACKENDS: list[type[Backend]] = [CpuBackend]  # tried in turn, before the general one


@torch.inference_mode(False)  # later calls may be outside it
@torch.no_grad()
def choose_backend(model: PreTrainedModel, options: Options | None = None) -> Backend:
    check_fine_tunes(model)
    check_experts(model)
    # The kernel computes in float32 whatever the caller has set, and so must the forward that it is held to.
    with torch.autocast("cpu", enabled=False) if is_packed(model) else nullcontext():
        return _first_that_matches(ModelParts(model), options or Options())


def _first_that_matches(parts: ModelParts, options: Options) -> Backend:
    name = type(parts.model).__name__
    obstacle = None
    for kind in (kind for kind in BACKENDS if kind.suits(parts, options)):
        try:
            backend = kind(parts, options)
            if not (difference := find_difference(backend)):
                return backend
            fault = f"it differs from {name} {difference}"
        except NotUnderstood as part:
            obstacle = str(part)
            continue
        except Exception as failure:  # compilers and drivers have no error class in common
            fault = first_line(failure)
        logger.warning("The kernel cannot be used (%s), so the model's own layers run, which is slower.", fault)
    try:
        backend = (HybridBackend if parts.is_hybrid else Backend)(parts, options)
        difference = find_difference(backend)
    except FAILURES as failure:
        cause = first_line(failure)
        raise SelfSpecError(f"The layers of {name} cannot be called one by one ({cause}). {REMEDY}") from failure
    if difference:
        remedy = "The model is in training mode: call model.eval() first." if parts.model.training else REMEDY
        raise SelfSpecError(f"Run layer by layer, {name} differs from its own forward {difference}. {remedy}")
    backend.obstacle = obstacle
    return backend
