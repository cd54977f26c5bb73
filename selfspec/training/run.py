"""A whole training run: check everything that can fail early, train, score the heads, and save the adapter."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from selfspec.adapter.config import AdapterConfig, Base, Exit, Training
from selfspec.adapter.files import CONFIG_FILE, Adapter, check_exit_layer, save_adapter
from selfspec.adapter.fingerprint import check_architecture, take_fingerprint
from selfspec.adapter.hub import create_repository, find_license, open_adapter, push_adapter
from selfspec.data import PromptSource
from selfspec.errors import SelfSpecError
from selfspec.loading import load_base, load_config, load_tokenizer
from selfspec.runtime.machine import best_device, describe, digest
from selfspec.runtime.native import NativeRunner
from selfspec.runtime.probe import choose_runner
from selfspec.runtime.weights import head_like, read_weight
from selfspec.training.checkpoint import Progress, read_progress, read_tensors, remove_checkpoint, save_checkpoint
from selfspec.training.evaluation import score_head
from selfspec.training.recipe import Recipe
from selfspec.training.scripts import ScriptWriter
from selfspec.training.sizes import fit_sizes
from selfspec.training.student import Student
from selfspec.training.teacher import Sample, Teacher
from selfspec.training.trainer import Trainer, Update
from selfspec.training.trial import Forecast, try_adapter

HELD_OUT_TOKENS = 4096
DEFAULT_RANK = 96


@dataclass(frozen=True)
class Job:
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


@dataclass(frozen=True)
class Outcome:
    adapter: Adapter
    forecasts: list[Forecast]
    notes: list[str]


def train(
    job: Job, report: Callable[[Update], None] = lambda _: None, say: Callable[[str], None] = print
) -> Outcome | None:
    """Returns None in every process but the main one."""
    accelerator = _accelerator(job)
    if not accelerator.is_main_process:
        report, say = _keep_quiet, _keep_quiet
    with _claim_output(job) if accelerator.is_main_process else contextlib.nullcontext():
        run = _Run(job, accelerator)
        trainer = run.prepare(report, say)
        run.learn(trainer)
        outcome = run.finish(trainer) if accelerator.is_main_process else None
    accelerator.end_training()
    if outcome and job.push_to:
        _push(job, outcome.adapter, job.push_to, say)
    return outcome


def _keep_quiet(news: object) -> None:
    pass


def _accelerator(job: Job) -> Accelerator:
    from accelerate.tracking import get_available_trackers

    if missing := set(job.trackers) - {str(tracker) for tracker in get_available_trackers()}:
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
def _claim_output(job: Job) -> Iterator[None]:
    output = job.output
    if (output / CONFIG_FILE).exists() and not job.overwrite:
        raise SelfSpecError(f"{output} holds a finished adapter. Choose another --output, or pass --overwrite.")
    if (output / "config.json").exists() or (output / "adapter_config.json").exists():
        raise SelfSpecError(f"{output} holds a model. Give the adapter a folder of its own with --output.")
    is_new, lock = not output.exists(), FileLock(output / ".lock", timeout=0)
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


class _Run:
    def __init__(self, job: Job, accelerator: Accelerator) -> None:
        self.job, self.accelerator, recipe = job, accelerator, job.recipe
        config = load_config(job.model, **job.loader)
        self.initial = open_adapter(job.init) if job.init else None
        if self.initial:
            check_architecture(self.initial.config.base, config)
        text = config.get_text_config(decoder=True)
        self.exits = self._choose_exits(text.num_hidden_layers)
        inherited = self.initial and self.initial.config.vocabulary
        self.vocabulary = min(text.vocab_size, recipe.vocabulary or inherited or max(4096, text.vocab_size // 8))
        self.tokenizer = load_tokenizer(job.model, **job.loader)
        self.identity = recipe.model_dump() | {
            "model": _recorded_name(job.model),
            "loading": str({name: value for name, value in job.loader.items() if name != "token"}),
            "data": job.source and job.source.digest,
            "keep_answers": job.keep_answers,
            "init": self.initial and digest(self.initial.config.checksums),
            "processes": accelerator.num_processes,
        }
        self.resumed = self._find_checkpoint()
        if job.push_to and accelerator.is_main_process:
            create_repository(job.push_to, job.private)
        loader = job.loader | ({"device": accelerator.device} if accelerator.num_processes > 1 else {})
        self.runner: NativeRunner = choose_runner(load_base(job.model, **loader))

    def _find_checkpoint(self) -> Progress | None:
        """A resumed run keeps the defaults that it began with."""
        job, progress = self.job, None
        defaults = Recipe.model_fields.keys() - job.recipe.model_fields_set
        if self.accelerator.is_main_process:  # other nodes need not see its disk
            progress = read_progress(job.output, self.identity, job.overwrite, defaults)
        (progress,) = broadcast_object_list([progress])
        if progress:
            kept = {name: progress.identity[name] for name in defaults & progress.identity.keys()}
            self.job = replace(job, recipe=job.recipe.model_copy(update=kept))
        return progress

    def _choose_exits(self, depth: int) -> list[Exit]:
        recipe = self.job.recipe
        known = {exit.layer: exit for exit in self.initial.exits} if self.initial else {}
        # An accelerator can afford to try several, and may favour a deeper one.
        usual = (2,) if self.accelerator.device.type == "cpu" else (1, 2, 4)
        layers = recipe.exit_layers or list(known) or sorted({min(layer, max(1, depth // 4)) for layer in usual})
        if len(set(layers)) < len(layers):
            raise SelfSpecError(f"The exit layers {layers} name a layer twice.")
        for layer in layers:
            check_exit_layer(layer, depth)
            if known and layer not in known:
                raise SelfSpecError(f"{self.job.init} has no head at exit {layer}. It has {sorted(known)}.")
            if known and recipe.rank not in (None, known[layer].rank):
                raise SelfSpecError(
                    f"{self.job.init} has rank {known[layer].rank}, not {recipe.rank}. Leave rank out."
                )
        return [known.get(layer) or Exit(layer=layer, rank=recipe.rank or DEFAULT_RANK) for layer in layers]

    def prepare(self, report: Callable[[Update], None], say: Callable[[str], None]) -> Trainer:
        job, runner, recipe, anatomy = self.job, self.runner, self.job.recipe, self.runner.anatomy
        context = anatomy.position_limit or getattr(anatomy.config, "max_position_embeddings", None) or 2048
        writer = ScriptWriter(self.tokenizer, recipe, job.source, job.keep_answers, context)
        # An accelerator's memory bounds the teacher's rows, and most texts are far shorter than the limit.
        usual = None if runner.device.type == "cpu" else writer.usual_longest()
        teacher = Teacher(runner, [exit.layer for exit in self.exits], self._stop_tokens(), writer.longest, usual)
        students = []
        for state, exit in enumerate(self.exits, 1):
            torch.manual_seed(recipe.seed + exit.layer)
            students.append(Student(runner, exit, state, self.initial.heads[exit.layer] if self.initial else None))
        counts = (
            self.initial.token_counts.long() if self.initial else torch.zeros(runner.vocabulary_size, dtype=torch.long)
        )
        lm_head = read_weight(anatomy.lm_head, head_like(runner))
        fresh = Progress(
            identity=self.identity,
            chosen=sorted(recipe.model_fields_set),
            sizes=fit_sizes(runner, recipe, len(students), usual or writer.longest),
            scripts=[0] * self.accelerator.num_processes,
        )
        (progress,) = broadcast_object_list([self.resumed or fresh])
        trainer = Trainer(
            self.accelerator,
            recipe,
            teacher,
            writer,
            students,
            lm_head,
            counts.clone(),
            self.vocabulary,
            progress,
            report,
        )
        if self.resumed:
            trainer.restore(read_tensors(job.output) if self.accelerator.is_main_process else None)
            say(f"Resuming after {progress.tokens:,} tokens.")
        settings = {name: str(value) for name, value in recipe.model_dump().items()}
        self.accelerator.init_trackers("selfspec", settings)
        return trainer

    def _stop_tokens(self) -> set[int]:
        ids = self.runner.anatomy.model.generation_config.eos_token_id
        return {
            token
            for token in [*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id]
            if token is not None
        }

    def learn(self, trainer: Trainer) -> None:
        def checkpoint() -> None:
            if self.accelerator.is_main_process:
                save_checkpoint(self.job.output, trainer.progress, *trainer.snapshot())

        self.start = self.job.started - trainer.progress.seconds
        budget = self.job.recipe.minutes and 60 * self.job.recipe.minutes
        self.end = self.start + (budget or float("inf"))
        # Scoring needs time too, and the whole run must fit the budget.
        self.reserve = min(0.3 * budget, 20 + 0.02 * budget, 120) if budget else float("inf")
        trainer.run(self.start, budget and budget - self.reserve, checkpoint)

    def finish(self, trainer: Trainer) -> Outcome:
        job, recipe, progress = self.job, self.job.recipe, trainer.progress
        held_out = self._write_held_out(trainer)
        common = trainer.common_tokens(self.vocabulary)
        before = self.initial.config.training if self.initial else Training()
        revision, fingerprint = job.loader.get("revision"), take_fingerprint(self.runner)
        config = AdapterConfig(
            base=Base(
                name=_recorded_name(job.model),
                revision=revision,
                license=find_license(job.model, revision),
                fingerprint=fingerprint,
            ),
            exits=[score_head(student, held_out, common, trainer.lm_head) for student in trainer.students],
            default_exit=self.exits[0].layer,
            vocabulary=self.vocabulary,
        )
        heads = {student.exit.layer: student.trained_tensors() for student in trainer.students}
        adapter = Adapter(config, heads, trainer.token_counts.clamp(max=2**31 - 1).int())
        prompts = [
            sample.tokens[: sample.prompt_length] for sample in held_out if sample.prompt_length < len(sample.tokens)
        ]
        adapter, forecasts = try_adapter(self.runner, adapter, prompts, self.end - 0.25 * min(self.reserve, 30))
        training = Training(
            tokens=before.tokens + progress.tokens,
            minutes=round(before.minutes + (time.monotonic() - self.start) / 60, 1),
            hardware=describe(self.runner.device),
            recipe=recipe.model_dump(exclude_none=True) | progress.sizes.model_dump(),
        )
        adapter = replace(adapter, config=adapter.config.model_copy(update={"training": training}))
        save_adapter(adapter, job.output)
        remove_checkpoint(job.output)
        self.accelerator.log(
            {f"agreement/exit_{exit.layer}": exit.agreement or 0 for exit in config.exits}, step=progress.steps
        )
        return Outcome(adapter, forecasts, trainer.writer.notes())

    def _write_held_out(self, trainer: Trainer) -> list[Sample]:
        tokens = min(HELD_OUT_TOKENS, max(256, trainer.progress.tokens // 10))
        seconds = 0.35 * self.reserve
        deadline, rows = time.monotonic() + seconds, trainer.rows_for(tokens, seconds)
        scripts = itertools.islice(trainer.writer.held_out(), tokens)
        return trainer.teacher.write(scripts, tokens, rows, torch.Generator().manual_seed(0), deadline)


def _recorded_name(model: str) -> str:
    """An absolute path is found from any folder, and is never mistaken for a Hub id."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _push(job: Job, adapter: Adapter, repo_id: str, say: Callable[[str], None]) -> None:
    try:
        say(f"Pushed: {push_adapter(adapter, repo_id, private=job.private)}")
    except SelfSpecError as error:
        raise SelfSpecError(
            f"{error} The adapter is safe in {job.output}. To retry: selfspec push {job.output} {repo_id}"
        ) from error
