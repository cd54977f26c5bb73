"""`selfspec chat` holds a conversation in the terminal."""

from typing import Annotated

from typer import Argument

from selfspec.cli import options
from selfspec.cli.console import advise
from selfspec.errors import SelfSpecError


@options.with_loading
def chat(
    loading: options.Loading,
    answering: options.Answering,
    name: Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")] = None,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    max_new_tokens: options.MaxNewTokens = 512,
    show_drafts: options.ShowDrafts = False,
) -> None:
    """Talk with a model. Earlier turns stay in the cache."""
    model = options.one_model(name, model)
    from selfspec.chat.rendering import Message
    from selfspec.cli.conversation import read_turns, stream_answer

    loaded = loading.load(model, adapter, remember=True)
    asker = answering.asker(loaded, max_new_tokens=max_new_tokens)
    messages: list[Message] = []
    for text in read_turns():
        if text is None:
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            turn = asker.turn(asked)
            stream_answer(loaded, turn, show_drafts)
        except (KeyboardInterrupt, SelfSpecError) as error:
            advise(f"{str(error) or 'Interrupted.'} That turn is forgotten.")
            continue
        messages = [*asked, turn.message]
