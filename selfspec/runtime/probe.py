"""Picks a runner, and trusts it only after it has matched the model's own forward."""

import logging

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from selfspec.errors import SelfSpecError, first_line
from selfspec.runtime.family import REMEDY, Anatomy, cache_keyword
from selfspec.runtime.fused import FusedRunner, can_fuse
from selfspec.runtime.machine import allows_kernels
from selfspec.runtime.native import NativeRunner
from selfspec.runtime.store import Layout, Span

logger = logging.getLogger(__name__)

PROMPT, TOTAL = 3, 5  # tokens read at once, and with the tree's right branch


@torch.no_grad()
def choose_runner(model: PreTrainedModel, triton: bool = True) -> NativeRunner:
    anatomy, name = Anatomy(model), type(model).__name__
    tokens = (torch.arange(TOTAL + 1, device=input_device(model))[None] * 397 + 11) % anatomy.config.vocab_size
    cache = DynamicCache()
    try:
        expected = model(tokens[:, :TOTAL], use_cache=True, **{cache_keyword(model): cache}).logits[:, -1].float()
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError) as failure:
        raise SelfSpecError(
            f"{name} fails in its own forward ({first_line(failure)}). Undo the last change to it."
        ) from failure
    if len(cache.layers) != len(anatomy.layers):
        raise SelfSpecError(f"{name} does not keep keys and values for every layer. {REMEDY}")
    layouts = [
        Layout(layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3], layer.values.dtype, layer.keys.device)
        for layer in cache.layers
    ]
    exact = layouts[-1].dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)
    tolerance = 1e-3 if exact else 0.25 if getattr(model, "is_loaded_in_8bit", False) else 0.08

    if can_fuse(anatomy):
        if _error(runner := FusedRunner(anatomy, layouts), tokens, expected) <= tolerance:
            return runner
        logger.warning("The fused CPU kernel does not match %s, so its own layers are used, which is slower.", name)
    if triton and suits_triton(anatomy):
        try:
            from selfspec.runtime.cuda.runner import TritonRunner

            if _error(kernels := TritonRunner(anatomy, layouts), tokens, expected) <= tolerance:
                return kernels
            fault = f"they do not match {name}"
        except Exception as failure:  # Triton, its compiler and the driver have no error class in common
            fault = first_line(failure)
        logger.warning(
            "The GPU kernels cannot be used (%s), so the model's own layers run, which is slower. They need Triton, "
            "a C compiler and Python's headers. SELFSPEC_KERNEL=0 turns them off.",
            fault,
        )
    native = NativeRunner(anatomy, layouts)
    try:
        error = _error(native, tokens, expected)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as failure:
        raise SelfSpecError(f"The layers of {name} cannot be called one by one ({failure}). {REMEDY}") from failure
    if not error <= tolerance:
        remedy = "The model is in training mode: call model.eval() first." if model.training else REMEDY
        raise SelfSpecError(f"Run layer by layer, {name} differs from its own forward by {error:.1%}. {remedy}")
    return native


def suits_triton(anatomy: Anatomy) -> bool:
    """Triton supports NVIDIA's GPUs from Ampere on."""
    device, *others = {weight.device for weight in anatomy.model.parameters()}
    on_one_gpu = device.type == "cuda" and not others and torch.cuda.get_device_capability(device) >= (8, 0)
    return on_one_gpu and allows_kernels() and anatomy.model.dtype != torch.float64 and anatomy.is_llama_shaped()


def input_device(model: PreTrainedModel) -> torch.device:
    """Offloaded weights sit on the meta device; their hooks know where they run."""
    hook = getattr(model.get_input_embeddings(), "_hf_hook", None)
    device = getattr(hook, "execution_device", None)
    return model.device if device is None else torch.device(device)


def _error(runner: NativeRunner, tokens: Tensor, expected: Tensor) -> float:
    """Reads a prompt, then a tree whose first node is a decoy, and compares the logits at the leaf."""
    layers, store = runner.stack(0, runner.depth), runner.new_store(1, TOTAL + 1)
    tokens = tokens.to(runner.device)
    slots = torch.arange(TOTAL + 1, device=runner.device)[None]
    prompt = Span.causal(slots[:, :PROMPT], PROMPT)
    layers(runner.embed(tokens[:, :PROMPT], prompt.positions), prompt, store)
    branch = torch.tensor([[[1, 0, 0], [0, 1, 0], [0, 1, 1]]], dtype=torch.bool, device=runner.device)
    prefix = torch.full((1, 3), PROMPT, device=runner.device)
    tree = Span(prefix + branch.sum(-1) - 1, slots[:, PROMPT:], prefix, branch, TOTAL + 1)
    hidden = layers(runner.embed(tokens[:, [TOTAL, PROMPT, PROMPT + 1]], tree.positions), tree, store)
    expected = expected.to(runner.device)
    return float((runner.logits(runner.norm(hidden[:, -1])) - expected).norm() / expected.norm())
