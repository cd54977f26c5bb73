"""Says why a model on a CPU is off the fast path."""

from selfspec.kernel.library import load_library
from selfspec.models.changes import is_hooked
from selfspec.models.packing import is_packed, packing_obstacle
from selfspec.models.parts import ModelParts


def slow_path_notice(parts: ModelParts, compile: bool | None) -> str | None:
    """For a model that runs through its own layers."""
    if parts.device.type != "cpu" or compile:
        return None
    if not is_packed(parts.model):
        cause = (
            packing_obstacle(parts.model)
            or "it must own the weights. Use from_pretrained without pack=False, or `selfspec serve`"
        )
        return f"This model runs several times slower than it would on the CPU kernel, as {cause}."
    if load_library() is None:  # it has said so itself, or was switched off
        return None
    if any(map(is_hooked, parts.layers.modules())):
        cause = "it has hooks. Remove them for full speed"
    elif getattr(parts.model, "peft_config", None):
        cause = "the kernel cannot run its layers or its fine-tune. `selfspec export --merge` rules out the second"
    else:
        cause = f"the kernel has no layer like this {parts.config.model_type} model's. It matters less in a larger one"
    return f"Only this model's matrices run in the CPU kernel, which is slower, as {cause}."
