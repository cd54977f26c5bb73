"""`selfspec tune` finds the fastest set-up on this machine, and stores it."""

from dataclasses import asdict

from selfspec.cli import options
from selfspec.cli.console import console, print_table, track


@options.with_loading
def tune(
    loading: options.Loading,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    prompts: options.Prompts = None,
    per_task: options.PerTask = None,
    max_new_tokens: options.TimedTokens = 96,
    temperature: options.Temperature = 0.7,
    seed: options.Seed = 0,
    json_file: options.JsonFile = None,
    plot: options.PlotFile = None,
    split: options.Split = None,
    data_config: options.DataConfig = None,
    column: options.Column = None,
) -> None:
    """Find the fastest set-up for this model on this machine, and store it for `auto`."""
    options.check_outputs(json_file, plot)
    tasks = options.read_tasks(prompts, per_task, split, data_config, column)
    from selfspec.bench.prompts import encode_cases
    from selfspec.bench.results import can_plot, plot_bars
    from selfspec.bench.tune import list_setups, try_setups
    from selfspec.model import runtime_of
    from selfspec.runtime.tuning import save_tuning
    from selfspec.utils.machine import describe

    loaded = loading.load(model, adapter)
    cases = encode_cases(tasks, loaded, max_new_tokens)
    tuning = runtime_of(loaded).measure(repeats=3)
    setups = list_setups(loaded, tuning, temperature > 0)
    sampling = options.timed_sampling(temperature)
    costs, found = try_setups(loaded, setups, cases, max_new_tokens, sampling, seed or 0, track)

    passes = ", ".join(
        f"{tokens}: {1000 * seconds:.1f}" for tokens, seconds in zip(costs.tokens, costs.passes, strict=True)
    )
    console.print(f"Milliseconds to verify so many tokens: {passes}.")
    if costs.head:
        where = f" at exit {tuning.exit_layer}" if tuning.exit_layer else ""
        console.print(f"A draft level{where}: {1000 * costs.level(tuning.exit_layer):.2f} ms.")
    rows = [
        (f.name, f"{f.acceptance_rate:.0%}", f"{f.tokens_per_round:.2f}", f"{f.predicted:.2f}x", f"{f.measured:.2f}x")
        for f in found
    ]
    header = ("set-up", "acceptance", "tokens a round", "predicted", "measured")
    print_table(header, rows, f"Speed-up over plain decoding at temperature {temperature:g}")

    autos = [pair for pair in zip(setups, found, strict=True) if pair[0].can_be_stored]
    best, _ = max(autos, key=lambda pair: pair[1].measured)
    tuning = best.tuning.model_copy(update={"costs": costs})
    path = save_tuning(runtime_of(loaded).key, tuning)
    console.print(f"Fastest: {max(found, key=lambda finding: finding.measured).name}.")
    console.print(f"From now on this machine uses: {best.name}. Stored in {path}")
    if json_file:
        report = {"tuning": tuning.model_dump(), "setups": [asdict(finding) for finding in found]}
        options.write_json(json_file, report)
    if plot is None and can_plot():
        plot = path.with_suffix(".png")
    if plot:
        plot_bars(
            plot,
            {finding.name: finding.measured for finding in found},
            title=f"{loaded.name_or_path}\n{describe(loaded.device)}",
            unit="measured speed-up",
            line=("plain decoding", 1),
            marks=("predicted", [finding.predicted for finding in found]),
        )
        console.print(f"Plot: {plot}")
    else:
        console.print("For a plot, install matplotlib.")
