"""Recognises a module that holds a mixture's experts stacked, as transformers' own families do."""

from torch import nn

from selfspec.hf.packed import ExpertMatrices


def holds_stacked_experts(module: nn.Module) -> bool:
    """Tells whether the module holds stacked experts and no other weights, and computes with transformers' code."""
    if not module._parameters or isinstance(module, ExpertMatrices):
        return False
    names = {name.replace("proj_bias", "proj") for name, _ in module.named_parameters()}
    if names != set(stack_names(module)) or getattr(module, "has_post_expert_norm", False):
        return False
    return has_known_forward(module)


def has_common_experts(module: nn.Module) -> bool:
    """Tells whether it holds stacked experts by transformers' common interface, which Llama 4's do not follow."""
    return holds_stacked_experts(module) and hasattr(module, "is_transposed")


def has_known_forward(experts: nn.Module) -> bool:
    """Tells whether its class still has transformers' own `forward`."""
    return getattr(type(experts).forward, "__globals__", {}).get("__name__", "").startswith("transformers.")


def stack_names(experts: nn.Module) -> tuple[str, str]:
    """Returns the names of the two stacks of weights, in the order in which a token meets them."""
    first = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    return first, "down_proj"
