"""The prompts of a benchmark, grouped into tasks."""

import itertools
import logging
from collections import defaultdict
from pathlib import Path

from selfspec.data import Prompt, PromptSource, open_prompts
from selfspec.errors import SelfSpecError

logger = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
SPEC_BENCH_TASKS = {"translation", "summarization", "qa", "math_reasoning", "rag"}  # the rest is its chat task
MOST_READ = 10_000  # rows; a Hub data set may never end
PER_TASK, WITHOUT_TASKS = 2, 8


def open_source(name: str | None, split: str | None, config: str | None, column: str | None) -> PromptSource:
    if name is None and (split or config or column):
        raise SelfSpecError("--split, --data-config and --column need --prompts.")
    return open_prompts(name or str(BUILT_IN), split=split, config=config, column=column)


def sample_tasks(source: PromptSource, per_task: int | None) -> dict[str, list[Prompt]]:
    """A fixed sample of each task, spread evenly over its rows."""
    prompts = list(itertools.islice(source, MOST_READ))
    if len(prompts) == MOST_READ != source.count:
        logger.warning("The prompts are chosen from the first %s.", f"{MOST_READ:,}")
    is_spec_bench = {prompt.category for prompt in prompts} > SPEC_BENCH_TASKS
    tasks = defaultdict(list)
    for prompt in prompts:
        is_chat = is_spec_bench and prompt.category not in SPEC_BENCH_TASKS
        tasks["chat" if is_chat else prompt.category or "all"].append(prompt)
    wanted = per_task or (PER_TASK if len(tasks) > 1 else WITHOUT_TASKS)
    counts = {task: min(wanted, len(rows)) for task, rows in tasks.items()}
    return {task: [rows[n * len(rows) // counts[task]] for n in range(counts[task])] for task, rows in tasks.items()}
