"""The library's messages name Python's arguments. On the command line they name the flags instead."""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from selfspec.utils.quoting import printable

FLAGS = {
    r"speculation='([\w-]*)'": r"--speculation \1",
    r"compile=True or pack=False|compile=True": "--compile",
    r"compile=False": "--no-compile",
    r"(device|dtype)='(\w+)'": r"--\1 \2",
    r"low_bit_draft=True": "--low-bit-draft",
    r"low_bit_draft=False": "--no-low-bit-draft",
    r"trust_remote_code=True": "--trust-remote-code",
    r"quantize=": "--quantize",
    r"adapter= and adapter_revision=": "--adapter",
    r"from_pretrained\(.*, base=\.\.\.\), or ": "",
    r"a device_map": "--device auto",
    r"lower max_new_tokens": "lower --max-new-tokens",
    r"base=": "--base",
}
QUOTED = r"""(?<!\S)(?:'[^']*'|"[^"]*")"""  # a user's own text or name
_FOUND = re.compile(rf"{QUOTED}|(?<![^\s(`])(?:{'|'.join(FLAGS)})")
Item = TypeVar("Item")


def with_flags(message: str) -> str:
    def spell(found: re.Match[str]) -> str:
        matches = ((re.fullmatch(argument, found[0]), flag) for argument, flag in FLAGS.items())
        return next((match.expand(flag) for match, flag in matches if match), found[0])

    return _FOUND.sub(spell, message)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Messages and cells quote users' files, whose escape codes must not reach the terminal."""
        return super().render_str(printable(text), **options)


console = _Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def advise(message: str, style: str = "yellow") -> None:
    """Prints what the library has said."""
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
    """The bar is redrawn only between prompts, so that it takes no time from what is measured."""
    return progress.track(
        prompts, "Timing", console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )


def progress_bar(transient: bool = False) -> progress.Progress:
    """It shows only on a terminal, and redraws seldom, since that takes a core from the model."""
    columns = (*progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn())
    return progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        transient=transient,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold", no_wrap=not index)
    for row in rows:
        table.add_row(*row)
    console.print(table, soft_wrap=False)
