"""selfspec generate"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from selfspec.cli import options
from selfspec.cli.console import console, progress_bar
from selfspec.errors import SelfSpecError


@options.with_loading
def generate(
    loading: options.Loading,
    prompt: Annotated[
        str | None, Argument(help="A chat model answers it; a base model continues it. - reads it from stdin.")
    ] = None,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
    show_drafts: options.ShowDrafts = False,
    speculation: options.Speculation = "auto",
    prompts: Annotated[
        str | None,
        Option(help="Answer each prompt of this file, folder or Hub data set.", rich_help_panel=options.DATA),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            help="The .jsonl file for the answers. A run that was cut off goes on in it.", rich_help_panel=options.DATA
        ),
    ] = None,
    split: options.Split = None,
    data_config: options.DataConfig = None,
    column: options.Column = None,
) -> None:
    """Answer one prompt, or a file of them."""
    if prompts is None:
        flags = {"--output": output, "--split": split, "--data-config": data_config, "--column": column}
        if given := [flag for flag, value in flags.items() if value is not None]:
            raise SelfSpecError(f"{given[0]} belongs to --prompts. Give that too, or leave it out.")
        prompt = _read(prompt)
    elif prompt is not None or show_drafts:
        raise SelfSpecError(f"--prompts takes no {'--show-drafts' if show_drafts else 'other prompt'}. Leave it out.")
    else:
        output = _check_output(prompts, output)
    from selfspec.chat.rendering import encode_chat, opening_turns
    from selfspec.cli.conversation import stream_answer
    from selfspec.data import open_prompts
    from selfspec.generation.answer_files import Answerer, open_answers
    from selfspec.generation.methods import choose
    from selfspec.generation.scheduler import Scheduler
    from selfspec.model import runtime_of

    choose(speculation)
    arguments = {"max_new_tokens": max_new_tokens, "speculation": speculation}
    if prompts is None or output is None:
        loaded = loading.load(model, adapter)
        messages = [*opening_turns(system, loaded.tokenizer), {"role": "user", "content": prompt}]
        sampling = options.sampling_arguments(temperature, seed)
        stream_answer(loaded, encode_chat(loaded.tokenizer, messages), show_drafts, **arguments, **sampling)
        return

    arguments |= options.sampling_arguments(temperature, None)
    source = open_prompts(prompts, split=split, config=data_config, column=column)
    name = options.names(model, adapter)[0]
    settings = {
        "model": str(Path(name).resolve()) if Path(name).exists() else name,
        "weights": [loading.dtype.value, loading.quantize and loading.quantize.value],
        "answers": [system, max_new_tokens, temperature, seed if temperature else None],
    }
    with open_answers(output, settings) as file:
        file.skip_answered(rest := iter(source))
        if file.count:
            console.print(f"{output} has {file.count:,} answers already.")
        if file.count != source.count:
            loaded = loading.load(model, adapter)
            answerer = Answerer(Scheduler(runtime_of(loaded)), loaded.tokenizer, arguments, system, seed)
            with progress_bar() as bar:
                task = bar.add_task("Answering", total=source.count, completed=file.count)
                answerer.answer(rest, file, lambda: bar.advance(task))
    for note in source.notes():
        console.print(note)
    console.print(f"{output} answers {file.count - file.errors:,} of {file.count:,} prompts.")
    if file.errors:
        raise SelfSpecError('The lines of the others have an "error", which says why.')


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
