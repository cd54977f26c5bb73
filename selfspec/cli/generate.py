"""selfspec generate"""

import sys
from typing import Annotated

from typer import Argument

from selfspec.cli import options
from selfspec.errors import SelfSpecError


@options.with_loading
def generate(
    loading: options.Loading,
    prompt: Annotated[
        str, Argument(help="A chat model answers it; a base model continues it. - reads it from stdin.")
    ],
    model: options.Model = None,
    adapter: options.AdapterName = None,
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
    show_drafts: options.ShowDrafts = False,
    speculation: options.Speculation = "auto",
) -> None:
    """Answer one prompt."""
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff").removesuffix("\n")
    if not prompt.strip():
        raise SelfSpecError("The prompt is empty. Give some text.")
    from selfspec.cli.conversation import stream_answer
    from selfspec.data.chat import encode_chat, opening_turns
    from selfspec.generation.methods import choose

    choose(speculation)
    loaded = loading.load(model, adapter)
    opening = opening_turns(system, loaded.tokenizer)
    tokens = encode_chat(loaded.tokenizer, [*opening, {"role": "user", "content": prompt}])
    sampling = options.sampling_arguments(temperature, seed)
    stream_answer(loaded, tokens, show_drafts, max_new_tokens=max_new_tokens, speculation=speculation, **sampling)
