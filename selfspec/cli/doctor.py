"""`selfspec doctor` checks the output and the speed on this machine."""

from functools import partial
from typing import Annotated

from typer import Exit, Option

from selfspec.cli import options
from selfspec.errors import SelfSpecError


@options.with_loading
def doctor(
    loading: options.Loading,
    model: Annotated[
        str | None, Option(help="Also show the path that this model takes. It must be downloaded already.")
    ] = None,
    adapter: options.AdapterName = None,
    shape: Annotated[
        str | None,
        Option(help="Time this shape: Llama-3.1-8B, Qwen2.5-1.5B, SmolLM2-135M or tiny. By default one that fits."),
    ] = None,
) -> None:
    """Check the output and the speed on this machine, with no download, and print a report to share."""
    from transformers.utils import logging

    from selfspec.bench import doctor
    from selfspec.bench.random_models import SHAPES
    from selfspec.utils.machine import best_device

    if shape not in (None, *SHAPES):
        raise SelfSpecError(f"There is no shape named {shape!r}. Choose from: {', '.join(SHAPES)}.")
    arguments = loading.arguments()
    unused = sorted(arguments.keys() - {"device"}) + ["no_head"] * loading.no_head
    if unused and not (model or adapter):
        flag = "device auto" if unused[0] == "device_map" else unused[0].replace("_", "-")
        raise SelfSpecError(f"--{flag} applies only to a model of yours. Add --model, or leave it out.")
    logging.disable_progress_bar()
    device = arguments.get("device") or best_device()
    report = doctor.Report(partial(print, flush=True), [name for name in (model, adapter) if name])
    with report.taking_notices():
        doctor.report_machine(report, device)
        if model or adapter:
            report.heading("Your model")
            with report.attempt("loading"):
                doctor.report_path(report, loading.load(model, adapter, local_files_only=True))
        doctor.report_checks(report, device, loading.compile)
        with report.attempt("timing"):
            doctor.report_speed(report, shape or doctor.usual_shape(device), device, loading.compile)
    print(f"\nFailures: {report.failures}." if report.failures else "\nEvery check passed.")
    raise Exit(1 if report.failures else 0)
