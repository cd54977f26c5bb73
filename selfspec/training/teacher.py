"""The frozen model writes the training text, and its states are kept as it goes: it runs once per token."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from selfspec.decoding.backend import Backend, Precision
from selfspec.decoding.cache import KVCache
from selfspec.decoding.tree import CHUNK, PassLayout
from selfspec.errors import SelfSpecError
from selfspec.heads.learning.batches import Sample, unit
from selfspec.training.text_plans import Decode, Prefill, TextPlan

PRECISION = Precision.ROUNDED  # the states are kept in 16 bits anyway
TOP = 32  # tokens kept of each distribution
PREFILLED_PER_DECODED = 3  # a buffer closes early if it holds more prompt tokens than this for each learned one


@dataclass
class _Writing:
    """It follows the text that one row of the cache is writing."""

    steps: deque[Prefill | Decode]
    tokens: list[int] = field(default_factory=list)
    cached: int = 0  # how many of them are in the cache
    written: int = 0  # in the current step
    prompt_length: int = 1 << 30
    learned: list[int] = field(default_factory=list)
    tops: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class Teacher:
    def __init__(
        self,
        backend: Backend,
        taps: Sequence[int],
        stop_tokens: set[int],
        longest: int,
        slots: int | None = None,
        spells_end: Callable[[list[int]], bool] = lambda answer: False,
    ) -> None:
        """A row's cache starts with `slots`, and grows up to `longest` if a text needs it.

        `spells_end` tells whether an answer has ended its turn in words, where the model has no token for that.
        """
        self.spells_end = spells_end
        self.backend = backend
        self.stop_tokens = stop_tokens
        self.longest = longest
        self.slots = slots or 64
        self.taps = list(taps)
        self.device = backend.parts.device
        # A pass of its own would stream all the weights for a few tokens, so a short prefill goes a token a step.
        # On an accelerator a pass takes as long as a step, in which every row writes: there, None stands for the rows.
        self.longest_inline_prefill = 12 if backend.traits.pays_per_token else None
        self._rewinds = not backend.parts.is_hybrid  # a recurrent state can only go on, or start afresh
        self.most_prefilled: float = PREFILLED_PER_DECODED
        self.plans_taken = 0
        self.overflows = 0  # texts that were dropped, since their states were not finite

    @torch.no_grad()
    def write(
        self,
        plans: Iterator[TextPlan],
        tokens: int,
        rows: int,
        generator: torch.Generator,
        deadline: float = float("inf"),
        on_tokens: Callable[[int], None] = lambda count: None,
    ) -> list[Sample]:
        """Writes texts with `tokens` learned positions, or fewer at the deadline. Finished rows are refilled."""
        cache = self.backend.new_cache(rows, self.slots, self.taps, heads=False)
        live: dict[int, _Writing] = {}
        samples: list[Sample] = []
        learned = 0
        held = 0
        overflows = self.overflows
        while learned < tokens and held < (1 + self.most_prefilled) * tokens + self.longest * rows:
            before = learned
            for index in range(rows):
                cached: list[int] = []
                while learned < tokens:
                    if row := live.get(index):
                        learned += self._prefill(row, cache, index, cached, tokens - learned)
                        if row.steps:
                            break
                        live.pop(index)
                        written = self._samples(row, cache, index)
                        samples += written
                        cached = row.tokens[: row.cached] if written and self._rewinds else []
                        held += len(row.tokens)
                    plan = self._next_plan(plans)
                    if not plan:
                        break
                    live[index] = _Writing(deque(plan))
                    if row and time.monotonic() > deadline:  # kept answers are prefilled here, and never reach a step
                        tokens = learned or tokens
            if live and learned < tokens:
                learned += self._step(live, cache, generator, tokens - learned)
            on_tokens(learned - before)
            if not live or (learned and time.monotonic() > deadline):
                break
        samples += [sample for index, row in live.items() for sample in self._samples(row, cache, index)]
        tolerated = max(len(samples), 2) if samples else 0
        if self.overflows - overflows > tolerated:
            raise SelfSpecError("The model's own states are not finite. Try --dtype bfloat16 or --dtype float32.")
        return samples

    def _next_plan(self, plans: Iterator[TextPlan]) -> TextPlan:
        for plan in plans:
            self.plans_taken += 1
            if plan:
                return plan
        return []

    def _prefill(self, row: _Writing, cache: KVCache, index: int, cached: list[int], room: int) -> int:
        """Runs the row's next fixed tokens, and returns how many positions were learned."""
        start = row.cached
        answer = 0
        while row.steps and isinstance(row.steps[0], Prefill):
            step = row.steps[0]
            row.steps.popleft()
            if step.is_answer:
                row.prompt_length = len(row.tokens)
                answer = min(len(step.tokens), room)
            row.tokens += step.tokens[:answer] if step.is_answer else step.tokens
        end = len(row.tokens) - 1
        if end >= self.longest:
            raise SelfSpecError(
                f"The built-in prompts do not fit in {self.longest} tokens. Raise prompt_tokens, or pass --data."
            )
        # The row's last text left its opening, mostly a system prompt, in the cache.
        while start < min(end, len(cached)) and cached[start] == row.tokens[start]:
            start += 1
        row.cached = start
        longest_inline = len(cache.rows) if self.longest_inline_prefill is None else self.longest_inline_prefill
        if end - start > (0 if answer else longest_inline):
            row.cached = end
            cache.grow(end + 1)
            self.backend.prefill([row.tokens[:end]], [start], cache.row(index), precision=PRECISION)
        for first in range(end - answer, end, CHUNK):
            positions = range(first, min(first + CHUNK, end))
            finals = cache.states[0][0, index, 0, positions.start : positions.stop]
            logits, tokens = self._top(finals)
            row.learned += positions
            row.tops += zip(tokens, logits, strict=True)
        return answer

    def _step(self, live: dict[int, _Writing], cache: KVCache, generator: torch.Generator, room: int) -> int:
        """Runs each row's next token, and returns how many rows wrote a new one. An empty row runs a dummy."""
        rows = [live.get(index) for index in range(len(cache.rows))]
        inputs = [(row.tokens[row.cached], row.cached) if row else (0, 0) for row in rows]
        extent = max(position for _, position in inputs) + 1
        cache.grow(extent)
        tokens, positions = torch.tensor(inputs, device=self.device).split(1, dim=1)
        finals = self.backend.run(tokens, PassLayout.causal(positions, extent), cache, precision=PRECISION)
        logits, tokens = self._top(finals[:, 0])
        heat = [[row.steps[0].temperature if row and isinstance(row.steps[0], Decode) else 0.0] for row in rows]
        noise = -torch.empty_like(logits).exponential_(generator=generator).clamp_(min=1e-20).log()
        picks = tokens.gather(1, (logits + torch.tensor(heat) * noise).argmax(1, keepdim=True))[:, 0].tolist()
        written = 0
        for index, row in live.items():
            if row.cached < len(row.tokens) - 1:
                row.cached += 1
            elif written < room:
                written += 1
                row.learned.append(row.cached)
                row.tops.append((tokens[index], logits[index]))
                self._advance(row, picks[index])
        return written

    def _advance(self, row: _Writing, token: int) -> None:
        step = row.steps[0]
        assert isinstance(step, Decode)
        if step.is_answer:
            row.prompt_length = min(row.prompt_length, len(row.tokens))
        row.written += 1
        stopped = token in self.stop_tokens
        if step.is_answer or not stopped:  # inside a prompt, the script itself says what follows
            row.tokens.append(token)
            row.cached += 1
        elif not self._rewinds:
            row.cached = 0
        stopped = stopped or self.spells_end(row.tokens[row.prompt_length :])
        if stopped or row.written == step.limit:
            row.steps.popleft()
            row.written = 0

    def _top(self, finals: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.backend.logits(finals, precision=PRECISION)
        top = logits.topk(min(TOP, logits.shape[-1]))
        return top.values.cpu(), top.indices.cpu()

    def _samples(self, row: _Writing, cache: KVCache, index: int) -> list[Sample]:
        if not row.learned:
            return []
        length = row.learned[-1] + 1
        states = torch.stack([state[0, index, 0, :length] for state in cache.head_states]).float()
        tokens, logits = map(torch.stack, zip(*row.tops, strict=True))
        if not (states.isfinite().all() and logits.isfinite().all()):
            self.overflows += 1
            for tensor in cache.tensors:
                tensor[:, index] = 0  # no mask would hide this from the row's next text
            return []
        sample = Sample(
            tokens=torch.tensor(row.tokens[:length]),
            states=unit(states).half().cpu(),
            sizes=states.square().mean(-1).sqrt().cpu(),
            learned=torch.tensor(row.learned),
            top_tokens=tokens.int(),
            top_logits=logits,
            prompt_length=row.prompt_length,
        )
        return [sample]
