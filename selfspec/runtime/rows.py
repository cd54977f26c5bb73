"""A task inside the scheduler, from its admission to its end."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from selfspec.backends.cpu.kernel.library import matmuls_in_order
from selfspec.decoding.cache import FINAL
from selfspec.decoding.decoder import Acceptor
from selfspec.decoding.request import Request
from selfspec.decoding.text import NEVER, Text
from selfspec.drafting.ngram import LEAD, Answers
from selfspec.errors import SelfSpecError
from selfspec.runtime.call import GenerateCall, Obstacle
from selfspec.runtime.loop import Run
from selfspec.runtime.methods import choose
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.task import Task, score

SCORED = 64  # tokens of a prompt whose logits are held at once


class Row:
    """It is its own text's streamer. While it is paused it holds the text, but no cache."""

    def __init__(self, runtime: Runtime, task: Task) -> None:
        self.runtime = runtime
        self.task = task
        self.text: Text | None = None  # None for a task that cannot be cut into rounds
        self.is_decoding = self._has_begun = False
        self._run: Run | None = None
        self._acceptor: Acceptor | None = None  # which outlasts a pause

    def prepare(self) -> None:
        """Lets transformers check the task's arguments."""
        task = self.task
        parts = self.runtime.backend.parts
        context = getattr(parts.config, "max_position_embeddings", None)
        if context and len(task.ids) > context and not parts.rope_threshold:  # such a rope stretches
            raise SelfSpecError(
                f"The prompt is too long: it has {len(task.ids)} tokens, and the context holds {context}. Shorten it."
            )
        ids = torch.tensor([task.ids], dtype=torch.long, device=parts.device)
        self._arguments: dict[str, Any] = task.arguments | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        self._choice = choose(self._arguments.pop("speculation", "auto"))
        self._wants_tokens = task.arguments.get("max_new_tokens") != 0
        if not self._wants_tokens:  # which transformers refuses
            self._arguments |= {"max_new_tokens": 1, "min_new_tokens": None}
        if task.logprobs is not None:
            self._arguments |= {"return_dict_in_generate": True, "output_logits": True}
        if self._choice.is_sampled:  # those methods draw from torch's own generator
            request: Request | Obstacle = Obstacle(f"speculation={self._choice.name!r}")
        else:
            request = GenerateCall(self.runtime, returns_cache=False).prepare(self._choice, self._arguments)
        if isinstance(request, Request):
            generator = self._generator(parts.device) if request.config.do_sample else None
            request = replace(request, streamer=self, generator=generator)
            self.text = Text(request, parts.device, pause=parts.rope_threshold)
            task.stats = self.text.stats
        elif task.logprobs is not None:
            raise SelfSpecError(f"There are no logprobs with {request.cause}. Leave them out.")

    def open(self) -> None:
        """Takes a cache. After a pause the answer so far is prefilled like a prompt."""
        assert self.text is not None
        task = self.task
        drafts = None
        if self._acceptor:  # another variant may have been prepared during the pause
            self.runtime.follow_model()
        if task.prediction:
            known = range(self.runtime.backend.parts.vocabulary_size)  # the model cannot write any other
            drafts = Answers(LEAD + len(task.prediction))
            drafts.store(task.ids, [token for token in task.prediction if token in known])
        with self._in_scope():
            self._run = Run(self.runtime, self._choice, self.text, drafts)
        task.scope = self.run.scopes[0]  # under which it finds its own text after a pause
        self.run.decoder.acceptor = self._acceptor = self._acceptor or self.run.decoder.acceptor
        self.is_decoding = self._has_begun = False
        self.run.load()

    def close(self) -> None:
        """Gives up its cache, if it has one."""
        if run := self._run:
            self._run = None
            run.close()

    @property
    def run(self) -> Run:
        assert self._run is not None
        return self._run

    @property
    def length(self) -> int:
        return len(self.task.ids) + len(self.task.tokens)

    @property
    def room(self) -> int:
        """The most tokens that may still come."""
        most = self.task.arguments.get("max_new_tokens")
        return NEVER if most is None else most - len(self.task.tokens)

    @property
    def can_pause(self) -> bool:
        """Not if its answer so far would get other states when it is prefilled."""
        return not (self.task.tokens and self.run.backend.parts.limits_prompt_steps)

    @property
    def is_done(self) -> bool:
        return not self.run.text.is_active(0)

    def prefill(self, most: int) -> None:
        """One piece of the work before the first token."""
        run = self.run
        task = self.task
        with matmuls_in_order():  # so that a token gets the same bits in any piece, and in a round
            if not self._has_begun:  # another row may meanwhile have prefilled the same
                run.load()
                self._has_begun = True
            if run.left:
                run.prefill(most)
            if run.left:
                return
            if task.echo and len(task.prompt_logprobs) < len(task.ids) - 1:
                self._score_prompt()
                return
        self.is_decoding = True
        if self._wants_tokens:
            run.emit_first()
        else:
            run.text.finished[0] = True

    def begin_round(self, sharing: int) -> None:
        """`sharing` rows will be verified in its pass."""
        self.run.backend.parts.check_position(self.length - 1)
        self.run.decoder.drafter.sharing = sharing

    def finish(self) -> None:
        if self._wants_tokens:
            self.run.finish()

    def put(self, tokens: Tensor) -> None:
        task = self.task
        text = self.run.text
        token = int(tokens)
        if task.logprobs is not None:
            task.token_logprobs += score(text.take_logits(), [token], task.logprobs)
        if task.ended is not None or task.add(token):
            text.finished[0] = True

    def generate_whole(self) -> None:
        """In one call of `generate`, for which all the others wait."""
        task = self.task
        if self._wants_tokens:
            torch.seed() if task.seed is None else torch.manual_seed(task.seed)
            with self._in_scope(), suppress(_Enough):
                GenerateCall(self.runtime).generate(self._choice, **self._arguments, streamer=_Streamer(task))

    def _in_scope(self) -> AbstractContextManager[None]:
        return self.task.scope.applied() if self.task.scope else nullcontext()

    def _generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device)
        generator.seed() if self.task.seed is None else generator.manual_seed(self.task.seed)
        return generator

    def _score_prompt(self) -> None:
        """From the last layer's states, which the cache holds for every token."""
        task = self.task
        backend = self.run.backend
        start = len(self.task.prompt_logprobs)
        tokens = task.ids[start + 1 : start + 1 + SCORED]
        with backend.autograd_off():
            states = self.run.cache.read_state(FINAL, torch.arange(start, start + len(tokens))[None])
            task.prompt_logprobs += score(backend.logits(states)[0], tokens, task.logprobs or 0)


class _Enough(Exception):
    """Ends `generate` from within its streamer."""


class _Streamer:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._has_prompt = False

    def put(self, tokens: Tensor) -> None:
        for token in tokens.flatten().tolist() if self._has_prompt else ():
            if self.task.ended is not None or self.task.add(token):
                raise _Enough
        self._has_prompt = True

    def end(self) -> None:
        """The scheduler ends the task, since this is called after a failure too."""
