"""An unfinished run leaves a checkpoint, which the same command resumes and another run can take over.

It is two safetensors files: what changes, and what never does, which is mostly whiteners.
"""

import json
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from selfspec.adapter.config import AdapterConfig, Base, Fingerprint, Training, same_weights
from selfspec.adapter.files import CONFIG_FILE, Adapter, checksum
from selfspec.adapter.hub import open_adapter
from selfspec.errors import SelfSpecError
from selfspec.heads.base import HeadSpec
from selfspec.heads.kinds import head_type, upgrade_checkpoint
from selfspec.heads.learning.recipe import usual_vocabulary
from selfspec.hf.parts import ModelParts
from selfspec.loading.base import quantization
from selfspec.utils.files import write_files
from selfspec.utils.machine import best_device
from selfspec.utils.quoting import shell

FORMAT_VERSION = 6  # the newest that is read. A file gets its kind's `format_version`.
CHECKPOINT_FILE = "checkpoint.safetensors"
WHITENERS_FILE = "whiteners-{}.safetensors"
START_AGAIN = "pass --overwrite to start again, or choose another --output"
LOGITS = 256
LOGITS_TOLERANCE = 0.05  # above what another machine's rounding makes of half precision


class Sizes(BaseModel):
    """These are fitted to the memory that was free at the start, and then kept, since they shape the result."""

    teacher_rows: int
    buffer_tokens: int
    step_tokens: int


class Progress(BaseModel):
    format_version: int = FORMAT_VERSION
    identity: dict[str, Any]  # the run's settings, model and data
    chosen: list[str] = []  # the settings that its command gave; the others were the defaults of their day
    sizes: Sizes
    buffers: int = 0
    tokens: int = 0
    steps: int = 0
    scripts: list[int]  # taken by each process
    seconds: float = 0
    teacher_share: float = 0.4  # of the time that a buffer takes
    # Formats 1 and 2 have none of the rest.
    fingerprint: Fingerprint | None = None
    logits: list[float] | None = None  # the model's, after a fixed text: they depend on all of its weights
    exits: list[HeadSpec] = []
    origin: str | None = None  # the model with which the head came, if it is only tuned
    checksums: dict[str, int] = {}  # tensor -> CRC-32
    # Names the run's own file, so that a run which replaces it leaves it whole until the last moment.
    whiteners: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")


def save_checkpoint(
    folder: Path, progress: Progress, tensors: dict[str, Tensor], whiteners: dict[str, Tensor]
) -> None:
    def checked(content: dict[str, Tensor]) -> dict[str, Tensor]:
        content = {name: tensor.detach().cpu().contiguous() for name, tensor in content.items()}
        progress.checksums = progress.checksums | {name: checksum(tensor) for name, tensor in content.items()}
        return content

    files = {}
    progress.format_version = head_type(progress.exits[0].kind).format_version
    if progress.whiteners is None:
        progress.whiteners = uuid.uuid4().hex
        files[WHITENERS_FILE.format(progress.whiteners)] = save(
            checked(whiteners), {"format_version": str(progress.format_version)}
        )
    content = checked(tensors)
    write_files(folder, files | {CHECKPOINT_FILE: save(content, {"progress": progress.model_dump_json()})})
    _remove_whiteners(folder, keep=progress.whiteners)


def remove_checkpoint(folder: Path) -> None:
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    _remove_whiteners(folder)


def _remove_whiteners(folder: Path, keep: str | None = None) -> None:
    for path in folder.glob(WHITENERS_FILE.format("[0-9a-f]" * 32) + "*"):  # a killed run leaves a partial one
        if path.name != WHITENERS_FILE.format(keep):
            path.unlink()


def read_checkpoint(folder: Path, whiteners: bool = True) -> tuple[Progress, dict[str, Tensor]]:
    path = folder / CHECKPOINT_FILE
    try:
        with safe_open(path, "pt") as file:
            content = json.loads(file.metadata()["progress"])
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            progress = Progress.model_validate(content | {"format_version": FORMAT_VERSION})
            tensors = load_file(path)  # up to format 2, it holds the whiteners too
            if whiteners and progress.whiteners:
                tensors |= load_file(folder / WHITENERS_FILE.format(progress.whiteners))
            for name, tensor in tensors.items():
                if progress.checksums and checksum(tensor) != progress.checksums.get(name):
                    raise ValueError(f"the tensor {name} has changed")
            if not progress.exits:
                progress.exits, tensors = upgrade_checkpoint(tensors, version)
            return progress, tensors
        fault = f"has format {version}, which needs a newer selfspec"
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        fault = f"is damaged ({error})"
    raise SelfSpecError(f"{path} {fault}. Otherwise {START_AGAIN}.")


# What an error may tell the user to change. A run goes on with the new value, and says so.
ADJUSTABLE = {
    "data",
    "keep_answers",
    "system",
    "loading",
    "learning_rate",
    "prompt_tokens",
    "answer_tokens",
    *Sizes.model_fields,
}


def find_progress(
    folder: Path, identity: dict[str, Any], overwrite: bool, defaults: Collection[str] = ()
) -> Progress | None:
    """Returns the progress of the run to continue, if there is one. A default may have changed since it began."""
    if not (folder / CHECKPOINT_FILE).exists():
        return None
    try:
        progress, _ = read_checkpoint(folder)
        unstated = set(defaults) - set(progress.chosen)
        changed = [key for key in changes(progress, identity) if key not in ADJUSTABLE | unstated]
        if changed:
            was = "; ".join(f"{key} was {progress.identity[key]}" for key in changed)
            raise _another_run(
                folder, f"belongs to a run with other settings ({was}). Repeat that command to finish it"
            )
    except SelfSpecError:
        if overwrite:
            return None
        raise
    return progress


def changes(progress: Progress, identity: dict[str, Any]) -> list[str]:
    return [key for key, value in progress.identity.items() if identity.get(key, value) != value]


def describe_loading(loader: dict[str, Any]) -> str:
    """In a checkpoint, `quantize` stands for our own formats and `quantization_config` for bitsandbytes'."""
    return str({name: value for name, value in loader.items() if name != "token"})


def loader_to_resume(progress: Progress, loader: dict[str, Any]) -> dict[str, Any]:
    """A run that began on bitsandbytes' weights ends on them: ours round otherwise, and so are another teacher."""
    if not (loader.get("quantize") and "'quantization_config':" in progress.identity.get("loading", "")):
        return loader
    config = quantization(loader["quantize"], loader.get("device") or best_device(), loader.get("dtype"))
    return dict(("quantization_config", config) if item[0] == "quantize" else item for item in loader.items())


def check_weights(folder: Path, resumed: Progress, fresh: Progress) -> None:
    """Another model may have been saved under the same name."""
    if not (resumed.fingerprint and fresh.fingerprint):
        return
    is_same = same_weights(resumed.fingerprint, fresh.fingerprint)
    if is_same and resumed.logits and "loading" not in changes(resumed, fresh.identity):
        before = torch.tensor(resumed.logits)
        now = torch.tensor(fresh.logits)
        is_same = bool((now - before).norm() <= LOGITS_TOLERANCE * before.norm())
    if not is_same:
        raise _another_run(folder, "was made with other weights than the model has now. Put those back to finish it")


def _another_run(folder: Path, fault: str) -> SelfSpecError:
    return SelfSpecError(
        f"{folder / CHECKPOINT_FILE} {fault}, or carry its heads on with --init {shell(folder)} and a new --output. "
        f"Otherwise {START_AGAIN}."
    )


def sample_logits(parts: ModelParts) -> list[float]:
    return parts.sample_logits[0, :LOGITS].nan_to_num(0, 0, 0).tolist()


def open_initial(name: str) -> Adapter:
    """Opens what `--init` names: an adapter, or the heads of an unfinished run."""
    folder = Path(name)
    if (folder / CONFIG_FILE).exists() or not (folder / CHECKPOINT_FILE).exists():
        return open_adapter(name)
    progress, tensors = read_checkpoint(folder, whiteners=False)
    first = progress.exits[0]
    if head_type(first.kind).is_pretrained or first.borrowed:  # the weights under its LoRA lie with the whiteners
        progress, tensors = read_checkpoint(folder)
    heads = {}
    counts = tensors["token_counts"].clone()
    for spec in progress.exits:
        own = {name.partition("/")[2]: t.clone() for name, t in tensors.items() if name.startswith(f"{spec.layer}/")}
        weights = {name: tensor for name, tensor in own.items() if not name.endswith((".momentum", ".whitener"))}
        heads[spec.layer] = head_type(spec.kind).from_checkpoint(weights)
    unknown = Fingerprint(architecture={}, plain_weights=[], linear_weights=None)
    config = AdapterConfig(
        base=Base(
            name=progress.identity.get("model"), origin=progress.origin, fingerprint=progress.fingerprint or unknown
        ),
        exits=progress.exits,
        default_exit=min(heads),
        vocabulary=progress.identity.get("vocabulary") or usual_vocabulary(len(counts)),
        training=Training(tokens=progress.tokens, minutes=progress.seconds / 60),
        checksums={str(layer): {min(head): checksum(head[min(head)])} for layer, head in heads.items()},
    )
    return Adapter(config, heads, counts)
