"""Makes the command line's turns of a chat: messages become arguments of `generate`, and tokens a reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import LogitsProcessorList

from selfspec.chat.reading import Piece, Reader, functions_of, text_of
from selfspec.chat.rendering import Message, Refused
from selfspec.chat.templates import ChatTemplate
from selfspec.errors import SelfSpecError

COLDEST = 1e-5  # a lower temperature would overflow the scores
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def sampling_arguments(settings: Mapping[str, Any], samples_by_default: bool = False) -> dict[str, Any]:
    """Returns arguments for `generate`. What the `settings` leave at None comes from the model's generation config."""
    given = {name: settings[name] for name in SAMPLING if settings.get(name) is not None}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if "temperature" in given:
        samples = given["temperature"] >= COLDEST
    else:
        narrows = given.get("top_p", 1) != 1 or given.get("top_k") or given.get("min_p")
        samples = bool(samples_by_default or narrows)
    if not samples:
        given = {name: value for name, value in given.items() if name == "repetition_penalty"}
    return given | {"do_sample": samples}


def with_system(system: str | None, messages: Sequence[Message]) -> list[Message]:
    """`--system` applies to a conversation that has no system message of its own."""
    if not system or messages[0]["role"] == "system":
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


@dataclass
class Turn:
    """Holds a prompt, and reads its reply as that is written."""

    ids: list[int]
    arguments: dict[str, Any]  # of `generate`
    reader: Reader
    tokens: list[int] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)

    def add(self, token: int) -> list[Piece]:
        self.tokens.append(token)
        return self._keep(self.reader.add(token))

    def end(self) -> list[Piece]:
        return self._keep(self.reader.end())

    @property
    def ran_out(self) -> bool:
        if len(self.tokens) < self.arguments["max_new_tokens"] or self.reader.is_cut:
            return False
        return self.tokens[-1] not in (self.arguments["eos_token_id"] or ())

    @property
    def message(self) -> dict[str, Any]:
        """Returns the reply, in the form in which a template takes it back."""
        message: dict[str, Any] = {"role": "assistant", "content": text_of(self.pieces, "content")}
        if thoughts := text_of(self.pieces, "reasoning_content"):
            message["reasoning_content"] = thoughts
        if functions := functions_of(self.pieces):
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message

    def _keep(self, pieces: list[Piece]) -> list[Piece]:
        self.pieces += pieces
        return pieces


@dataclass(frozen=True)
class Asker:
    """Makes the turns of one command, which all have the same settings."""

    template: ChatTemplate
    arguments: dict[str, Any]  # of `generate`
    system: str | None = None
    thinks: bool | None = None
    context: int | None = None  # the most tokens of a prompt and its answer

    def __post_init__(self) -> None:
        if self.thinks and not self.template.can_reason:
            raise SelfSpecError("This model does not reason. Leave out --think.")

    def turn(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> Turn:
        template = self.template
        effort = {True: "medium", False: "none", None: None}[self.thinks]
        chat = template.render(with_system(self.system, messages), tools, template.variables_for(effort))
        ids = template.encode(chat)
        arguments = self.arguments | template.arguments()
        if self.context:
            if len(ids) >= self.context:
                raise Refused(f"The prompt has {len(ids)} tokens, and the context holds {self.context}.")
            arguments["max_new_tokens"] = min(arguments["max_new_tokens"], self.context - len(ids))
        if budget := template.budget(chat.text, effort):
            arguments["logits_processor"] = LogitsProcessorList([budget])
        functions = [tool.get("function", tool) for tool in tools]
        schemas = {one["name"]: one.get("parameters") or {} for one in functions if isinstance(one.get("name"), str)}
        return Turn(ids, arguments, template.reader(chat.text, schemas, before=() if template.is_chat else ids))
