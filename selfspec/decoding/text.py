"""The text of one call, to which accepted tokens are committed one by one, and the randomness that samples them."""

import copy
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial

import torch
from torch import Tensor

from selfspec.decoding.request import Request
from selfspec.utils.compat import pad_token

NEVER = sys.maxsize  # a column that no text reaches


class Noise:
    """Draws the randomness of sampling ahead, so that the drafter can read it.

    `torch.multinomial` takes argmax(p / noise), with one exponential vector a token. Drawing the same vectors in the
    same order gives stock's sample from the same seed, whatever was drafted.
    """

    def __init__(
        self,
        rows: int,
        vocabulary: int,
        device: torch.device,
        model_device: torch.device,
        generator: torch.Generator | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.device = device
        self.model_device = model_device
        self.generator = generator
        self._get_state: Callable[[], Tensor] = torch.get_rng_state
        self._set_state: Callable[[Tensor], object] = torch.set_rng_state
        if generator:
            self._get_state = generator.get_state
            self._set_state = generator.set_state
        elif device.type != "cpu":
            backend = torch.get_device_module(device)
            self._get_state = partial(backend.get_rng_state, device)
            self._set_state = partial(backend.set_rng_state, device=device)
        self._ahead: list[deque[tuple[Tensor, Tensor]]] = [deque() for _ in range(rows)]
        self.skipped = 0  # vectors that `peek` looks past; a drafter's copy counts its guesses here

    def peek(self, rows: list[int], count: int) -> Tensor:
        """Returns the next vectors of each row, [rows, count, vocabulary], on the model's device."""
        vectors = []
        for row in rows:
            self._fill(row, self.skipped + count)
            vectors += [self._ahead[row][self.skipped + step][1] for step in range(count)]
        return torch.cat(vectors).view(len(rows), count, -1).to(self.model_device)

    def pop(self, row: int) -> Tensor:
        self._fill(row, 1)
        return self._ahead[row].popleft()[1]

    def give_back(self) -> None:
        """Leaves torch's generator where stock would have. A batch has no such place: its rows draw in turns."""
        if len(self._ahead) == 1 and self._ahead[0]:
            self._set_state(self._ahead[0][0][0])

    def _fill(self, row: int, count: int) -> None:
        while len(self._ahead[row]) < count:
            before = self._get_state()
            self._ahead[row].append((before, exponential(self.vocabulary, self.device, self.generator)))


def exponential(size: int, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Draws what `exponential_` would. On a CPU that takes one logarithm at a time, a tenth of a small step."""
    if device.type == "cpu" and _uniform_gives_the_same():
        return _from_uniform(size, generator)
    return torch.empty(size, dtype=torch.float32, device=device).exponential_(generator=generator)


def _from_uniform(size: int, generator: torch.Generator | None = None) -> Tensor:
    return torch.rand(size, dtype=torch.float64, generator=generator, device="cpu").neg_().log1p_().neg_().float()


@cache
def _uniform_gives_the_same() -> bool:
    """How torch draws is no part of its interface, so compare the numbers and the generator's state."""
    ours = torch.Generator().manual_seed(0)
    theirs = torch.Generator().manual_seed(0)
    expected = torch.empty(4099, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    return torch.equal(_from_uniform(4099, ours), expected) and torch.equal(ours.get_state(), theirs.get_state())


class Source(Enum):
    """Says where a token came from."""

    HEAD = "head"
    NGRAM = "n-gram"
    LOW_BIT = "4-bit"
    MODEL = "model"


@dataclass
class Stats:
    """All but `rounds` are sums over the rows of a batch."""

    new_tokens: int = 0
    rounds: int = 0  # full-depth passes, the prompt's included
    drafted: int = 0
    accepted: int = 0
    draft_levels: int = 0  # calls of the head
    cached_tokens: int = 0  # of the prompt, which a cache held already

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / max(self.rounds, 1)

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.drafted, 1)


class Text:
    """Rows move in groups: each on its own where the processors allow it, and otherwise all in step."""

    is_crowd = False  # its rows are different requests

    def __init__(self, request: Request, device: torch.device, pause: int | None = None) -> None:
        """Rows wait at the column `pause` until `resume`."""
        self.request = request
        self.device = device
        self.stats = Stats()
        self.noise: Noise | None = None  # if the acceptor draws its randomness ahead
        batch, self.start = request.input_ids.shape
        prompts = request.input_ids.cpu()
        # Users' own processors and criteria expect the text where stock has it.
        self.ids = (prompts if request.is_stateless else request.input_ids).long().clone()
        self.texts = [row[mask].tolist() for row, mask in zip(prompts, request.mask, strict=True)]  # without padding
        self.rows = list(range(batch))  # that are still in the cache
        self.columns = [self.start] * batch
        self.finished = [False] * batch
        self.in_step = batch == 1 or not request.is_stateless
        # As in stock: a finished row is padded if an EOS token is known, and otherwise runs on until all are finished.
        has_eos = any(hasattr(criterion, "eos_token_id") for criterion in request.criteria)
        self.pad = pad_token(request.config) if has_eos else None
        shows_padding = request.cache is not None or request.keeps_scores or request.keeps_logits
        self._pause = pause if pause and pause < request.config.max_length else NEVER
        self.runs_finished_rows = self.in_step or shows_padding or self.pad is None or self._pause < NEVER
        self._processors = [request.processors] if self.in_step else list(map(request.processors_of, range(batch)))
        self._scores: list[list[Tensor]] = [[] for _ in self._processors]
        self._logits: list[list[Tensor]] = [[] for _ in self._processors]
        self._streamed = self.start
        self._end = min(request.config.max_length, self._pause)
        reads_logits = request.processors or request.keeps_scores or request.keeps_logits
        self._leaves_logits_alone = request.input_ids.is_cpu and not reads_logits

    @property
    def lengths(self) -> list[int]:
        """Counts the tokens of each of `rows`, without its root: the last token, which is not in the cache yet."""
        return [len(self.texts[row]) - 1 for row in self.rows]

    @property
    def room(self) -> int:
        """Counts the tokens that may still follow the next."""
        return self._end - min(self.columns[row] for row in self.rows) - 1

    @property
    def temperatures(self) -> list[float]:
        """There is one for all rows, or one for each."""
        return [self.request.temperature]

    def scratch(self, most: int) -> "Text":
        """Returns a copy of the one row that is left, in which a drafter can `append_draft` up to `most` tokens."""
        (row,) = self.rows
        other = copy.copy(self)
        other.texts = [tokens.copy() if number == row else tokens for number, tokens in enumerate(self.texts)]
        other.columns = self.columns.copy()
        other.stats = Stats()
        other.noise = copy.copy(self.noise)
        other._end = min(self._end - 1, self.columns[row] + most)
        return other

    def append_draft(self, token: int) -> None:
        (row,) = self.rows
        self.texts[row].append(token)
        self.columns[row] += 1
        if self.noise:
            self.noise.skipped += 1

    @property
    def fillers(self) -> list[int] | None:
        """Where finished rows run on, it has the only token that each can emit, and -1 for the others."""
        if len(self.ids) == 1 or not self.runs_finished_rows:
            return None
        return [self.forced(row, -1) for row in self.rows]

    def count_round(self, nodes: list[int], levels: int) -> None:
        self.stats.rounds += 1
        self.stats.draft_levels += levels
        for size, row in zip(nodes, self.rows, strict=True):
            if not self.finished[row]:
                self.stats.drafted += size - 1

    def groups(self, rows: list[int]) -> list[list[int]]:
        return [rows] if self.in_step else [[row] for row in rows]

    def is_active(self, row: int) -> bool:
        return self.goes_on(row) or (self.runs_finished_rows and self.columns[row] < max(self.columns))

    def goes_on(self, row: int) -> bool:
        return not self.finished[row] and self.columns[row] < self._pause

    def resume(self) -> None:
        self._pause = NEVER
        self._end = self.request.config.max_length

    def prefix(self, group: list[int]) -> Tensor:
        return self.ids[group[0] : group[-1] + 1, : self.columns[group[0]]].contiguous()

    def score(self, group: list[int], logits: Tensor, drafted: list[int] | None = None) -> tuple[Tensor, Tensor]:
        """Returns the raw and the processed logits, for the group's text followed by `drafted`."""
        if logits.is_cpu and self._leaves_logits_alone:
            return logits, logits
        prefix = self.prefix(group)
        if drafted:
            prefix = torch.cat([prefix, prefix.new_tensor([drafted])], 1)
        raw = logits.to(self.request.input_ids.device, copy=True)
        return raw, self._processors[group[0]](prefix.to(raw.device), raw)

    def keep(self, group: list[int], raw: Tensor, scores: Tensor) -> None:
        if self.request.keeps_scores:
            self._scores[group[0]].append(scores)
        if self.request.keeps_logits:
            self._logits[group[0]].append(raw)

    def forced(self, row: int, token: int) -> int:
        return self.pad if self.finished[row] and self.pad is not None else token

    def emit(self, group: list[int], tokens: list[int], sources: list[Source]) -> None:
        column = self.columns[group[0]]
        if column == self.ids.shape[1]:
            self.ids = torch.nn.functional.pad(self.ids, (0, max(column, 256)), value=self.pad or 0)
        ids = self.ids.numpy() if self.ids.is_cpu else self.ids  # which sets an element several times sooner
        for row, token, source in zip(group, tokens, sources, strict=True):
            ids[row, column] = token
            self.texts[row].append(token)
            self.columns[row] += 1
            if not self.finished[row]:
                self.stats.new_tokens += 1
                if source is not Source.MODEL:
                    self.stats.accepted += 1
        length, ends = self.request.plain_stops
        if column + 1 >= length or not ends.isdisjoint(tokens):
            scores = tuple(self._scores[group[0]]) if self.request.keeps_scores else None
            for row, stop in zip(group, self.request.criteria(self.prefix(group), scores).tolist(), strict=True):
                self.finished[row] |= stop
        if self.request.streamer is not None:
            self._stream(sources[0])
        if self.request.on_token is not None:
            logits = self._logits[0].pop() if self.request.keeps_logits else None  # a long answer's would fill memory
            self.finished[0] |= self.request.on_token(tokens[0], logits)

    def _stream(self, source: Source) -> None:
        """Sends each column once every row has it."""
        streamer = self.request.streamer
        active = (self.columns[row] for row in range(len(self.ids)) if self.is_active(row))
        ready = min(active, default=max(self.columns))
        while self._streamed < ready:
            if hasattr(streamer, "note_source"):
                streamer.note_source(source)
            streamer.put(self.ids[:, self._streamed].to("cpu", copy=True))
            self._streamed += 1

    @property
    def sequences(self) -> Tensor:
        return self.ids[:, : max(self.columns)].to(self.request.input_ids.device).contiguous()

    @property
    def scores(self) -> tuple[Tensor, ...] | None:
        return _by_step(self._scores) if self.request.keeps_scores else None

    @property
    def logits(self) -> tuple[Tensor, ...] | None:
        return _by_step(self._logits) if self.request.keeps_logits else None


def _by_step(groups: list[list[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(groups[0]) if len(groups) == 1 else tuple(torch.cat(step) for step in zip(*groups, strict=True))
