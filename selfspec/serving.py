"""A model folder that carries its head, through transformers' `custom_generate/generate.py` hook.

Exported folders call `generate` below, so its name and arguments must stay as they are.
"""

from pathlib import Path
from typing import Any

from selfspec.adapter.hub import ADAPTER_FOLDER
from selfspec.model import SelfSpecModel
from selfspec.utils.locks import Lock

STUB = '''"""Makes this model's generate speculate. It needs the selfspec package."""

from selfspec.serving import generate as speculate


def generate(inputs=None, *, model, **arguments):
    return speculate(model, inputs=inputs, **arguments)
'''
_wrapping = Lock()


def generate(model: Any, **arguments: Any) -> Any:
    """The hook is not told where it came from, so the head is looked for beside the model's weights."""
    with _wrapping:
        if "_selfspec" not in vars(model):
            adapter = Path(model.name_or_path) / ADAPTER_FOLDER
            # Set directly, or the wrapper would become a submodule of the model that it wraps.
            vars(model)["_selfspec"] = SelfSpecModel.from_model(model, adapter if adapter.is_dir() else None)
    return vars(model)["_selfspec"].generate(**arguments)
