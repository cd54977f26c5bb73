"""Reads the user's side of a chat: through a line editor at a terminal, and a line at a time from a pipe."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from selfspec.cli.console import console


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
