"""A model folder that carries its head, through transformers' `custom_generate/generate.py` hook.

Exported folders call `generate` below, so its name and arguments must stay as they are.
"""

import tempfile
from pathlib import Path
from typing import Any

from selfspec.adapter.files import save_adapter
from selfspec.compat import has_peft_adapter
from selfspec.errors import SelfSpecError, first_line
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.system.locks import Lock

ADAPTER_FOLDER = "selfspec"
STUB = '''"""Makes this model's generate speculate. It needs the selfspec package."""

from selfspec.serving import generate as speculate


def generate(inputs=None, *, model, **arguments):
    return speculate(model, inputs=inputs, **arguments)
'''
_wrapping = Lock()


def export_model(output: Path, name: str, adapter: str | None, **loader: Any) -> None:
    if output.exists() and any(output.iterdir()):
        raise SelfSpecError(f"{output} is not empty. Choose a new folder.")
    # Unpacked, since transformers must read the folder: `quantize` then means bitsandbytes.
    model = SelfSpecModel.from_pretrained(name, adapter, pack=False, remember=False, **loader)
    if has_peft_adapter(model.base):
        raise SelfSpecError(
            f"A server needs whole weights. Merge {name} with peft's merge_and_unload, and export that."
        )
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.resolve().parent) as scratch:  # so that no half folder is left
            staged = Path(scratch) / "model"
            model.base.save_pretrained(staged)
            model.tokenizer.save_pretrained(staged)
            if head := runtime_of(model).adapter:
                save_adapter(head.without_local_path(), staged / ADAPTER_FOLDER)
            (staged / "custom_generate").mkdir()
            (staged / "custom_generate" / "generate.py").write_text(STUB)
            staged.replace(output)
    except Exception as error:  # safetensors and tokenizers have errors of their own for a full disk
        if isinstance(error, SelfSpecError) or not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        raise SelfSpecError(
            f"Cannot write {output} ({first_line(error)}). Free some space, or choose another folder."
        ) from error


def generate(model: Any, **arguments: Any) -> Any:
    """The hook is not told where it came from, so the head is looked for beside the model's weights."""
    with _wrapping:
        if "_selfspec" not in vars(model):
            adapter = Path(model.name_or_path) / ADAPTER_FOLDER
            # Set directly, or the wrapper would become a submodule of the model that it wraps.
            vars(model)["_selfspec"] = SelfSpecModel.from_model(model, adapter if adapter.is_dir() else None)
    return vars(model)["_selfspec"].generate(**arguments)
