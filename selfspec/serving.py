"""A model folder that carries its head, through transformers' `custom_generate/generate.py` hook.

Exported folders call `generate` below, so its name and arguments must stay as they are.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from selfspec.adapter.files import save_adapter
from selfspec.adapter.native import copy_native
from selfspec.errors import SelfSpecError, first_line
from selfspec.loading import load_base
from selfspec.model import SelfSpecModel, runtime_of, source_of
from selfspec.models.fine_tunes import merge
from selfspec.system.locks import Lock

logger = logging.getLogger(__name__)

ADAPTER_FOLDER = "selfspec"
STUB = '''"""Makes this model's generate speculate. It needs the selfspec package."""

from selfspec.serving import generate as speculate


def generate(inputs=None, *, model, **arguments):
    return speculate(model, inputs=inputs, **arguments)
'''
_wrapping = Lock()


def export_model(output: Path, name: str, adapter: str | None, merges: bool = False, **loader: Any) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise SelfSpecError(f"{output} is not empty. Choose a new folder.")
    # Unpacked, since transformers must read the folder: `quantize` then means bitsandbytes.
    with _no_speed_notices():
        model = SelfSpecModel.from_pretrained(name, adapter, pack=False, remember=False, **loader)
    _check_merging(model, name, merges)
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.resolve().parent) as scratch:  # so that no half folder is left
            staged = Path(scratch) / "model"
            whole = _merged(model, Path(scratch) / "merged", loader) if merges else model.base
            whole.save_pretrained(staged)
            model.tokenizer.save_pretrained(staged)
            if (head := runtime_of(model).adapter) and head.native:
                copy_native(runtime_of(model).backend.parts, source_of(model).arguments, staged)
            elif head:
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


@contextmanager
def _no_speed_notices() -> Iterator[None]:
    """For a model that will only be saved."""
    runtime_logger = logging.getLogger("selfspec.runtime")
    runtime_logger.addFilter(drop := lambda record: False)
    try:
        yield
    finally:
        runtime_logger.removeFilter(drop)


def _check_merging(model: SelfSpecModel, name: str, merges: bool) -> None:
    is_fine_tune = runtime_of(model).tuned is not None
    if hasattr(model.base, "peft_config") and not is_fine_tune:
        raise SelfSpecError(f"{name} holds both weights and a peft adapter. Move one of them to a folder of its own.")
    if is_fine_tune and not merges:
        raise SelfSpecError(
            f"{name} is a peft fine-tune, and an exported folder needs whole weights. "
            "Add --merge, or run it as it is with `selfspec serve`."
        )
    if merges and not is_fine_tune:
        raise SelfSpecError(f"{name} has no LoRA to merge. Leave out --merge.")


def _merged(model: SelfSpecModel, scratch: Path, loader: dict[str, Any]) -> Any:
    if loader.get("quantize"):  # only after the merge, or rounding would undo a small change
        source = source_of(model)
        plain: dict[str, Any] = source.arguments | {"device": "cpu", "dtype": loader.get("dtype", "auto")}
        merge(load_base(source.name, pack=False, **plain)).save_pretrained(scratch)
        merged = load_base(str(scratch), pack=False, **loader)
    else:
        merged = merge(runtime_of(model).tuned)
    is_moot = merged.dtype.itemsize > 2 or loader.get("quantize")
    rounding = " Rounding them to 16 bits can change a few tokens; --dtype float32 keeps those."
    logger.warning("Merged the fine-tune into its base's weights.%s", "" if is_moot else rounding)
    return merged


def generate(model: Any, **arguments: Any) -> Any:
    """The hook is not told where it came from, so the head is looked for beside the model's weights."""
    with _wrapping:
        if "_selfspec" not in vars(model):
            adapter = Path(model.name_or_path) / ADAPTER_FOLDER
            # Set directly, or the wrapper would become a submodule of the model that it wraps.
            vars(model)["_selfspec"] = SelfSpecModel.from_model(model, adapter if adapter.is_dir() else None)
    return vars(model)["_selfspec"].generate(**arguments)
