"""`selfspec bench` races selfspec against stock `generate` and other peers."""

from typing import Annotated, Any

from typer import Option

from selfspec.cli import options
from selfspec.cli.console import console, print_table, track
from selfspec.errors import SelfSpecError


@options.with_loading
def bench(
    loading: options.Loading,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    prompts: options.Prompts = None,
    per_task: options.PerTask = None,
    max_new_tokens: options.TimedTokens = 128,
    temperature: options.Temperature = 0,
    seed: options.Seed = 0,
    json_file: options.JsonFile = None,
    plot: options.PlotFile = None,
    memory: Annotated[bool, Option("--memory", help="Also measure peak memory, in fresh processes.")] = False,
    peers: Annotated[bool, Option("--peers", help="Add transformers' prompt lookup and early exit.")] = False,
    assistant: Annotated[str | None, Option(help="Add those, and this smaller model as an assistant.")] = None,
    llama_cpp: Annotated[bool, Option("--llama-cpp", help="Add llama.cpp in f16, bf16, Q8_0 and Q4_0.")] = False,
    split: options.Split = None,
    data_config: options.DataConfig = None,
    column: options.Column = None,
) -> None:
    """Time stock generate, plain decoding and speculation on the same prompts."""
    options.check_outputs(json_file, plot)
    tasks = options.read_tasks(prompts, per_task, split, data_config, column)
    from selfspec.bench import limits, variants
    from selfspec.bench.llama_cpp import check_installed, llama_cpp_variants
    from selfspec.bench.prompts import encode_cases
    from selfspec.bench.results import plot_bars, summarize, time_all
    from selfspec.model import source_of
    from selfspec.utils.machine import describe

    if llama_cpp:
        if temperature:
            raise SelfSpecError("llama.cpp is timed greedy. Leave out --temperature.")
        check_installed()
    ours = loading.load(model, adapter)
    cases = encode_cases(tasks, ours, max_new_tokens)
    stock = variants.stock_models(ours)
    entrants = variants.stock_variants(stock)
    if peers or assistant:
        entrants += variants.transformers_peers(stock, assistant)
    if llama_cpp:
        context = max(case.ids.numel() for case in cases) + max_new_tokens
        entrants += llama_cpp_variants(stock[-1], context, **source_of(ours).arguments)
    entrants += variants.own_variants(ours)

    results = time_all(entrants, cases, max_new_tokens, options.timed_sampling(temperature), seed or 0, track)
    bandwidth = limits.read_bandwidth(ours.device)
    report = {
        "model": ours.name_or_path,
        "hardware": describe(ours.device),
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "bytes_per_second": bandwidth,
        "bandwidth_limit": bandwidth / limits.streamed_bytes(ours.base),
    } | summarize(results)
    if memory:
        ids = cases[0].ids[0].tolist()
        source = source_of(ours)
        first, second = loading.names(model, adapter)
        loader = loading.arguments()
        for_stock = {name: value for name, value in loader.items() if name != "low_bit_draft"} | source.arguments
        report["peak_bytes"] = {
            "stock bf16": limits.peak_memory(source.name, ids, max_new_tokens, stock=True, **for_stock),
            "auto": limits.peak_memory(
                first, ids, max_new_tokens, stock=False, adapter=second, compile=loading.compile, **loader
            ),
        }
    _print_report(report)
    if json_file:
        options.write_json(json_file, report)
    if plot:
        speeds = {name: row["tokens_per_second"] for name, row in report["contestants"].items()}
        limit = ("bandwidth limit of plain decoding", report["bandwidth_limit"])
        title = f"{report['model']}\n{report['hardware']}"
        plot_bars(plot, speeds, title=title, unit="decoding tokens a second", line=limit)


def _print_report(report: dict[str, Any]) -> None:
    def optional(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    console.print(f"{report['model']} on {report['hardware']}")
    rows = [
        (
            name,
            f"{row['tokens_per_second']:.1f}",
            f"{1000 * row['first_token_seconds']:.0f} ms",
            optional(row["tokens_per_round"], ".2f"),
            optional(row["acceptance_rate"], ".0%"),
            f"{row['same_output']}/{report['prompts']}",
        )
        for name, row in report["contestants"].items()
    ]
    print_table(
        ("", "tokens/s", "first token", "tokens a round", "acceptance", f"same output as {report['reference']}"), rows
    )
    rows = [
        (
            task,
            str(row["prompts"]),
            f"{row['tokens_per_second']:.1f}",
            f"{row['over_stock']:.2f}x",
            f"{row['over_off']:.2f}x",
            "{:.2f} to {:.2f}".format(*row["over_off_range"]),
        )
        for task, row in report["auto_by_task"].items()
    ]
    print_table(("auto, by task", "prompts", "tokens/s", "over stock", "over off", "its range"), rows)
    for group, ratio in report["auto_over"].items():
        console.print(f"auto is {ratio:.2f}x as fast as {report['stock'] if group == 'stock' else group}.")
    limit = report["bandwidth_limit"]
    bandwidth = report["bytes_per_second"] / 1e9
    console.print(f"Memory bandwidth of {bandwidth:.0f} GB/s limits plain decoding to {limit:.1f} tokens/s.")
    for name, size in report.get("peak_bytes", {}).items():
        console.print(f"Peak memory of {name}, loading included: {size / 1e9:.2f} GB.")
