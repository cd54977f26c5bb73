"""What the measuring scripts share: their options, their prompts and their tables."""

import argparse
from collections.abc import Callable, Iterable, Sequence

from selfspec.bench.prompts import Case, encode_cases, open_source, sample_tasks
from selfspec.cli.options import DEFAULT_MODEL
from selfspec.data import Prompt
from selfspec.model import SelfSpecModel


def parser(description: str | None, per_task: int = 2) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--model", default=DEFAULT_MODEL)
    options.add_argument("--prompts", help="by default the built-in ones")
    options.add_argument("--per-task", type=int, default=per_task)
    options.add_argument("--tasks", nargs="*", help="by default all")
    options.add_argument("--max-new-tokens", type=int, default=128)
    return options


def load_cases(
    model: SelfSpecModel, options: argparse.Namespace, change: Callable[[Prompt], Prompt] = lambda prompt: prompt
) -> list[Case]:
    tasks = sample_tasks(open_source(options.prompts, None, None, None), options.per_task)
    chosen = {task: list(map(change, tasks[task])) for task in options.tasks or tasks}
    return encode_cases(chosen, model, options.max_new_tokens)


def print_markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(map(str, row)), "|")
    for row in rows:
        print(
            "|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True
        )
    print()
