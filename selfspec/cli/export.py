"""`selfspec export` writes a model or a head for other programs to load."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from selfspec.cli import options
from selfspec.cli.console import console
from selfspec.utils.quoting import shell


def export(
    output: Annotated[Path, Argument(help="A new folder, or for gguf a new file.")],
    model: options.Model = None,
    adapter: options.AdapterName = None,
    merge: Annotated[bool, Option("--merge", help="Merge a LoRA into its base's weights.")] = False,
    format: Annotated[
        str | None,
        Option(
            help="For another engine. mtp writes the whole model with its tuned MTP head. "
            "An EAGLE-3 head is written alone: eagle3 for vLLM and SGLang, gguf for llama.cpp. "
            "A published head that was fitted goes back into its layout: eagle3, dflash or dspark."
        ),
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = options.DtypeName.auto,
    quantize: Annotated[options.Bits | None, Option(help="Quantise with bitsandbytes.")] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    base: options.Base = None,
) -> None:
    """Write a model folder whose stock `generate` speculates, or with --format a head for another engine."""
    loader = options.loader_arguments(device, dtype, quantize, trust_remote_code=trust_remote_code, base=base)
    if format is not None:
        from selfspec.export.head import export_head

        commands = export_head(output, format, *options.names(model, adapter), merges=merge, **loader)
        console.print(f"Wrote {output}, and read it back. To serve it:\n\n{commands}")
        return
    from selfspec.export.model import export_model

    export_model(output, *options.names(model, adapter), merges=merge, **loader)
    console.print(f"Wrote {output}. Loaded again, it gives the logits of its source.")
    console.print(f"Serve it with: transformers serve {shell(output)} --trust-remote-code")
