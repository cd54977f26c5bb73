"""What `generate` and `chat` share: reading the user's turns, and printing an answer."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from selfspec.chat.reading import Piece, text_of
from selfspec.chat.turns import Turn
from selfspec.cli.console import console, progress_bar
from selfspec.decoding.text import Source
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.call import GenerateCall
from selfspec.runtime.methods import choose
from selfspec.runtime.timing import Stopwatch, Timed
from selfspec.utils.quoting import printable

COLOURS = {Source.HEAD: "\x1b[32m", Source.LOW_BIT: "\x1b[33m", Source.NGRAM: "\x1b[36m", Source.MODEL: "\x1b[39m"}
LEGEND = " (green: head, yellow: 4-bit draft, cyan: n-gram, plain: full model)"
RESET = "\x1b[0m"
PATIENCE = 2  # seconds of prefill that need no progress bar
LEAVING = ("/exit", "/quit", "/bye")
RESETTING = ("/reset", "/clear")
HELPING = ("/help", "/?")
HELP = f"""{", ".join(RESETTING)} start over.
{", ".join(LEAVING)} and Ctrl-D leave.
Alt-Enter adds a line, Up and Ctrl-R recall a turn, and Ctrl-C stops an answer.
To send a word that looks like a command, double its slash."""
COMMAND = re.compile(r"/[a-z?]+")


def read_turns() -> Iterator[str | None]:
    """Yields None where the user starts over."""
    for text in _typed() if sys.stdin.isatty() else sys.stdin:
        word = text.strip()
        if word in LEAVING:
            return
        if word in RESETTING:
            yield None
        elif word in HELPING:
            console.print(HELP)
        elif COMMAND.fullmatch(word):
            console.print(f"{word} is no command. /help lists them, and /{word} sends it to the model.")
        elif COMMAND.fullmatch(word.removeprefix("/")):
            yield word.removeprefix("/")
        elif word:
            yield text.rstrip().lstrip("\n")  # pasted code keeps its indentation


def _typed() -> Iterator[str]:
    """The history stays in memory, so that nothing typed is left on the disk."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    console.print("/help lists the commands. Ctrl-D leaves.", style="dim")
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
    runtime = runtime_of(model)
    bar = progress_bar(transient=True)
    start = time.perf_counter()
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
    """This streamer prints the answer to stdout and the reasoning to stderr, token by token, each in its colour."""

    def __init__(self, turn: Turn, coloured: bool) -> None:
        self.turn = turn
        self.coloured = coloured
        self.source = Source.MODEL
        self.has_prompt = False
        self.is_in_thoughts = False

    def note_source(self, source: Source) -> None:
        self.source = source

    def put(self, tokens: torch.Tensor) -> None:
        if self.has_prompt:
            for token in tokens.flatten().tolist():
                self._print(self.turn.add(token))
        self.has_prompt = True

    def end(self) -> None:
        self._print(self.turn.end())
        self._leave_thoughts()
        print(flush=True)

    def _print(self, pieces: list[Piece]) -> None:
        for kind, text in pieces:
            if text and kind == "reasoning_content":
                self.is_in_thoughts = True
                console.print(text, style="dim", end="")
            elif text:
                self._leave_thoughts()
                text = printable(text) if sys.stdout.isatty() else text  # a model repeats what its prompt holds
                print(f"{COLOURS[self.source]}{text}{RESET}" if self.coloured else text, end="", flush=True)

    def _leave_thoughts(self) -> None:
        if self.is_in_thoughts:
            console.print("\n")
        self.is_in_thoughts = False


def stream_answer(model: SelfSpecModel, turn: Turn, coloured: bool) -> None:
    """Prints the answer, and then its figures."""
    ids = torch.tensor([turn.ids], device=model.device)
    watch = Stopwatch(Printer(turn, coloured))
    arguments: dict[str, Any] = turn.arguments | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    arguments["return_dict_in_generate"] = True
    choice = choose(arguments.pop("speculation", "auto"))
    with showing_prefill(model):
        call = GenerateCall(runtime_of(model), returns_cache=False, has_enough=lambda: turn.reader.is_cut)
        output = call.generate(choice, streamer=watch, **arguments)
    _print_figures(watch.result([], output.stats), coloured)
    if turn.ran_out:
        _explain_limit(turn)


def _explain_limit(turn: Turn) -> None:
    limit = f"the limit of {len(turn.tokens)} tokens"
    if text_of(turn.pieces, "reasoning_content") and not text_of(turn.pieces, "content"):
        advice = f"The model was still reasoning at {limit}. Raise --max-new-tokens, or pass --no-think."
    else:
        advice = f"The answer was cut short at {limit}. For more, raise --max-new-tokens."
    console.print(advice, style="yellow")


def _print_figures(run: Timed, coloured: bool) -> None:
    assert run.stats is not None
    pace = f"{run.decoded / run.decoding_seconds:.1f} tokens/s, " if run.decoded else ""
    figures = f"{run.stats.new_tokens} tokens, {pace}{run.stats.tokens_per_round:.2f} tokens a round"
    legend = LEGEND if coloured else ""
    console.print(f"\n{figures}{legend}", style="dim")  # set apart, where both streams go to one place
