"""In the training loop the teacher fills a buffer, the heads learn from it, and the run is checkpointed."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from selfspec.backends.cpu.training import fast_matmuls
from selfspec.errors import SelfSpecError
from selfspec.heads.learning.batches import Batch, Sample, collate, group
from selfspec.heads.learning.lending import with_attention
from selfspec.heads.learning.loss import distillation_loss
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.learning.student import Student
from selfspec.heads.vocabulary import commonest
from selfspec.training.checkpoint import START_AGAIN, Progress
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import TextPlan, TextPlanner

WARM_UP = 4  # steps
FEWEST_STEPS = 8  # in an epoch; a small buffer gets shorter ones
SHORT_STEP = 1024  # tokens
LONGEST_BATCH = 1400  # tokens, on a CPU
GUIDED_SHARE = 0.8  # of the run: by then the lesson in copying has faded, and the head may use it as it likes
NO_MEMORY = (
    "The device ran out of memory. Lower step_tokens, prompt_tokens or borrowed in a recipe, or pass --quantize 4bit."
)
TOKENS_PER_ROW = 256  # a buffer too small for this would hold little but the starts of texts


@dataclass(frozen=True)
class Update:
    """This is what a progress bar shows."""

    done: float  # from 0 to 1
    tokens: int
    loss: float | None


class Trainer:
    """Everything random follows from the seed and the buffer's number, so a resumed run repeats an unbroken one."""

    def __init__(
        self,
        accelerator: Accelerator,
        recipe: Recipe,
        teacher: Teacher,
        writer: TextPlanner,
        students: list[Student],
        lm_head: Tensor,
        token_counts: Tensor,
        vocabulary: int,
        progress: Progress,
        report: Callable[[Update], None],
    ) -> None:
        self.accelerator = accelerator
        self.recipe = recipe
        self.teacher = teacher
        self.writer = writer
        self.students = students
        self.lm_head = lm_head
        self.token_counts = token_counts
        self.vocabulary = vocabulary
        self.progress = progress
        self.report = report
        self.rank = accelerator.process_index
        self.ranks = accelerator.num_processes
        self.loss: float | None = None
        self.written: list[Sample] = []  # before the run began; the first buffer takes them over
        self._plans = self._open_plans()
        self._start = 0.0
        self._end = 0.0

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the live tensors that each buffer changes, and those that the first one sets for good."""

        def of_heads(part: Callable[[Student], dict[str, Tensor]]) -> dict[str, Tensor]:
            return {f"{s.spec.layer}/{name}": tensor for s in self.students for name, tensor in part(s).items()}

        changing = of_heads(Student.snapshot) | {"token_counts": self.token_counts}
        return changing, of_heads(lambda student: student.head.checkpoint_constants())

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor] | None) -> None:
        """One process has read the tensors. The others pass None, and get them from it one at a time."""
        changing, constant = self.snapshot()
        for name, live in (changing | constant).items():
            if tensors is None:
                live.zero_()
            elif name in tensors and tensors[name].shape == live.shape:
                live.copy_(tensors[name])
            else:
                raise SelfSpecError(f"The checkpoint's tensor {name} is missing or misshapen: {START_AGAIN}.")
            live.copy_(self._sum(live))

    def notes(self) -> list[str]:
        notes = list(self.writer.notes())
        if self.teacher.overflows:
            notes.append(f"{self.teacher.overflows:,} texts were dropped, since the model overflowed on them.")
        return notes

    def common_tokens(self, size: int) -> Tensor:
        """Returns a mask over the vocabulary."""
        marks = torch.zeros_like(self.token_counts, dtype=torch.bool)
        return marks.index_fill_(0, commonest(self.token_counts, size), True).to(self.lm_head.device)

    def write(self, plans: Iterator[TextPlan], tokens: int, rows: int, *more: Any) -> list[Sample]:
        """Returns the teacher's texts as the heads learn from them. It takes the arguments of `Teacher.write`."""
        samples = self.teacher.write(plans, tokens, rows, *more)
        head = self.students[-1].head
        if not head.spec.borrowed:
            return samples
        own_taps = head.place + len(head.taps(head.spec))
        return list(with_attention(head.parts, head.spec.borrowed, samples, self.teacher.taps, own_taps))

    def run(self, start: float, seconds: float | None, checkpoint: Callable[[], None]) -> None:
        """`start` is when the run would have begun had it never been interrupted, on the monotonic clock."""
        progress = self.progress
        self._start = start
        self._end = start + (seconds or float("inf"))
        while not self._is_finished():
            began = time.monotonic()
            before = self._mean_clock_share() if progress.buffers else 0.0
            samples = self._fill_buffer()
            written = time.monotonic()
            tokens = int(self._total(sum(len(sample.learned) for sample in samples)))
            with learning_in_memory():
                self._learn(samples, tokens, self._stretch(before, tokens, written - began))
            del samples  # or two buffers would be held while the next one fills
            ended = time.monotonic()
            progress.buffers += 1
            progress.tokens += tokens
            progress.seconds = ended - start
            progress.teacher_share = (written - began) / (ended - began)
            checkpoint()

    def _is_finished(self) -> bool:
        if self.recipe.tokens:
            return self.progress.tokens >= self.recipe.tokens
        return self.progress.buffers > 0 and self._mean_clock_share() > 0.97

    def _stretch(self, clock: float, tokens: int, writing: float) -> tuple[float, float]:
        """Returns the shares of the run at which a buffer begins and ends. Its steps spread evenly between them."""
        progress = self.progress
        if self.recipe.tokens:
            return progress.tokens / self.recipe.tokens, (progress.tokens + tokens) / self.recipe.tokens
        learning = self._total(writing) / self.ranks * (1 / progress.teacher_share - 1)
        return clock, min(1.0, self._mean_clock_share() + learning / (self._end - self._start))

    def _open_plans(self) -> Iterator[TextPlan]:
        return self.writer.training(self.rank, self.ranks, self.progress.scripts[self.rank])

    def _fill_buffer(self) -> list[Sample]:
        progress = self.progress
        sizes = self.progress.sizes
        now = time.monotonic()
        wanted = sizes.buffer_tokens * self.ranks
        if self.recipe.tokens:
            left = self.recipe.tokens - progress.tokens
            buffers = math.ceil(left / wanted)
            wanted = math.ceil(left / buffers)  # buffers of equal size, so that the last is no scrap
        ready, self.written = self.written, []
        head_start = sum(len(sample.learned) for sample in ready)
        quota = (wanted + self.rank) // self.ranks - head_start
        deadline = now + (self._end - now) * progress.teacher_share
        count = 0

        def on_tokens(tokens: int) -> None:
            nonlocal count
            count += tokens * self.ranks
            self._report(progress.teacher_share * count / wanted, wanted, count)

        while True:
            rows = self.rows_for(quota, deadline - now)
            generator = torch.Generator().manual_seed(self._random("text").getrandbits(62))
            self.teacher.plans_taken = 0
            count = head_start * self.ranks
            try:
                samples = ready + self.write(self._plans, quota, rows, generator, deadline, on_tokens)
                break
            except torch.OutOfMemoryError:
                sizes.teacher_rows = fewer_rows(rows)
                self._plans = self._open_plans()
        taken = torch.zeros(self.ranks).index_fill_(0, torch.tensor(self.rank), self.teacher.plans_taken)
        progress.scripts = [old + int(new) for old, new in zip(progress.scripts, self._sum(taken), strict=True)]
        return samples

    def rows_for(self, quota: int, seconds: float) -> int:
        """Returns how many texts the teacher should write at once."""
        return max(1, min(self.progress.sizes.teacher_rows, self._expected_tokens(quota, seconds) // TOKENS_PER_ROW))

    def _expected_tokens(self, quota: int, seconds: float) -> int:
        """A deadline may come before the quota. Before the teacher has been timed, a CPU's pace is a guess."""
        if self.recipe.tokens:
            return quota
        if self.progress.buffers:
            pace = self.progress.tokens / self.ranks / (self.progress.seconds * self.progress.teacher_share)
        elif self.lm_head.is_cpu:
            weights = 12 * self.teacher.backend.parts.depth * self.lm_head.shape[1] ** 2
            pace = 4e10 / weights
        else:
            pace = 1e4
        return int(min(quota, pace * seconds))

    def _learn(self, samples: list[Sample], tokens: int, stretch: tuple[float, float]) -> None:
        recipe = self.recipe
        progress = self.progress
        rng = self._random("order")
        seen = torch.cat([torch.zeros(0, dtype=torch.long), *(s.top_tokens[:, :2].flatten() for s in samples)])
        self.token_counts += self._sum(torch.bincount(seen, minlength=len(self.token_counts)))
        if progress.buffers == 0:
            for student in self.students:
                with fast_matmuls(self.lm_head.device):
                    student.begin(samples, self._sum)
        common = self.common_tokens(math.ceil(self.vocabulary * self.students[0].head.regimen.vocabulary_share))
        size = recipe.step_tokens or min(progress.sizes.step_tokens, max(SHORT_STEP, tokens // FEWEST_STEPS))
        # A batch holds texts of like length, and so of like kind. A long step takes several, to be a fair sample.
        pieces = math.ceil(size / LONGEST_BATCH) if self.lm_head.is_cpu else 1
        groups = [part for _ in range(recipe.epochs) for part in group(samples, size // pieces, rng)]
        steps = round(self._total(len(groups)) / self.ranks / pieces) or 1  # every process must take as many
        first, last = stretch
        began = self._mean_clock_share()
        for step in range(steps):
            parts = [groups[(step * pieces + piece) % len(groups)] for piece in range(pieces)] if groups else []
            batches = [self._batch(part, rng) for part in parts]
            # If time runs out before the steps do, the learning rate falls by the clock.
            hurry = (self._mean_clock_share() - began) / (1 - began) if began < 1 else 1
            if hurry >= 1:
                break
            done = first + (last - first) * max(step / steps, hurry)
            progress.steps += 1
            with fast_matmuls(self.lm_head.device):
                self._step(batches, common, done)
            self._report(progress.teacher_share + (1 - progress.teacher_share) * (step + 1) / steps, tokens, tokens)

    def _batch(self, samples: list[Sample], rng: random.Random) -> Batch:
        histories = [rng.random() >= self.recipe.prefix_only_share for _ in samples]
        return collate(samples, self.lm_head.device, histories).stretched(self.writer.longest, rng)

    def _step(self, batches: list[Batch], common: Tensor, done: float) -> None:
        """A process whose share of a tiny budget was empty has no batch, and adds zeros."""
        rate = self.recipe.learning_rate * min(1, self.progress.steps / WARM_UP) * (1 - done)
        guidance = max(0.0, 1 - done / GUIDED_SHARE)
        metrics = {"learning_rate": rate, "tokens": self.progress.tokens}
        # The softmax runs over common tokens and the step's own, much as in drafting.
        offered = common.clone()
        for batch in batches:
            offered[torch.cat([batch.tokens, batch.top_tokens[:, 0]])] = True
        offered = self.students[0].can_draft(offered)
        lm_rows = self.lm_head[offered]
        row_of = torch.where(offered, offered.cumsum(0) - 1, -1)
        for student in self.students:
            weights = list(student.weights.values())
            flat = weights[0].new_zeros(1 + sum(weight.numel() for weight in weights))  # the loss, and its gradients
            for batch in batches:
                loss = distillation_loss(student, batch, lm_rows, row_of, self.recipe, guidance) / len(batches)
                found = (loss.detach(), *torch.autograd.grad(loss, weights))
                for total, part in zip(flat.split([part.numel() for part in found]), found, strict=True):
                    total += part.flatten()
            flat = self._sum(flat).div_(self.ranks)
            if not flat.isfinite().all():
                raise SelfSpecError(
                    f"The loss is not finite at step {self.progress.steps}, so the run stops. The last checkpoint, if "
                    "any, is untouched. Lower learning_rate in a recipe, or try --dtype float32."
                )
            gradients = flat[1:].split([weight.numel() for weight in weights])
            student.step([part.view_as(weight) for part, weight in zip(gradients, weights, strict=True)], rate)
            self.loss = float(flat[0])
            metrics[f"loss/exit_{student.spec.layer}"] = self.loss
        self.accelerator.log(metrics, step=self.progress.steps)

    def _report(self, share: float, buffer_tokens: int, written: int) -> None:
        budget = self.recipe.tokens
        tokens = self.progress.tokens
        done = (tokens + share * buffer_tokens) / budget if budget else self._clock_share()
        self.report(Update(min(done, 1.0), tokens + written, self.loss))

    def _clock_share(self) -> float:
        return (time.monotonic() - self._start) / (self._end - self._start)

    def _mean_clock_share(self) -> float:
        return self._total(self._clock_share()) / self.ranks

    def _random(self, purpose: str) -> random.Random:
        return random.Random(repr((self.recipe.seed, purpose, self.progress.buffers, self.rank)))

    def _sum(self, tensor: Tensor) -> Tensor:
        """Sums over all processes."""
        if self.ranks == 1:
            return tensor
        return self.accelerator.reduce(tensor.to(self.accelerator.device), "sum").to(tensor.device)

    def _total(self, number: float) -> float:
        return float(self._sum(torch.tensor(number, dtype=torch.float32)))


def fewer_rows(rows: int) -> int:
    """Returns how many texts the teacher tries next, when memory has run out."""
    if rows == 1:
        raise SelfSpecError(NO_MEMORY) from None
    return rows // 2


@contextmanager
def learning_in_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SelfSpecError(NO_MEMORY) from None
