"""Whether transformers holds a model's weights in a quantised format."""

from typing import Any


def holds_quantized(model: Any) -> bool:
    """transformers marks every GGUF as quantised, even one that it has unpacked into plain layers."""
    return getattr(model, "is_quantized", False) and not _is_unpacked_gguf(model)


def drop_false_mark(model: Any) -> None:
    """With the mark, transformers refuses to cast or save the model."""
    if _is_unpacked_gguf(model):
        model.hf_quantizer.remove_quantization_config(model)


def _is_unpacked_gguf(model: Any) -> bool:
    is_gguf = getattr(model, "quantization_method", None) == "gguf" and hasattr(model, "hf_quantizer")
    return is_gguf and all(weight.is_floating_point() for weight in model.parameters())
