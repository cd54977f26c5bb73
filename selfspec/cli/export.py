"""selfspec export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from selfspec.cli import options
from selfspec.cli.console import console
from selfspec.quoting import shell


def export(
    output: Annotated[Path, Argument(help="A new folder.", file_okay=False)],
    model: options.Model = None,
    adapter: options.AdapterName = None,
    merge: Annotated[bool, Option("--merge", help="Merge a LoRA into its base's weights.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = options.Precision.auto,
    quantize: Annotated[
        options.Bits | None, Option(help="Quantise with bitsandbytes.", rich_help_panel=options.LOADING)
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write a model folder whose stock `generate` speculates, for `transformers serve`."""
    from selfspec.serving import export_model

    loader = options.loader_arguments(device, dtype, quantize, trust_remote_code=trust_remote_code)
    export_model(output, *options.names(model, adapter), merges=merge, **loader)
    console.print(f"Serve it with: transformers serve {shell(output)} --trust-remote-code")
