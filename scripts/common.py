"""What the measuring scripts share."""

import argparse
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from selfspec import SelfSpecModel
from selfspec.adapter.config import Exit
from selfspec.benchmarking.cases import Case, encode_cases
from selfspec.benchmarking.tasks import open_source, sample_tasks
from selfspec.cli.options import DEFAULT_MODEL
from selfspec.engine.protocols import Backend
from selfspec.models.weights import head_like, read_weight
from selfspec.system.machine import synchronize
from selfspec.training.batches import collate, group
from selfspec.training.exit_student import ExitStudent
from selfspec.training.recipe import Recipe
from selfspec.training.teacher import Sample, Teacher
from selfspec.training.text_plans import TextPlan

# No token occurs twice, and each is drawn nearly blind. Only the low-bit draft, which reads the noise, can guess them.
UNDRAFTABLE = {"do_sample": True, "temperature": 20.0, "top_k": 0, "no_repeat_ngram_size": 1}


def parser(description: str | None, per_task: int = 2) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--model", default=DEFAULT_MODEL)
    options.add_argument("--prompts", help="by default the built-in ones")
    options.add_argument("--per-task", type=int, default=per_task)
    options.add_argument("--tasks", nargs="*", help="by default all")
    options.add_argument("--max-new-tokens", type=int, default=128)
    return options


def generate_settings(options: argparse.Namespace) -> dict[str, object]:
    """For a script that takes --temperature and --undraftable."""
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}
    return (UNDRAFTABLE if options.undraftable else sampling) | {"max_new_tokens": options.max_new_tokens}


def load_cases(model: SelfSpecModel, options: argparse.Namespace) -> list[Case]:
    tasks = sample_tasks(open_source(options.prompts, None, None, None), options.per_task)
    return encode_cases({task: tasks[task] for task in options.tasks or tasks}, model, options.max_new_tokens)


def print_markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(map(str, row)), "|")
    for row in rows:
        print(
            "|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True
        )
    print()


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The best of `repeats`."""
    times = []
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


@dataclass
class TrainingParts:
    """The teacher and one head, to be timed apart."""

    backend: Backend
    exit: Exit
    vocabulary: int

    def __post_init__(self) -> None:
        self.student = ExitStudent(self.backend.parts, self.exit, 1, None)
        self.lm_rows = read_weight(self.backend.parts.lm_head, head_like(self.backend.parts))[: self.vocabulary]
        self.samples: list[Sample] = []

    def write(self, plans: Iterator[TextPlan], tokens: int, rows: int, stop_tokens: set[int]) -> None:
        teacher = Teacher(self.backend, [self.exit.layer], stop_tokens, longest=2048)
        self.samples = teacher.write(plans, tokens, rows, torch.Generator().manual_seed(0))
        self.groups = group(self.samples, 1024 if self.lm_rows.is_cpu else 2048, random.Random(0))

    def begin(self) -> None:
        self.student.begin(self.samples, lambda total: total)

    def learn_one_epoch(self) -> None:
        row_of = torch.arange(self.backend.parts.vocabulary_size, device=self.lm_rows.device) % self.vocabulary
        for part in self.groups:
            batch = collate(part, self.lm_rows.device)
            loss = self.student.loss(batch, self.lm_rows, row_of, Recipe(), guidance=1)
            self.student.step(list(torch.autograd.grad(loss, list(self.student.weights.values()))), 1e-3)
