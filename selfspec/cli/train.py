"""`selfspec train` trains a head, and says what it gained."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from typer import Exit, Option

from selfspec.cli import options
from selfspec.cli.console import console, print_table
from selfspec.cli.options import DtypeName
from selfspec.errors import SelfSpecError
from selfspec.utils.quoting import shell

if TYPE_CHECKING:
    from selfspec.adapter.config import AdapterConfig
    from selfspec.training.finishing import Outcome
    from selfspec.training.trainer import Update
    from selfspec.training.trial import Comparison

LOG_EVERY = 30  # seconds, where stderr is a file


def train(
    model: Annotated[str, Option(help="The model to speed up: a folder or a Hub id.")],
    output: Annotated[
        Path | None, Option(help="The adapter's folder. By default ./NAME-selfspec.", file_okay=False)
    ] = None,
    tokens: Annotated[int | None, Option(min=1, help="Train on so many tokens.")] = None,
    minutes: Annotated[float | None, Option(help="Or finish within so many minutes. By default 30.")] = None,
    head: Annotated[
        str | None,
        Option(
            help="By default mtp if the model or its base has such a head, and otherwise exit. "
            "vLLM, SGLang and llama.cpp load mtp and eagle3."
        ),
    ] = None,
    exit_layers: Annotated[
        str | None, Option(help="Fit a head at each, such as 1,2,4, and keep the best as default.")
    ] = None,
    init: Annotated[
        str | None,
        Option(
            help="Continue from an adapter, an unfinished run's folder, a model with an MTP or bundled head, "
            "or a published EAGLE-3, DFlash or DSpark head."
        ),
    ] = None,
    recipe: Annotated[Path | None, Option(help="A YAML file of settings; see docs/training.md.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**62, help="By default 0.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an adapter, or another run, in --output.")] = False,
    push_to_hub: Annotated[str | None, Option(help="Upload the adapter to this repository.")] = None,
    private: Annotated[
        bool, Option("--private", help="Create that repository as private; refuse a public one.")
    ] = False,
    tracker: Annotated[
        list[str] | None, Option(help="Log to an accelerate tracker, such as tensorboard or wandb.")
    ] = None,
    data: Annotated[
        str | None,
        Option(help="Prompts: a file, folder or Hub data set. By default the model writes its own."),
    ] = None,
    split: options.Split = None,
    data_config: options.DataConfig = None,
    column: options.Column = None,
    keep_answers: Annotated[
        bool, Option("--keep-answers", help="Learn on the data's answers, not the model's.")
    ] = False,
    answer_column: Annotated[
        str | None, Option(help="The column that holds the answers. Implies --keep-answers.")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt for every prompt that has none.")] = None,
    revision: Annotated[str | None, Option(help="Of the model.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = DtypeName.auto,
    quantize: options.Quantize = None,
    trust_remote_code: options.TrustRemoteCode = False,
    base: options.Base = None,
) -> None:
    """Train a draft head for a model. The same command resumes an interrupted run."""
    started = time.monotonic()
    # Each step makes large tensors anew, and small pages are slow to fault in. torch reads this at its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from selfspec.data import open_prompts
    from selfspec.heads.learning.recipe import load_recipe

    settings = load_recipe(
        recipe,
        tokens=tokens,
        minutes=minutes,
        seed=seed,
        head=head,
        exit_layers=_parse_layers(exit_layers),
    )
    if private and not push_to_hub:
        raise SelfSpecError("--private needs --push-to-hub.")
    keep_answers = keep_answers or answer_column is not None
    if data is None and (split or data_config or column or keep_answers):
        raise SelfSpecError("--split, --data-config, --column, --answer-column and --keep-answers need --data.")
    source = None
    if data is not None:
        source = open_prompts(
            data,
            split=split,
            config=data_config,
            column=column,
            answer_column=answer_column,
            need_answers=keep_answers,
        )
    told = source.notes() if source else []
    for note in told:
        console.print(note)

    from selfspec.training import run
    from selfspec.training.job import TrainingJob

    output = output or Path(f"{Path(model).resolve().name}-selfspec")
    loader = options.loader_arguments(device, dtype, quantize, trust_remote_code=trust_remote_code, base=base)
    if revision:
        loader["revision"] = revision
    job = TrainingJob(
        model=model,
        output=output,
        recipe=settings,
        source=source,
        keep_answers=keep_answers,
        init=init,
        overwrite=overwrite,
        push_to=push_to_hub,
        private=private or None,
        trackers=tracker or [],
        loader=loader,
        started=started,
        system=system,
    )
    try:
        with _progress_bar() as report:
            outcome = run.train(job, report, console.print)
    except KeyboardInterrupt:
        console.print(_after_interrupt(output, push_to_hub, private))
        raise Exit(130) from None
    if outcome:
        untold = [note for note in source.notes() if note not in told] if source else []
        for note in untold + outcome.notes:
            console.print(note)
        _summarize(outcome, output)


def _after_interrupt(output: Path, repository: str | None, private: bool) -> str:
    from selfspec.adapter.files import CONFIG_FILE
    from selfspec.training.checkpoint import CHECKPOINT_FILE

    if (output / CHECKPOINT_FILE).exists():
        return "Interrupted. The same command resumes from the last checkpoint."
    if (output / CONFIG_FILE).exists() and repository:
        flag = " --private" if private else ""
        return f"Interrupted. To upload the adapter: selfspec push {shell(output)} {repository}{flag}"
    return "Interrupted."


def _parse_layers(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise SelfSpecError(f"--exit-layers takes whole numbers with commas, such as 1,2,4, not {text!r}.") from None


@contextmanager
def _progress_bar() -> Iterator[Callable[["Update"], None]]:
    left = TimeRemainingColumn()
    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), left)
    # The teacher and the head take turns, so the pace is averaged over many minutes.
    bar = Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=2, speed_estimate_period=3600
    )
    logged = 0.0

    def report(update: "Update") -> None:
        nonlocal logged
        if not bar.tasks:
            bar.add_task("", total=1, completed=update.done)  # type: ignore[arg-type]
            bar.start()  # only now, or it would fight the loaders' bars
        (task,) = bar.tasks
        text = f"{update.tokens:,} tokens"
        if update.loss is not None:
            text += f", loss {update.loss:.2f}"
        bar.update(task.id, completed=update.done, description=text)
        if not console.is_terminal and time.monotonic() > logged + LOG_EVERY:
            logged = time.monotonic()
            console.print(f"{update.done:4.0%} {text}, {left.render(task)} left")

    try:
        yield report
    finally:
        if bar.tasks and console.is_terminal:
            bar.stop()


def _print_comparison(speeds: "Comparison") -> None:
    without = f"the {speeds.rival}" if speeds.rival else "no head"
    paces = {"with the new head": speeds.head, f"with {without}": speeds.without, "off": speeds.off}
    rows = [(name, f"{pace.tokens_per_second:.1f}", f"{pace.tokens_per_round:.2f}") for name, pace in paces.items()]
    print_table(("Measured on held-out prompts", "tokens/s", "tokens a round"), rows)
    gain = f"{speeds.gain:.2f}x as fast as with {without}, give or take {speeds.margin:.0%}"
    if speeds.helps:
        console.print(f"The head's own gain: {gain}.")
    else:
        console.print(f"The head does not help yet: {gain}.", style="yellow")


def _head_name(layer: int, config: "AdapterConfig") -> str:
    if not layer:
        return config.kind.title
    return f"{layer} (default)" if layer == config.default_exit else str(layer)


def _summarize(outcome: "Outcome", output: Path) -> None:
    config = outcome.adapter.config
    rows = [
        (
            _head_name(forecast.layer, config),
            "-" if forecast.agreement is None else f"{forecast.agreement:.3f}",
            f"{forecast.level_cost:.2f} steps",
            f"{forecast.speedup:.2f}x",
        )
        for forecast in outcome.forecasts
    ]
    if rows:
        first = "exit layer" if config.default_exit else "head"
        print_table((first, "held-out agreement", "cost of a level", "predicted, over off"), rows)
    if outcome.comparison:
        _print_comparison(outcome.comparison)
    console.print(
        f"Saved to {output}. In all, its head has had {config.training.tokens:,} tokens "
        f"and {config.training.minutes:.1f} minutes of training."
    )
    if outcome.comparison and outcome.comparison.helps:
        console.print(f'Try it: selfspec generate --model {shell(output)} "Explain tides to a child."')
    elif outcome.comparison:
        console.print(f"To train it further, add --init {shell(output)}, a new --output and a new --seed.")
    else:
        console.print(f"Its speed was not measured. To do that: selfspec bench --model {shell(output)}")
    formats = ", or ".join(config.kind.export_formats)
    if formats:
        console.print(f"For another engine: selfspec export OUT --model {shell(output)} --format {formats}")
