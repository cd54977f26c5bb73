"""Prompts as the tokens that every variant is given."""

import logging
from dataclasses import dataclass

import torch

from selfspec.chat import INCOMPLETE, Refused, encode_chat, render_chat, shows_all
from selfspec.data import Prompt
from selfspec.errors import SelfSpecError
from selfspec.model import SelfSpecModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    task: str
    ids: torch.Tensor  # [1, length]


def encode_cases(tasks: dict[str, list[Prompt]], model: SelfSpecModel, new_tokens: int) -> list[Case]:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    encoded, refusals, incomplete = [], [], 0
    for task, prompt in ((name, prompt) for name in tasks for prompt in tasks[name]):
        try:
            text = render_chat(model.tokenizer, prompt.messages, prompt.tools)
            tokens = encode_chat(model.tokenizer, prompt.messages, prompt.tools)
        except Refused as refusal:
            refusals.append(refusal)
        else:
            encoded.append((task, tokens))
            incomplete += not shows_all(text, prompt.messages, prompt.tools)
    if not encoded:
        raise refusals[0]
    if refusals:
        logger.warning("Skipping %d prompts. %s", len(refusals), refusals[0])
    if incomplete:
        logger.warning("%d %s.", incomplete, INCOMPLETE)
    fitting = [(task, tokens) for task, tokens in encoded if not context or len(tokens) + new_tokens <= context]
    limit = f"with {new_tokens} new tokens in the model's context of {context}"
    if not fitting:
        raise SelfSpecError(f"No prompt fits {limit}. Use shorter prompts, or lower --max-new-tokens.")
    if len(fitting) < len(encoded):
        logger.warning("Skipping %d prompts that do not fit %s.", len(encoded) - len(fitting), limit)
    return [Case(task, torch.tensor([tokens], device=model.device)) for task, tokens in fitting]
