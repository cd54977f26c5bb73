"""Text goes to stdout; progress, figures and messages go here, to stderr."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from selfspec.cli.advice import with_flags
from selfspec.quoting import printable

Item = TypeVar("Item")


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Messages and cells quote users' files, whose escape codes must not reach the terminal."""
        return super().render_str(printable(text), **options)


console = _Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def advise(message: str, style: str = "yellow") -> None:
    """For what the library has said."""
    console.print(with_flags(message), style=style)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        advise(record.getMessage())


_HANDLER = _Handler()


def route_messages() -> None:
    """Shows notices as plain sentences, and hides the libraries' bars where no one watches them."""
    logging.getLogger("selfspec").addHandler(_HANDLER)

    def show(message: Any, *details: Any, **more: Any) -> None:
        advise(f"Warning: {message}")

    warnings.showwarning = show
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError):  # a caller has read from it already
                stream.reconfigure(errors=errors)
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def track(prompts: Sequence[Item]) -> Iterable[Item]:
    """Redrawn only between prompts, so that it takes no time from what is measured."""
    return progress.track(
        prompts, "Timing", console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold", no_wrap=not index)
    for row in rows:
        table.add_row(*row)
    console.print(table, soft_wrap=False)
