"""What a training run is asked to do, and its dealings with the outside: processes, the output folder and the Hub."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from filelock import FileLock, Timeout

from selfspec.adapter.files import CONFIG_FILE, load_adapter
from selfspec.adapter.hub import push_adapter
from selfspec.data import PromptSource
from selfspec.errors import SelfSpecError
from selfspec.heads.learning.recipe import Recipe
from selfspec.loading.hub import MODEL_CONFIGS
from selfspec.training.checkpoint import CHECKPOINT_FILE
from selfspec.utils.machine import best_device
from selfspec.utils.quoting import shell


@dataclass(frozen=True)
class TrainingJob:
    model: str
    output: Path
    recipe: Recipe
    source: PromptSource | None = None
    keep_answers: bool = False
    init: str | None = None
    overwrite: bool = False
    push_to: str | None = None
    private: bool | None = None
    trackers: list[str] = field(default_factory=list)
    loader: dict[str, Any] = field(default_factory=dict)  # arguments for transformers
    started: float = field(default_factory=time.monotonic)
    system: str | None = None


def open_accelerator(job: TrainingJob) -> Accelerator:
    from accelerate.tracking import get_available_trackers

    missing = set(job.trackers) - {str(tracker) for tracker in get_available_trackers()}
    if missing:
        raise SelfSpecError(
            f"The tracker {missing.pop()} is unknown or not installed. Install it, or try tensorboard."
        )
    on_cpu = str(job.loader.get("device") or best_device()) == "cpu"
    accelerator = Accelerator(cpu=on_cpu, log_with=job.trackers or None, project_dir=str(job.output / "logs"))
    if accelerator.num_processes > 1 and job.loader.get("device_map"):
        raise SelfSpecError(
            "--device auto spreads one model over all GPUs, but each process needs a whole model of its own. "
            "Leave it out, or run `selfspec train` as a single process."
        )
    return accelerator


@contextlib.contextmanager
def claim_output(job: TrainingJob) -> Iterator[None]:
    output = job.output
    if (output / CONFIG_FILE).exists() and not (job.overwrite or (output / CHECKPOINT_FILE).exists()):
        raise SelfSpecError(f"{output} holds a finished adapter. Choose another --output, or pass --overwrite.")
    if any((output / file).exists() for file in MODEL_CONFIGS):
        raise SelfSpecError(f"{output} holds a model. Give the adapter a folder of its own with --output.")
    is_new = not output.exists()
    lock = FileLock(output / ".lock", timeout=0)
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise SelfSpecError(f"Another run is writing to {output}. Wait for it, or choose another --output.") from None
    except OSError as error:
        raise SelfSpecError(f"Cannot write to {output} ({error.strerror}). Choose another --output.") from error
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
        if is_new and not any(output.iterdir()):
            output.rmdir()


def push(job: TrainingJob, repo_id: str, say: Callable[[str], None]) -> None:
    try:
        say(f"Pushed: {push_adapter(load_adapter(job.output), repo_id, private=job.private)}")
    except SelfSpecError as error:
        flag = " --private" if job.private else ""
        raise SelfSpecError(
            f"{error} The adapter is safe in {job.output}. To retry: selfspec push {shell(job.output)} {repo_id}{flag}"
        ) from error
