"""What `generate` and `chat` share: reading the user's turns, and printing an answer."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from selfspec.chat.rendering import Detokenizer
from selfspec.cli.console import console, progress_bar
from selfspec.engine.text import Source
from selfspec.generation.call import GenerateCall
from selfspec.generation.methods import choose
from selfspec.generation.timing import Stopwatch, Timed
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.utils.quoting import printable

COLOURS = {Source.HEAD: "\x1b[32m", Source.LOW_BIT: "\x1b[33m", Source.NGRAM: "\x1b[36m", Source.MODEL: "\x1b[39m"}
LEGEND = " (green: head, yellow: 4-bit draft, cyan: n-gram, plain: full model)"
RESET = "\x1b[0m"
PATIENCE = 2  # seconds of prefill that need no progress bar


def read_turns() -> Iterator[str]:
    for text in _typed() if sys.stdin.isatty() else sys.stdin:
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip():
            yield text.rstrip().lstrip("\n")  # pasted code keeps its indentation


def _typed() -> Iterator[str]:
    """The history stays in memory, so that nothing typed is left on the disk."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    console.print("Alt-Enter adds a line; /reset starts over; /exit or Ctrl-D leaves.", style="dim")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # drops what was typed, as a shell does
            continue
        except EOFError:
            return


@contextmanager
def showing_prefill(model: SelfSpecModel) -> Iterator[None]:
    """A prefill that takes long gets a progress bar, which is gone before the answer starts."""
    runtime, bar, start = runtime_of(model), progress_bar(transient=True), time.perf_counter()
    task = bar.add_task("Reading the prompt")

    def watch(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done == total:
            bar.live.stop()
        elif (time.perf_counter() - start) * total > PATIENCE * done:  # at this pace, all of it takes longer
            bar.start()

    runtime.watch_prefill = watch
    try:
        yield
    finally:
        runtime.watch_prefill = None
        bar.live.stop()


class Printer:
    """Unlike TextStreamer it prints token by token, so that each can have its colour."""

    def __init__(self, tokenizer: Any, coloured: bool) -> None:
        special = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        self.detokenizer, self.coloured = Detokenizer(tokenizer, special), coloured
        self.source, self.has_prompt = Source.MODEL, False

    def note_source(self, source: Source) -> None:
        self.source = source

    def put(self, tokens: torch.Tensor) -> None:
        if self.has_prompt:
            self._print("".join(map(self.detokenizer.add, tokens.flatten().tolist())))
        self.has_prompt = True

    def end(self) -> None:
        self._print(self.detokenizer.rest())
        print(flush=True)

    def _print(self, text: str) -> None:
        if text:
            text = printable(text) if sys.stdout.isatty() else text  # a model repeats what its prompt holds
            print(f"{COLOURS[self.source]}{text}{RESET}" if self.coloured else text, end="", flush=True)


def stream_answer(model: SelfSpecModel, prompt: list[int], coloured: bool, **arguments: Any) -> list[int]:
    """Prints the answer and then its figures, and returns its tokens."""
    ids = torch.tensor([prompt], device=model.device)
    watch = Stopwatch(Printer(model.tokenizer, coloured))
    arguments |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "tokenizer": model.tokenizer}
    choice = choose(arguments.pop("speculation", "auto"))
    with showing_prefill(model):
        call = GenerateCall(runtime_of(model), returns_cache=False)
        output = call.generate(choice, streamer=watch, return_dict_in_generate=True, **arguments)
    _print_figures(watch.result([], output.stats), coloured)
    return output.sequences[0, len(prompt) :].tolist()


def _print_figures(run: Timed, coloured: bool) -> None:
    assert run.stats is not None
    pace = f"{run.decoded / run.decoding_seconds:.1f} tokens/s, " if run.decoded else ""
    figures = f"{run.stats.new_tokens} tokens, {pace}{run.stats.tokens_per_round:.2f} tokens a round"
    console.print(f"\n{figures}{LEGEND * coloured}", style="dim")  # set apart, where both streams go to one place
