"""selfspec export"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from selfspec.cli import options
from selfspec.cli.console import console
from selfspec.quoting import shell


def export(
    output: Annotated[Path, Argument(help="A new folder.", file_okay=False)],
    model: options.Model = None,
    adapter: options.AdapterName = None,
    device: options.Device = None,
    dtype: options.Dtype = options.Precision.auto,
    quantize: options.Quantize = None,
) -> None:
    """Write a model folder whose stock `generate` speculates, for `transformers serve`."""
    from selfspec.serving import export_model

    export_model(output, *options.names(model, adapter), **options.loader_arguments(device, dtype, quantize))
    console.print(f"Serve it with: transformers serve {shell(output)} --trust-remote-code")
