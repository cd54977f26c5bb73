"""A training run checks all that can fail early, trains and scores the heads, and saves the adapter."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from selfspec.adapter.config import AdapterConfig, Base, Training, check_architecture, take_fingerprint
from selfspec.adapter.files import Adapter, save_adapter
from selfspec.adapter.hub import cached_commit, find_license, prepare_repository
from selfspec.backends.choosing import choose_backend
from selfspec.chat.templates import ChatTemplate
from selfspec.decoding.backend import Backend, Options
from selfspec.errors import SelfSpecError
from selfspec.heads.base import HeadSpec
from selfspec.heads.kinds import kind_to_train
from selfspec.heads.learning.recipe import Recipe, usual_vocabulary
from selfspec.heads.learning.student import Student
from selfspec.loading.base import load_base, load_config, load_tokenizer
from selfspec.loading.checkpoints import SHARED_ARGUMENTS
from selfspec.loading.ends import named_ends
from selfspec.loading.fine_tunes import is_fine_tune, needs_peft, unwrap
from selfspec.loading.hub import asking_once, pick
from selfspec.training.checkpoint import (
    Progress,
    Sizes,
    changes,
    check_weights,
    describe_loading,
    find_progress,
    loader_to_resume,
    read_checkpoint,
    remove_checkpoint,
    sample_logits,
    save_checkpoint,
)
from selfspec.training.finishing import Outcome, finish, time_to_finish
from selfspec.training.job import TrainingJob, claim_output, open_accelerator, push
from selfspec.training.opening import Opening, survey, taps_with
from selfspec.training.sizes import fit_sizes
from selfspec.training.starting import describe_fine_tune, find_start, open_start, recorded_name
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import TextPlanner
from selfspec.training.trainer import Trainer, Update
from selfspec.utils.machine import describe, digest, fit_threads

SURVEY_SHARE = 0.2  # of the minutes, at most
OWN_PROMPTS = 0.4  # tokens that are given for each that is learned, where the teacher writes the prompts too


def train(
    job: TrainingJob, report: Callable[[Update], None] = lambda _: None, say: Callable[[str], None] = print
) -> Outcome | None:
    """Returns None in every process but the main one."""
    fit_threads()
    accelerator = open_accelerator(job)
    if not accelerator.is_main_process:
        report = _keep_quiet
        say = _keep_quiet
    claim = claim_output(job) if accelerator.is_main_process else contextlib.nullcontext()
    with _float32_by_default(), claim:
        with asking_once():  # so that all its loads see one commit
            run = _TrainingRun(job, accelerator, say)
        trainer = run.prepare(report, say)
        run.learn(trainer)
        outcome = run.finish(trainer) if accelerator.is_main_process else None
    accelerator.end_training()
    if outcome and job.push_to:
        push(job, job.push_to, say)
    return outcome


@contextlib.contextmanager
def _float32_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _keep_quiet(news: object) -> None:
    pass


class _TrainingRun:
    def __init__(self, job: TrainingJob, accelerator: Accelerator, say: Callable[[str], None]) -> None:
        self.job = job
        self.accelerator = accelerator
        recipe = job.recipe
        config = load_config(job.model, **job.loader)
        self.initial = open_start(job.init, config, job.loader) if job.init else None
        if not is_fine_tune(job.model, **job.loader):
            self._check_initial(config)
        self.tokenizer = load_tokenizer(job.model, **job.loader)
        self.identity = recipe.model_dump() | {
            "model": recorded_name(job.model),
            "loading": describe_loading(job.loader),
            "data": job.source and job.source.digest,
            "keep_answers": job.keep_answers,
            "system": job.system and digest(job.system),
            "init": self.initial and digest(self.initial.config.checksums),
            "processes": accelerator.num_processes,
        }
        self.resumed = self._find_checkpoint()
        named = recipe.head or (self.resumed.exits[0].kind if self.resumed else None)
        own = None if job.init else find_start(job.model, job.loader, recipe, named, say)
        if own:
            self.initial = own
            self.identity["own_head"] = digest(own.config.checksums)
            if self.resumed:
                self.resumed = self._find_checkpoint()  # which refuses one that began from another head
        depth = config.get_text_config(decoder=True).num_hidden_layers
        kind_to_train(recipe, depth, self._initial_specs, job.init)  # so that bad settings fail before the load
        loader = loader_to_resume(self.resumed, job.loader) if self.resumed else job.loader
        self.identity["loading"] = describe_loading(loader)
        if job.push_to and accelerator.is_main_process:
            prepare_repository(job.push_to, job.private)
        if accelerator.num_processes > 1:
            loader = loader | {"device": accelerator.device}
        base, tuned = unwrap(load_base(job.model, **loader))
        method = tuned and needs_peft(tuned)
        if method:
            raise SelfSpecError(
                f"{job.model} is {method}, which only peft's own generate runs. A head would not help."
            )
        self._check_initial(base.config)
        self.is_fine_tune = tuned is not None
        options = Options(low_bit_draft=recipe.low_bit_teacher or None, get_tokenizer=lambda: self.tokenizer)
        self.backend = choose_backend(base, options)
        self.parts = self.backend.parts
        self.fine_tune = describe_fine_tune(job.model, job.loader, self.parts) if tuned else None
        if self.initial and not job.init:
            self._try_own_head(self.initial, is_named=bool(named), say=say)
        self.kind = kind_to_train(recipe, depth, self._initial_specs, job.init)
        self.fingerprint = take_fingerprint(self.parts)
        self._check_resumed_weights()
        # What is usual for a new head may have changed since a resumed run began.
        begun = self.resumed.exits if self.resumed else self._initial_specs
        self.specs = self.kind.specs_to_train(recipe, self.parts, begun)
        self.origin = self.initial.config.base.origin if self.initial else None
        size = self.parts.vocabulary_size
        revision = job.loader.get("revision")
        self.commit = cached_commit(job.model, revision)
        self.license = find_license(job.model, revision)
        inherited = self.initial and self.initial.config.vocabulary
        if self.initial and not self.kind.export_formats:  # the size that suited the head then may be too small now
            inherited = self.initial.config.training.recipe.get("vocabulary")
        if self.kind.is_published:
            inherited = size
        self.vocabulary = min(size, self.job.recipe.vocabulary or inherited or usual_vocabulary(size))

    @property
    def _initial_specs(self) -> list[HeadSpec]:
        return self.initial.head_set.default_first if self.initial else []

    @property
    def _published(self) -> Adapter | None:
        """This is the head that the run began from, if that is as its makers left it."""
        is_untouched = self.initial and self.kind.is_published and not self.initial.config.training.tokens
        return self.initial if is_untouched else None

    def _try_own_head(self, own: Adapter, is_named: bool, say: Callable[[str], None]) -> None:
        """It may be incomplete, or quantised in a way that selfspec cannot read."""
        try:
            own.head_set.load(self.parts, own.config.exits[0])
        except SelfSpecError as error:
            if is_named:
                raise SelfSpecError(f"{error} Name a whole one with --init BASE, or choose another --head.") from error
            say(f"{error} This run trains a new head of the default kind.")
            self.initial = None
            self.identity["own_head"] = None
        else:
            why = "" if is_named else " It has seen more text than a new head would. --head chooses another kind."
            say(f"Starting from the {own.config.kind.title} of {own.config.base.name}.{why}")

    def _check_initial(self, config: Any) -> None:
        """No tensor of a head depends on the vocabulary, to which a fine-tune may have added."""
        if self.initial and self.initial.config.base.fingerprint.architecture:
            check_architecture(self.initial.config.base, config, free=["vocab_size"])

    def _find_checkpoint(self) -> Progress | None:
        """A resumed run keeps the defaults that it began with."""
        job = self.job
        progress = None
        defaults = Recipe.model_fields.keys() - job.recipe.model_fields_set
        if self.accelerator.is_main_process:  # other nodes need not see its disk
            progress = find_progress(job.output, self.identity, job.overwrite, defaults)
        (progress,) = broadcast_object_list([progress])
        if progress:
            unstated = defaults - set(progress.chosen)
            kept = {name: progress.identity[name] for name in unstated & progress.identity.keys()}
            self.job = replace(job, recipe=job.recipe.model_copy(update=kept))
            self.identity = self.identity | kept
        return progress

    def _check_resumed_weights(self) -> None:
        if not self.resumed:
            return
        now = {"identity": self.identity, "fingerprint": self.fingerprint, "logits": sample_logits(self.parts)}
        try:
            check_weights(self.job.output, self.resumed, self.resumed.model_copy(update=now))
        except SelfSpecError:
            if not self.job.overwrite:
                raise
            self.resumed = None

    def _resume(self, fresh: Progress, say: Callable[[str], None]) -> Progress | None:
        """Returns the checkpoint's progress, with what this command has adjusted."""
        resumed = self.resumed
        if not resumed:
            return None
        adjusted = changes(resumed, self.identity)
        others = "".join(f", with other {key}" for key in adjusted)
        say(f"Resuming after {resumed.tokens:,} tokens{others}.")
        resized = {key: getattr(fresh.sizes, key) for key in adjusted if key in Sizes.model_fields}
        update = {name: getattr(fresh, name) for name in ("identity", "chosen", "fingerprint", "logits")}
        return resumed.model_copy(update=update | {"sizes": resumed.sizes.model_copy(update=resized)})

    def prepare(self, report: Callable[[Update], None], say: Callable[[str], None]) -> Trainer:
        job = self.job
        recipe = self.job.recipe
        parts = self.parts
        context = parts.position_limit or getattr(parts.config, "max_position_embeddings", None) or 2048
        ends = named_ends(parts.model, self.tokenizer, job.model, **job.loader)
        template = ChatTemplate.of(parts.model, self.tokenizer, ends)
        writer = TextPlanner(template, recipe, job.source, job.keep_answers, context, job.system)
        # An accelerator's memory bounds the teacher's rows, and most texts are far shorter than the limit.
        usual = None if self.backend.traits.pays_per_token else writer.usual_longest()
        longest = usual or (writer.longest if job.source else writer.usual_longest())
        own_taps = [tap for spec in self.specs for tap in self.kind.taps(spec)]
        teacher = Teacher(
            self._teaching_backend(), own_taps, set(template.ends), writer.longest, usual, template.spells_end
        )
        opening = self._open(teacher, writer)
        self.specs = opening.specs
        teacher.backend = self._teaching_backend()  # the head's form is settled only now
        teacher.taps = taps_with(own_taps, self.specs[0].borrowed)
        students = []
        taps = list[int]()
        for spec in self.specs:
            torch.manual_seed(recipe.seed + spec.layer)
            initial = self.initial.heads[spec.layer] if self.initial else None
            students.append(Student(self.kind(parts, spec, len(taps)), initial))
            taps += self.kind.taps(spec)
        regimen = students[0].head.regimen
        if not job.source:
            teacher.most_prefilled = OWN_PROMPTS
        counts = self.initial.token_counts.long() if self.initial else torch.zeros(0, dtype=torch.long)
        lm_head = students[0].head.whole_lm_head()
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or self.accelerator.num_processes)  # on this machine
        fresh = Progress(
            identity=self.identity,
            chosen=sorted(recipe.model_fields_set),
            sizes=fit_sizes(parts, recipe, len(teacher.taps), longest, neighbours, regimen, teacher.most_prefilled),
            scripts=opening.plans_taken,
            teacher_share=regimen.teacher_share,
            exits=self.specs,
            origin=self.origin,
            fingerprint=self.fingerprint,
            logits=sample_logits(parts),
        )
        (progress,) = broadcast_object_list([self._resume(fresh, say) or fresh])
        trainer = Trainer(
            self.accelerator,
            recipe,
            teacher,
            writer,
            students,
            lm_head,
            F.pad(counts, (0, parts.vocabulary_size - len(counts))).clone(),
            self.vocabulary,
            progress,
            report,
        )
        trainer.written = opening.samples
        if progress.buffers:
            trainer.restore(read_checkpoint(job.output)[1] if self.accelerator.is_main_process else None)
        settings = {name: str(value) for name, value in recipe.model_dump().items()}
        self.accelerator.init_trackers("selfspec", settings)
        return trainer

    def _teaching_backend(self) -> Backend:
        """The 4-bit copy writes faster, and on a CPU it is mostly what a head drafts for.

        Its rounding is noise to a head that is good already, or that will learn from very much text.
        """
        wanted = self.job.recipe.low_bit_teacher
        if wanted is None:
            wanted = not (self.initial or self.specs[0].has_layer)
        return (self.backend.low_bit if wanted else None) or self.backend

    def _open(self, teacher: Teacher, writer: TextPlanner) -> Opening:
        """A head from an earlier run keeps its form, unless the recipe asks for it to begin borrowing."""
        recipe = self.job.recipe
        if self.resumed or not self.kind.can_borrow or (self.initial and not recipe.borrowed):
            return Opening(self.specs, [0] * self.accelerator.num_processes)
        deadline = time.monotonic() + SURVEY_SHARE * 60 * (recipe.minutes or float("inf"))
        return survey(self.accelerator, recipe, teacher, writer, self.specs, deadline)

    def learn(self, trainer: Trainer) -> None:
        def checkpoint() -> None:
            if self.accelerator.is_main_process:
                save_checkpoint(self.job.output, trainer.progress, *trainer.snapshot())

        self.start = self.job.started - trainer.progress.seconds
        budget = self.job.recipe.minutes and 60 * self.job.recipe.minutes
        # The closing measurement is never left out, so a very short run goes over its budget.
        trainer.run(self.start, budget and max(budget - time_to_finish(self.backend), 0.7 * budget), checkpoint)

    def finish(self, trainer: Trainer) -> Outcome:
        job = self.job
        progress = trainer.progress
        revision = self.job.loader.get("revision")
        before = self.initial.config.training if self.initial else Training()

        def save(adapter: Adapter) -> Adapter:
            training = Training(
                tokens=before.tokens + progress.tokens,
                minutes=round(before.minutes + (time.monotonic() - self.start) / 60, 1),
                hardware=describe(self.parts.device),
                recipe=job.recipe.model_dump(exclude_none=True) | progress.sizes.model_dump(),
            )
            adapter = replace(adapter, config=adapter.config.model_copy(update={"training": training}))
            save_adapter(adapter, job.output)
            return adapter

        base = Base(
            name=recorded_name(job.model),
            revision=revision,
            commit=self.commit,
            license=self.license,
            is_fine_tune=self.is_fine_tune,
            fine_tune=self.fine_tune,
            origin=self.origin,
            fingerprint=self.fingerprint,
        )
        config = AdapterConfig(
            base=base, exits=self.specs, default_exit=self.specs[0].layer, vocabulary=self.vocabulary
        )
        heads = {student.spec.layer: student.head.stored_tensors() for student in trainer.students}
        adapter = Adapter(config, heads, trainer.token_counts.clamp(max=2**31 - 1).int())
        outcome = finish(trainer, self.backend, adapter, save, pick(job.loader, SHARED_ARGUMENTS), self._published)
        remove_checkpoint(job.output)
        agreements = {f"agreement/exit_{spec.layer}": spec.agreement or 0 for spec in outcome.adapter.config.exits}
        self.accelerator.log(agreements, step=progress.steps)
        return outcome
