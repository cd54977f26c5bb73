"""Finds how a model sets its reasoning apart from its answer, and brings that reasoning to an end."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from selfspec.chat.families import Template
from selfspec.chat.markup import atoms, beyond, common_start
from selfspec.chat.probes import ANSWER, ARGUMENTS, SWITCHES, THOUGHT, Prober, turn
from selfspec.chat.rendering import decode


@dataclass(frozen=True)
class Reasoning:
    """Models have learned these markers together with the whitespace around them, and stray without it."""

    opening: str
    closing: str
    is_first: bool = True  # later in a reply the marker is a word like any other, as in a JSON string
    resume: str = ""  # what the model writes between its reasoning and its answer

    @property
    def open(self) -> str:
        return self.opening.strip()

    @property
    def close(self) -> str:
        return self.closing.strip()

    @property
    def field(self) -> Template:
        start = rf"(?:\A|(?<={re.escape(self.close)}))\s*" if self.is_first else ""  # a model may think twice
        return {"open_pattern": start + re.escape(self.open), "close": self.close}

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.close)

    def skip_empty(self, text: str) -> str:
        """Returns a reply without the markers and the whitespace with which it begins."""
        for marker in (self.open, self.close, self.resume):
            text = text.lstrip().removeprefix(marker)
        return text.lstrip()


THINK = Reasoning("<think>\n", "\n</think>\n\n")
ANALYSIS = Reasoning("<|channel|>analysis<|message|>", "<|end|>", is_first=False, resume="<|start|>assistant")
REASONINGS = {  # by a marker in the chat template or the vocabulary, since many templates never write reasoning back
    "<|channel|>": ANALYSIS,
    "<|channel>": Reasoning("<|channel>thought\n", "\n<channel|>", is_first=False),
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
    "<|START_THINKING|>": Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    "<think>": THINK,
}
SWITCHED_ON = dict.fromkeys(SWITCHES, True)
SWITCHED_OFF = dict.fromkeys(SWITCHES, False)


def find_reasoning(prober: Prober) -> Reasoning | None:
    """Returns None for a model whose files do not speak of reasoning."""
    places = (str(prober.tokenizer.chat_template), prober.tokenizer.added_tokens_encoder)
    known = next((kind for place in places for marker, kind in REASONINGS.items() if marker in place), None)
    reply = prober.reply(turn("assistant", ANSWER, reasoning_content=THOUGHT), **SWITCHED_ON)
    before, _, rest = reply.partition(THOUGHT)
    gap, is_shown, _ = rest.partition(ANSWER)
    if known and is_shown and known.open in before and known.close in gap:
        return _spaced(known, before[before.rindex(known.open) :], gap)
    if is_shown and (learned := _learn(prober, before, gap)):
        return learned
    return known and _as_when_switched_off(known, prober.opening(**SWITCHED_OFF))


def _spaced(known: Reasoning, opening: str, gap: str) -> Reasoning:
    closing = re.search(rf"\s*{re.escape(known.close)}\s*", gap)
    assert closing
    return replace(known, opening=opening, closing=closing[0])


def _as_when_switched_off(known: Reasoning, prompt: str) -> Reasoning:
    """A template that never shows reasoning may still write an empty one, and that tells how it closes."""
    empty = re.search(rf"{re.escape(known.open)}\s*?(\s?{re.escape(known.close)}\s*)\Z", prompt)
    return replace(known, closing=empty[1]) if empty else known


def _learn(prober: Prober, before: str, gap: str) -> Reasoning | None:
    """`before` and `gap` are what the template wrote before a thought, and between that and the answer."""
    prompt = prober.opening(**SWITCHED_ON)
    closing = _learn_closing(prober, prompt, gap)
    last_tag = "".join(atoms(before.rstrip())[-1:])
    candidates = (
        beyond(before, prompt),  # the model writes it
        beyond(prompt, before),  # the prompt holds it, and an earlier turn does not
        beyond(prompt, prober.opening(**SWITCHED_OFF)),
        last_tag + before[len(before.rstrip()) :],
    )
    opening = next((text for text in candidates if text.strip() not in ("", closing.strip())), "")
    return Reasoning(opening, closing) if opening and closing.strip() else None


def _learn_closing(prober: Prober, prompt: str, gap: str) -> str:
    """The gap may go on with the header of an answer, which does not come before a call."""
    plain = prober.reply(turn("assistant", ANSWER), **SWITCHED_ON).partition(ANSWER)[0]
    header = beyond(plain, prompt)
    if header.strip() and gap.endswith(header) and gap.removesuffix(header).strip():
        return gap.removesuffix(header)
    called = prober.reply(prober.calling(ARGUMENTS, reasoning_content=THOUGHT), **SWITCHED_ON)
    shared = common_start(gap, called.partition(THOUGHT)[2])
    return shared if shared.strip() else gap


class Tracker:
    """Follows a reply as it is written, and knows whether it is in its reasoning."""

    def __init__(self, reasoning: Reasoning, prompt: str) -> None:
        self.is_reasoning = reasoning.is_opened_by(prompt)
        self.written = b""  # since the reasoning ended, or else since the start
        self._open = reasoning.open.encode()
        self._close = reasoning.close.encode()
        self._resume = reasoning.resume.encode()

    def add(self, piece: bytes) -> bool:
        """Returns whether the piece has closed the reasoning."""
        self.written += piece
        if not self.is_reasoning:
            self.is_reasoning = self.written.removeprefix(self._resume).lstrip().startswith(self._open)
        if not (self.is_reasoning and self._close in self.written):
            return False
        self.is_reasoning = False
        self.written = self.written.partition(self._close)[2]
        return True


class ReasoningBudget(LogitsProcessor):
    """Closes the reasoning, as the chat template would, once it has taken so many tokens."""

    def __init__(self, tokens: int, tokenizer: Any, reasoning: Reasoning, prompt: str) -> None:
        self.tokenizer = tokenizer
        self._left = tokens
        self._tracker = Tracker(reasoning, prompt)
        self._closing = _encode_within_text(tokenizer, reasoning.closing + reasoning.resume)
        self._forced: list[int] = []
        self._has_begun = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            self._tracker.add(decode(self.tokenizer, [int(input_ids[0, -1])]).encode())
        self._has_begun = True
        if self._tracker.is_reasoning and not self._forced:
            self._left -= 1
            if self._left < 0:
                self._forced = list(self._closing)
        if not self._forced:
            return scores
        only = torch.full_like(scores, -torch.inf)
        only[:, self._forced.pop(0)] = 0
        return only


def _encode_within_text(tokenizer: Any, text: str) -> list[int]:
    """SentencePiece puts a space before the start of a text."""
    start = tokenizer.encode("0", add_special_tokens=False)
    tokens = tokenizer.encode("0" + text, add_special_tokens=False)
    return tokens[len(start) :]
