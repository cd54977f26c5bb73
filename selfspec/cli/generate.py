"""`selfspec generate` answers one prompt, or a file of them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from selfspec.cli import options
from selfspec.cli.console import console, progress_bar
from selfspec.errors import SelfSpecError

if TYPE_CHECKING:
    from selfspec.data import PromptSource
    from selfspec.model import SelfSpecModel
    from selfspec.runtime.answer_files import Settings


@options.with_loading
def generate(
    loading: options.Loading,
    answering: options.Answering,
    prompt: Annotated[
        str | None, Argument(help="A chat model answers it; a base model continues it. - reads it from stdin.")
    ] = None,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    max_new_tokens: options.MaxNewTokens = 256,
    show_drafts: options.ShowDrafts = False,
    speculation: options.Speculation = "auto",
    prompts: Annotated[
        str | None,
        Option(help="Answer each prompt of this file, folder or Hub data set."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(help="The .jsonl file for the answers. A run that was cut off goes on in it."),
    ] = None,
    split: options.Split = None,
    data_config: options.DataConfig = None,
    column: options.Column = None,
) -> None:
    """Answer one prompt, or a file of them."""
    if prompts is None:
        flags = {"--output": output, "--split": split, "--data-config": data_config, "--column": column}
        given = [flag for flag, value in flags.items() if value is not None]
        if given:
            raise SelfSpecError(f"{given[0]} belongs to --prompts. Give that too, or leave it out.")
        prompt = _read(prompt)
    elif prompt is not None or show_drafts:
        raise SelfSpecError(f"--prompts takes no {'--show-drafts' if show_drafts else 'other prompt'}. Leave it out.")
    else:
        output = _check_output(prompts, output)
    from selfspec.cli.conversation import stream_answer
    from selfspec.data import open_prompts
    from selfspec.runtime.methods import choose

    choose(speculation)
    arguments = {"max_new_tokens": max_new_tokens, "speculation": speculation}
    if prompts is None or output is None:
        loaded = loading.load(model, adapter, remember=True)
        asker = answering.asker(loaded, None, **arguments)
        stream_answer(loaded, asker.turn([{"role": "user", "content": prompt}]), show_drafts)
    else:
        source = open_prompts(prompts, split=split, config=data_config, column=column, keep_fields=True)
        _answer_all(source, output, options.names(model, adapter), loading, answering, arguments)


def _answer_all(
    source: "PromptSource",
    output: Path,
    names: tuple[str, str | None],
    loading: options.Loading,
    answering: options.Answering,
    arguments: dict[str, Any],
) -> None:
    from selfspec.model import runtime_of
    from selfspec.runtime.answer_files import Answerer, open_answers
    from selfspec.runtime.scheduler import Scheduler

    with open_answers(output) as file:
        loaded = loading.load(*names, remember=True)
        context = getattr(loaded.config.get_text_config(), "max_position_embeddings", None)
        asker = answering.asker(loaded, context, **arguments)
        prompts = iter(source)
        file.skip_answered(prompts, _settings(loaded, names[0], loading, answering, arguments))
        if file.count:
            console.print(f"{output} has {file.count:,} answers already.")
        answerer = Answerer(Scheduler(runtime_of(loaded)), asker, answering.seed)
        with progress_bar() as bar:
            task = bar.add_task("Answering", total=source.count, completed=file.count)
            answerer.answer(prompts, file, lambda: bar.advance(task))
    for note in source.notes():
        console.print(note)
    console.print(f"{output} answers {file.count - file.errors:,} of {file.count:,} prompts.")
    if file.cut_short:
        console.print(f"{file.cut_short:,} of them were cut short. For whole ones, raise --max-new-tokens.")
    if file.errors:
        raise SelfSpecError('The lines of the others have an "error", which says why.')


def _settings(
    model: "SelfSpecModel",
    name: str,
    loading: options.Loading,
    answering: options.Answering,
    arguments: dict[str, Any],
) -> "Settings":
    from selfspec.loading.digests import files_digests
    from selfspec.loading.hub import asking_once
    from selfspec.model import source_of
    from selfspec.runtime.answer_files import Settings

    source = source_of(model)
    with asking_once(source.snapshots):
        files = files_digests(source.name, **source.arguments)
    temperature = answering.temperature or 0.0
    samples = temperature or answering.top_p is not None or answering.top_k
    others = {name: getattr(answering, name) for name in ("think", "top_p", "top_k", "repetition_penalty")}
    return Settings(
        name=str(Path(name).resolve()) if Path(name).exists() else name,
        files=files,
        weights=[loading.dtype.value, loading.quantize and loading.quantize.value],
        answers=[answering.system, arguments["max_new_tokens"], temperature, answering.seed if samples else None],
        others={"speculation": arguments["speculation"]} | {k: v for k, v in others.items() if v is not None},
    )


def _read(prompt: str | None) -> str:
    if prompt is None:
        raise SelfSpecError("There is no prompt. Give one, or a file of them with --prompts.")
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff").removesuffix("\n")
    if not prompt.strip():
        raise SelfSpecError("The prompt is empty. Give some text.")
    return prompt


def _check_output(prompts: str, output: Path | None) -> Path:
    if output is None or output.suffix.lower() != ".jsonl":
        raise SelfSpecError("--prompts writes JSON Lines. Name a file for them, as in --output answers.jsonl.")
    output = output.expanduser()
    if prompts.strip() and output.resolve().is_relative_to(Path(prompts).expanduser().resolve()):
        raise SelfSpecError(f"{output} would be read as prompts itself. Put --output somewhere else.")
    return output
