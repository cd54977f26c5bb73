"""Finds the tokens that a model's files name as the end of an answer."""

from typing import Any

from transformers import GenerationConfig

from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import explained, locate


def named_ends(model: Any, tokenizer: Any, name: str | None = None, **arguments: Any) -> tuple[int, ...]:
    """Returns each token id once, from the generation config, the tokenizer and the config.

    `name` and `arguments` say where the model was loaded from. A fine-tune needs them, since peft does not read its
    generation config.
    """
    ends = _listed(model.generation_config.eos_token_id)
    if name is not None:
        ends += _stored_ends(name, arguments)
    ends += _listed(tokenizer.eos_token_id)
    ends += _listed(getattr(tokenizer, "eot_token_id", None))
    # A config that names none has its class's default, which may be any word of this vocabulary.
    configured = _listed(getattr(model.config.get_text_config(), "eos_token_id", None))
    ends += [token for token in configured if token in tokenizer.added_tokens_decoder]
    return tuple(dict.fromkeys(ends))


def _stored_ends(name: str, arguments: dict[str, Any]) -> list[int]:
    if is_gguf(name):
        return []
    snapshot = locate(name, **arguments)
    if not snapshot.has("generation_config.json"):
        return []
    with explained(name):
        return _listed(GenerationConfig.from_pretrained(snapshot.fetch("generation_config.json")).eos_token_id)


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
