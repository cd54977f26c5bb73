"""selfspec chat"""

from selfspec.cli import options
from selfspec.cli.console import advise
from selfspec.errors import SelfSpecError


@options.with_loading
def chat(
    loading: options.Loading,
    model: options.Model = None,
    adapter: options.AdapterName = None,
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = 512,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
    show_drafts: options.ShowDrafts = False,
) -> None:
    """Talk with a model. Earlier turns stay in the cache."""
    from selfspec.chat.rendering import encode_chat, opening_turns
    from selfspec.cli.conversation import read_turns, stream_answer

    loaded = loading.load(model, adapter)
    settings = options.sampling_arguments(temperature, seed) | {"max_new_tokens": max_new_tokens}
    opening = opening_turns(system, loaded.tokenizer)
    messages = opening
    for turn in read_turns():
        if turn.strip() == "/reset":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": turn}]
        try:
            tokens = stream_answer(loaded, encode_chat(loaded.tokenizer, asked), show_drafts, **settings)
        except (KeyboardInterrupt, SelfSpecError) as error:
            advise(f"{str(error) or 'Interrupted.'} That turn is forgotten.")
            continue
        answer = loaded.tokenizer.decode(tokens, skip_special_tokens=True)
        messages = [*asked, {"role": "assistant", "content": answer}]
