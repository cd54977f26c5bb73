"""Picks a backend, and trusts it only after it has matched the model's own forward."""

import logging

import torch
from transformers import PreTrainedModel

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.hybrid import HybridBackend
from selfspec.engine.backend import Backend, Options
from selfspec.engine.tree import Tree
from selfspec.errors import SelfSpecError, first_line
from selfspec.kernel.library import unrounded_matmuls
from selfspec.kernel.programs import NotUnderstood
from selfspec.models.kinds import REMEDY
from selfspec.models.packing import check_fine_tunes, is_quantized
from selfspec.models.parts import ModelParts

logger = logging.getLogger(__name__)

BACKENDS: list[type[Backend]] = [CpuBackend]  # tried in turn, before the general one


@torch.inference_mode(False)  # later calls may be outside it
@torch.no_grad()
def choose_backend(model: PreTrainedModel, options: Options | None = None) -> Backend:
    check_fine_tunes(model)
    parts, options, name = ModelParts(model), options or Options(), type(model).__name__
    exact = parts.dtype in (torch.float32, torch.float64) and not is_quantized(model)
    tolerance = 1e-3 if exact else 0.25 if getattr(model, "is_loaded_in_8bit", False) else 0.08
    obstacle = None
    for kind in (kind for kind in BACKENDS if kind.suits(parts, options)):
        try:
            if _error(backend := kind(parts, options)) <= tolerance:
                return backend
            fault = f"it does not match {name}"
        except NotUnderstood as part:
            obstacle = str(part)
            continue
        except Exception as failure:  # compilers and drivers have no error class in common
            fault = first_line(failure)
        logger.warning("The kernel cannot be used (%s), so the model's own layers run, which is slower.", fault)
    try:
        error = _error(backend := (HybridBackend if parts.is_hybrid else Backend)(parts, options))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as failure:
        cause = first_line(failure)
        raise SelfSpecError(f"The layers of {name} cannot be called one by one ({cause}). {REMEDY}") from failure
    if not error <= tolerance:
        remedy = "The model is in training mode: call model.eval() first." if model.training else REMEDY
        raise SelfSpecError(f"Run layer by layer, {name} differs from its own forward by {error:.1%}. {remedy}")
    backend.obstacle = obstacle
    return backend


@unrounded_matmuls()  # rounded inputs may tip a router, or add up over many layers, with nothing wrong
def _error(backend: Backend) -> float:
    """Prefills a prompt, verifies a tree whose first child is a decoy, and compares the logits at the other."""
    parts = backend.parts
    *prompt, root, last = parts.sample_text
    cache = backend.new_cache(1, len(prompt) + 3)
    backend.prefill([prompt], [0], cache)
    cache.reserve([len(prompt)], 3)
    tree = Tree.of_lists([[root, prompt[0], last]], [[0, 0, 0]]).to(parts.device)
    expected = parts.sample_logits.to(parts.device)
    return float((backend.verify(tree, cache)[:, -1] - expected).norm() / expected.norm())
