"""Whether a command continues the checkpoint in its folder, and how another run takes over its weights."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from selfspec.adapter.config import AdapterConfig, Base, Exit, Fingerprint, Training
from selfspec.adapter.files import CONFIG_FILE, Adapter, checksum
from selfspec.adapter.fingerprint import same_weights
from selfspec.adapter.hub import open_adapter
from selfspec.errors import SelfSpecError
from selfspec.heads.exit import FUSE, PEFT_PREFIX
from selfspec.loading import quantization
from selfspec.models.parts import ModelParts
from selfspec.quoting import shell
from selfspec.system.machine import best_device
from selfspec.training.checkpoint import CHECKPOINT_FILE, START_AGAIN, Progress, Sizes, read_checkpoint
from selfspec.training.recipe import usual_vocabulary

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
LOGITS, LOGITS_TOLERANCE = 256, 0.05  # the second is above what another machine's rounding makes of half precision


def find_progress(
    folder: Path, identity: dict[str, Any], overwrite: bool, defaults: Collection[str] = ()
) -> Progress | None:
    """Of the run to continue, if there is one. A default may have changed since it began."""
    if not (folder / CHECKPOINT_FILE).exists():
        return None
    try:
        progress, _ = read_checkpoint(folder)
        unstated = set(defaults) - set(progress.chosen)
        if changed := [key for key in changes(progress, identity) if key not in ADJUSTABLE | unstated]:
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
    """For a checkpoint, where `quantize` stands for our own formats and `quantization_config` for bitsandbytes'."""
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
        before, now = torch.tensor(resumed.logits), torch.tensor(fresh.logits)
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
    """What `--init` names: an adapter, or the heads of an unfinished run."""
    folder = Path(name)
    if (folder / CONFIG_FILE).exists() or not (folder / CHECKPOINT_FILE).exists():
        return open_adapter(name)
    progress, tensors = read_checkpoint(folder, whiteners=False)
    heads = _heads_of(tensors)
    exits = progress.exits or [
        Exit(layer=layer, rank=next(len(tensor) for key, tensor in head.items() if ".lora_A" in key))
        for layer, head in sorted(heads.items())
    ]
    unknown, counts = (
        Fingerprint(architecture={}, plain_weights=[], linear_weights=None),
        tensors["token_counts"].clone(),
    )
    config = AdapterConfig(
        base=Base(name=progress.identity.get("model"), fingerprint=progress.fingerprint or unknown),
        exits=exits,
        default_exit=min(heads),
        vocabulary=progress.identity.get("vocabulary") or usual_vocabulary(len(counts)),
        training=Training(tokens=progress.tokens, minutes=progress.seconds / 60),
        checksums={
            str(layer): {name: checksum(head[name]) for name in head.keys() & {FUSE, "fc.weight"}}
            for layer, head in heads.items()
        },
    )
    return Adapter(config, heads, counts)


def _heads_of(checkpoint: dict[str, torch.Tensor]) -> dict[int, dict[str, torch.Tensor]]:
    """Under an adapter's names, which lack what peft adds to an exit head's."""
    heads: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in checkpoint.items():
        layer, _, name = key.partition("/")
        if name.endswith(".default.weight"):
            name = FUSE if name.startswith("fuse.") else PEFT_PREFIX + name.replace(".default.", ".")
        if name.endswith(".weight"):
            heads.setdefault(int(layer), {})[name] = tensor.clone()
    return heads
