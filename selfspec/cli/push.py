"""`selfspec push` uploads an adapter to the Hub."""

from typing import Annotated

from typer import Argument, Option

from selfspec.cli.console import console


def push(
    adapter: Annotated[str, Argument(help="The adapter's folder.")],
    repository: Annotated[str, Argument(help="Such as your-name/my-model-selfspec.")],
    private: Annotated[
        bool, Option("--private", help="Create the repository as private; refuse a public one.")
    ] = False,
) -> None:
    """Upload an adapter to the Hugging Face Hub, without loading its model."""
    from selfspec.adapter.hub import open_adapter, push_adapter

    console.print(f"Pushed: {push_adapter(open_adapter(adapter), repository, private=private or None)}")
