"""Prints an answer as it is written."""

import sys
from typing import Any

import torch

from selfspec.cli.console import console
from selfspec.engine.text import Source
from selfspec.model import SelfSpecModel
from selfspec.quoting import printable
from selfspec.timing import Stopwatch, Timed

COLOURS = {Source.HEAD: "\x1b[32m", Source.LOW_BIT: "\x1b[33m", Source.COPY: "\x1b[36m", Source.MODEL: "\x1b[39m"}
LEGEND = " (green: head, yellow: 4-bit draft, cyan: copy, plain: full model)"
RESET = "\x1b[0m"


class Printer:
    """Unlike TextStreamer it prints token by token, so that each can have its colour.

    tokenizers' DecodeStream would serve only some tokenizers, and cannot give up a last incomplete character.
    """

    def __init__(self, tokenizer: Any, coloured: bool) -> None:
        self.tokenizer, self.coloured = tokenizer, coloured
        self.source, self.has_prompt = Source.MODEL, False
        self.context: list[int] = []  # printed last; a token's spacing depends on the one before
        self.waiting: list[int] = []  # the first bytes of a character

    def note_source(self, source: Source) -> None:
        self.source = source

    def put(self, tokens: torch.Tensor) -> None:
        if self.has_prompt:
            self.waiting += tokens.flatten().tolist()
            self._flush(whole=False)
        self.has_prompt = True

    def end(self) -> None:
        self._flush(whole=True)
        print(flush=True)

    def _flush(self, whole: bool) -> None:
        before, after = (self._decode(tokens) for tokens in (self.context, self.context + self.waiting))
        if (text := after[len(before) :]) and (whole or not text.endswith("\ufffd")):
            text = printable(text) if sys.stdout.isatty() else text  # a model repeats what its prompt holds
            sys.stdout.write(f"{COLOURS[self.source]}{text}{RESET}" if self.coloured else text)
            sys.stdout.flush()
            self.context, self.waiting = self.waiting, []

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def stream_answer(model: SelfSpecModel, prompt: list[int], coloured: bool, **arguments: Any) -> Any:
    """Prints the answer and then its figures, and returns the output of `generate`."""
    ids = torch.tensor([prompt], device=model.device)
    watch = Stopwatch(Printer(model.tokenizer, coloured))
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        tokenizer=model.tokenizer,
        streamer=watch,
        return_dict_in_generate=True,
        **arguments,
    )
    _print_figures(watch.result([], output.stats), coloured)
    return output


def _print_figures(run: Timed, coloured: bool) -> None:
    assert run.stats is not None
    pace = f"{run.decoded / run.decoding_seconds:.1f} tokens/s, " if run.decoded else ""
    figures = f"{run.stats.new_tokens} tokens, {pace}{run.stats.tokens_per_round:.2f} tokens a round"
    console.print(f"\n{figures}{LEGEND * coloured}", style="dim")  # set apart, where both streams go to one place
