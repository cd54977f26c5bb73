"""The command line has a module for each command. Each imports torch only when it runs, so `--help` is instant."""

import atexit
import gc
import sys
from importlib import metadata
from typing import Annotated

import typer

from selfspec.cli import bench, chat, doctor, export, generate, push, serve, train, tune
from selfspec.cli.console import advise, route_messages
from selfspec.errors import SelfSpecError

app = typer.Typer(
    help="Faster generation for Hugging Face language models, with the same output and no second model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut flags and defaults short in a narrow terminal
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    generate.generate,
    chat.chat,
    serve.serve,
    train.train,
    bench.bench,
    tune.tune,
    push.push,
    export.export,
    doctor.doctor,
):
    # click would cut its own summary short at the edge of the terminal.
    summary = (command.__doc__ or "").partition(". ")[0].rstrip(".") + "."
    app.command(short_help=summary)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("selfspec", metadata.version("selfspec"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """typer takes the options that precede a command from this signature."""


def main(arguments: list[str] | None = None) -> None:
    # torch and transformers import a million lasting objects. Walking them again and again takes over a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    route_messages()
    try:
        app(arguments, prog_name="selfspec")
    except SelfSpecError as error:
        advise(f"Error: {error}", style="red")
        sys.exit(1)
