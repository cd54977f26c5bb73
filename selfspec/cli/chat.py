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
    from selfspec.cli.conversation import History, read_turns, stream_answer
    from selfspec.data.chat import encode_chat, opening_turns

    loaded = loading.load(model, adapter)
    settings = options.sampling_arguments(temperature, seed) | {"max_new_tokens": max_new_tokens}
    opening = opening_turns(system, loaded.tokenizer)
    messages, history = opening, History(loaded)
    for turn in read_turns():
        if turn.strip() == "/reset":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": turn}]
        try:
            prompt = encode_chat(loaded.tokenizer, asked)
            output = stream_answer(loaded, prompt, show_drafts, **settings, **history.arguments_for(prompt))
        except (KeyboardInterrupt, SelfSpecError) as error:
            advise(f"{str(error) or 'Interrupted.'} That turn is forgotten.")
            continue
        text = output.sequences[0].tolist()
        answer = loaded.tokenizer.decode(text[len(prompt) :], skip_special_tokens=True)
        messages, history.tokens = [*asked, {"role": "assistant", "content": answer}], text[:-1]
