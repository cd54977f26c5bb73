"""Turns a task into a sequence for the scheduler, or answers it whole if it cannot be cut into rounds."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from selfspec.decoding.request import Request
from selfspec.drafting.ngram import LEAD, EarlierAnswers
from selfspec.errors import PromptTooLongError, SelfSpecError
from selfspec.hf.parts import ModelParts
from selfspec.runtime.call import GenerateCall, Obstacle
from selfspec.runtime.methods import choose
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.sequence import Sequence
from selfspec.runtime.task import Task


def start_task(runtime: Runtime, task: Task) -> Sequence | None:
    """Lets transformers check the task's arguments. Returns its sequence, or None if it is answered already."""
    arguments = _arguments(task, runtime.backend.parts)
    choice = choose(arguments.pop("speculation", "auto"))
    prepared = GenerateCall(runtime, returns_cache=False).prepare(choice, arguments)
    if isinstance(prepared, Request) and not choice.is_sampled:
        request = replace(prepared, on_token=task.add, generator=_generator(task, prepared))
        sequence = Sequence(runtime, choice, request, task.scope, _prediction(task, runtime.backend.parts))
        task.stats = sequence.text.stats
        return sequence

    # The classic methods and transformers' own loop draw from torch's own generator, so all other tasks wait.
    if task.logprobs is not None:
        cause = prepared.cause if isinstance(prepared, Obstacle) else f"speculation={choice.name!r}"
        raise SelfSpecError(f"There are no logprobs with {cause}. Leave them out.")
    if task.room != 0:
        _seed(torch, task.seed)
        relay = Relay(task)
        call = GenerateCall(runtime, scope=task.scope, has_enough=lambda: relay.has_enough)
        call.generate(choice, **arguments, streamer=relay)
    return None


def _arguments(task: Task, parts: ModelParts) -> dict[str, Any]:
    context = getattr(parts.config, "max_position_embeddings", None)
    if context and len(task.ids) > context and not parts.rope_threshold:  # such a rope stretches
        raise PromptTooLongError(
            f"The prompt is too long: it has {len(task.ids)} tokens, and the context holds {context}. Shorten it."
        )
    ids = torch.tensor([task.ids], dtype=torch.long, device=parts.device)
    arguments = task.arguments | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if task.room == 0:  # which transformers refuses
        arguments |= {"max_new_tokens": 1, "min_new_tokens": None}
    if task.logprobs is not None:
        arguments |= {"return_dict_in_generate": True, "output_logits": True}
    return arguments


def _generator(task: Task, request: Request) -> torch.Generator | None:
    """Returns one that draws what torch's own would draw from the task's seed."""
    if not request.config.do_sample:
        return None
    generator = torch.Generator(request.input_ids.device)
    _seed(generator, task.seed)
    return generator


def _seed(generator: Any, seed: int | None) -> None:
    """`generator` is one of torch's, or the module itself."""
    if seed is None:
        generator.seed()
    else:
        generator.manual_seed(seed)


def _prediction(task: Task, parts: ModelParts) -> EarlierAnswers | None:
    if not task.prediction:
        return None
    known = range(parts.vocabulary_size)  # the model cannot write any other
    answers = EarlierAnswers(LEAD + len(task.prediction))
    answers.store(task.ids, [token for token in task.prediction if token in known])
    return answers


class Relay:
    """This streamer passes the tokens of a whole call to its task."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._has_prompt = False
        self.has_enough = False

    def put(self, tokens: Tensor) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            return
        for token in tokens.flatten().tolist():
            if not self.has_enough:
                self.has_enough = self.task.add(token)

    def end(self) -> None:
        """The scheduler ends the task."""
