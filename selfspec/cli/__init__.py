"""The command line. Each command imports torch only when it runs, so `--help` is instant."""

import sys

import typer

from selfspec.cli import bench, chat, export, generate, push, train, tune
from selfspec.cli.console import console, route_messages
from selfspec.errors import SelfSpecError

app = typer.Typer(
    help="Faster generation for Hugging Face language models, with the same output and no second model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (generate.generate, chat.chat, train.train, bench.bench, tune.tune, push.push, export.export):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    route_messages()
    try:
        app(arguments, prog_name="selfspec")
    except SelfSpecError as error:
        console.print(f"Error: {error}", style="red")
        sys.exit(1)
