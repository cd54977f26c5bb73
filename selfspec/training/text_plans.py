"""Turns prompts into plans, which say what the teacher reads and where it writes on its own."""

import copy
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from selfspec.chat.rendering import Chat, Refused, encode_marked
from selfspec.chat.templates import ChatTemplate
from selfspec.chat.turns import with_system
from selfspec.data import Prompt, PromptSource
from selfspec.errors import SelfSpecError
from selfspec.heads.learning.recipe import Recipe

OPENINGS = Path(__file__).with_name("openings.json")
SHUFFLE_WINDOW = 4096  # prompts
HELD_OUT = 32  # prompts at most, and never more than a tenth
MOST_REFUSED = 20_000  # rows in succession
MEASURED = 512  # plans, to find how long the texts get
MARK = "SELFSPEC-PROMPT"  # stands for the user's words in a template


@dataclass(frozen=True)
class Prefill:
    """The teacher is given these tokens."""

    tokens: list[int]
    is_answer: bool = False  # the file's own answer, learned like a written one


@dataclass(frozen=True)
class Decode:
    """The teacher writes up to `limit` tokens itself."""

    limit: int
    temperature: float
    is_answer: bool = False


TextPlan = list[Prefill | Decode]


class TextPlanner:
    def __init__(
        self,
        template: ChatTemplate,
        recipe: Recipe,
        source: PromptSource | None,
        keep_answers: bool,
        context: int,
        system: str | None = None,
    ) -> None:
        self.template = template
        self.recipe = recipe
        self.source = source
        self.keep_answers = keep_answers
        self.system = system
        self.answer_tokens = min(recipe.answer_tokens, context // 2)
        self.prompt_tokens = min(recipe.prompt_tokens, context - self.answer_tokens - 1)
        self.longest = self.prompt_tokens + self.answer_tokens + 1
        self.openings = json.loads(OPENINGS.read_text(encoding="utf-8"))
        self._start_counting()
        count = source.count if source else None
        self.held_out_count = HELD_OUT if count is None else min(HELD_OUT, count // 10)

    def _start_counting(self) -> None:
        """Each of these holds the numbers of rows."""
        self.shortened_prompts: set[int] = set()
        self.shortened_answers: set[int] = set()
        self.replaced_answers: set[int] = set()
        self.refusals: dict[int, str] = {}
        self._refused_in_a_row = 0

    def training(self, share: int, shares: int, skip: int) -> Iterator[TextPlan]:
        """Returns an endless stream of every `shares`-th plan, after the `skip` that this process has had."""
        if self.source is None:
            return (self._invent(self._random("training", n)) for n in itertools.count(share + skip * shares, shares))
        prompts = itertools.islice(enumerate(self._passes()), share + skip * shares, None, shares)
        return (self._answer(row, prompt, self._random("training", n), again) for n, (row, prompt, again) in prompts)

    def held_out(self, answer_tokens: int | None = None) -> Iterator[TextPlan]:
        """Plans greedy answers to prompts that training never sees. With none to spare, the model invents them."""
        rows = enumerate(itertools.islice(self.source or (), self.held_out_count))
        rendered = (self._prompt(row, prompt) for row, prompt in rows)
        prompts = list(filter(None, rendered))
        answer = Decode(min(answer_tokens or self.answer_tokens, self.answer_tokens), 0, is_answer=True)
        if prompts:
            return ([given, answer] for given, _ in prompts)
        return ([*self._invent(random.Random(f"held out {n}"))[:-1], answer] for n in itertools.count())

    def usual_longest(self) -> int:
        """Returns the most tokens that any of the first plans can come to."""
        aside = copy.copy(self)  # these may never be learned, and must not count in the notes
        aside._start_counting()
        plans = itertools.islice(aside.training(0, 1, 0), MEASURED)
        lengths = (sum(len(step.tokens) if isinstance(step, Prefill) else step.limit for step in s) for s in plans)
        return min(max(lengths) + 1, self.longest)

    def notes(self) -> list[str]:
        example = next(iter(self.refusals.values()), "")
        counts = (
            (self.refusals.keys(), f"rows were skipped. The first: {example.rstrip('.')}"),
            (self.replaced_answers, "answers hold tokens that the model lacks, so it wrote its own"),
            (self.shortened_prompts, f"prompts were shortened to {self.prompt_tokens} tokens (prompt_tokens)"),
            (self.shortened_answers, f"answers were shortened to {self.answer_tokens} tokens (answer_tokens)"),
        )
        return [f"{len(rows):,} {what}." for rows, what in counts if rows]

    def _random(self, *purpose: object) -> random.Random:
        return random.Random(repr((self.recipe.seed, *purpose)))

    def _passes(self) -> Iterator[tuple[int, Prompt, bool]]:
        assert self.source is not None
        for turn in itertools.count():
            rows = itertools.islice(enumerate(self.source), self.held_out_count, None)
            row = None
            for row, prompt in _shuffled(rows, self._random("order", turn)):
                yield row, prompt, turn > 0
            if row is None:  # a stream, whose length was unknown, had no more than was held out
                if not self.held_out_count:
                    raise SelfSpecError(
                        "The data holds no prompts any more. Put them back, and run the command again."
                    )
                self.held_out_count = 0

    def _prompt(self, row: int, prompt: Prompt, effort: str | None = None) -> tuple[Prefill, Chat] | None:
        """Returns None for a row that this model cannot read."""
        messages = with_system(self.system, prompt.messages)
        try:
            chat = self.template.render(messages, prompt.tools, self.template.variables_for(effort))
            tokens = self.template.encode(chat)
        except Refused as refusal:
            self.refusals[row] = str(refusal)
            return None
        if len(tokens) > self.prompt_tokens:
            self.shortened_prompts.add(row)
            half = self.prompt_tokens // 2  # both ends hold the template and, mostly, the question
            tokens = tokens[:half] + tokens[-half:]
        return Prefill(tokens), chat

    def _answer(self, row: int, prompt: Prompt, rng: random.Random, again: bool) -> TextPlan:
        """A skipped row gives an empty plan, so that the others keep their numbers."""
        assert self.source is not None
        keeps_answer = self.keep_answers and prompt.answer
        # A template that has reasoning off by default would close it before the kept thoughts.
        thinks = keeps_answer and "reasoning_content" in prompt.beside_answer
        read = self._prompt(row, prompt, "medium" if thinks else None)
        if not read:
            self._refused_in_a_row += 1
            if self._refused_in_a_row > min(2 * (self.source.count or MOST_REFUSED), MOST_REFUSED):
                raise SelfSpecError(f"No prompt suits this model. {self.refusals[row]} Mend the rows of --data.")
            return []
        self._refused_in_a_row = 0
        given, chat = read
        if keeps_answer:
            answer = self.template.encode_reply(chat, {"content": prompt.answer, **prompt.beside_answer})
            if len(answer) > self.answer_tokens:
                self.shortened_answers.add(row)
            if 0 <= max(answer, default=-1) < self.template.vocabulary_size:
                return [given, Prefill(answer[: self.answer_tokens], is_answer=True)]
            self.replaced_answers.add(row)
        # A greedy answer to a prompt met before would teach nothing new.
        return [given, self._written_answer(again or rng.random() < self.recipe.sampled_share)]

    def _written_answer(self, sampled: bool) -> Decode:
        return Decode(self.answer_tokens, 0.8 if sampled else 0, is_answer=True)

    def _invent(self, rng: random.Random) -> TextPlan:
        """Opens a user's turn with a few steering words, and lets the model write the rest of the prompt."""
        chat = self.template.is_chat
        before, after = self._around_user_turn()
        if not chat:
            before = (self.template.tokenizer.bos_token or "") + before
        kinds = self.openings["chat" if chat else "plain"]
        (kind,) = rng.choices(kinds, [kind["weight"] for kind in kinds])
        topic = rng.choice(self.openings["topics"])
        text = before
        plan: TextPlan = []
        for part in kind["parts"]:
            if isinstance(part, int):
                if not (plan or text):  # a template may put nothing before the user's words
                    text = "\n"
                plan += [Prefill(self._encode(text)), Decode(min(part, self.prompt_tokens // 4), 1.0)]
                text = ""
            else:
                words = part if isinstance(part, str) else rng.choice(part)
                text += words.replace("{topic}", topic)
        sampled = rng.random() < self.recipe.sampled_share
        plan += [Prefill(self._encode(text + after)), self._written_answer(sampled)]
        return plan

    def _around_user_turn(self) -> tuple[str, str]:
        chat = self.template.render(with_system(self.system, [{"role": "user", "content": MARK}]))
        before, _, after = chat.marked.partition(MARK)
        return before, after

    def _encode(self, text: str) -> list[int]:
        return encode_marked(self.template.tokenizer, text)


def _shuffled(rows: Iterable[tuple[int, Prompt]], rng: random.Random) -> Iterator[tuple[int, Prompt]]:
    """Shuffles a window at a time, so that memory stays flat."""
    stream = iter(rows)
    while window := list(itertools.islice(stream, SHUFFLE_WINDOW)):
        rng.shuffle(window)
        yield from window
