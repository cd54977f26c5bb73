"""The prompts of a benchmark are grouped into tasks, and encoded as the tokens that every variant is given."""

import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

from selfspec.chat.rendering import Refused
from selfspec.chat.templates import ChatTemplate
from selfspec.data import Prompt, PromptSource, open_prompts
from selfspec.errors import SelfSpecError
from selfspec.model import SelfSpecModel

logger = logging.getLogger(__name__)


BUILT_IN = Path(__file__).with_name("prompts.jsonl")
SPEC_BENCH_TASKS = {"translation", "summarization", "qa", "math_reasoning", "rag"}  # the rest is its chat task
MOST_READ = 10_000  # rows; a Hub data set may never end
PER_TASK = 2
WITHOUT_TASKS = 8


def open_source(name: str | None, split: str | None, config: str | None, column: str | None) -> PromptSource:
    if name is None and (split or config or column):
        raise SelfSpecError("--split, --data-config and --column need --prompts.")
    return open_prompts(name or str(BUILT_IN), split=split, config=config, column=column)


def sample_tasks(source: PromptSource, per_task: int | None) -> dict[str, list[Prompt]]:
    """Takes a fixed sample of each task, spread evenly over its rows."""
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


@dataclass(frozen=True)
class Case:
    task: str
    ids: torch.Tensor  # [1, length]


def encode_cases(tasks: dict[str, list[Prompt]], model: SelfSpecModel, new_tokens: int) -> list[Case]:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    template = ChatTemplate.of(model, model.tokenizer, ())
    encoded = []
    refusals = []
    for task, prompt in ((name, prompt) for name in tasks for prompt in tasks[name]):
        try:
            tokens = template.encode(template.render(prompt.messages, prompt.tools))
        except Refused as refusal:
            refusals.append(refusal)
        else:
            encoded.append((task, tokens))
    if not encoded:
        raise refusals[0]
    if refusals:
        logger.warning("Skipping %d prompts. %s", len(refusals), refusals[0])
    fitting = [(task, tokens) for task, tokens in encoded if not context or len(tokens) + new_tokens <= context]
    limit = f"with {new_tokens} new tokens in the model's context of {context}"
    if not fitting:
        raise SelfSpecError(f"No prompt fits {limit}. Use shorter prompts, or lower --max-new-tokens.")
    if len(fitting) < len(encoded):
        logger.warning("Skipping %d prompts that do not fit %s.", len(encoded) - len(fitting), limit)
    return [Case(task, torch.tensor([tokens], device=model.device)) for task, tokens in fitting]
